# Each target sets itself up. PYTHON picks the interpreter; every version gets its own environment.
PYTHON ?= python3
VENV := .cache/venv-$(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
# LOWEST=1 takes the oldest dependencies that pyproject.toml allows.
VENV := $(VENV)$(if $(LOWEST),-lowest)
BIN := $(CURDIR)/$(VENV)/bin
# Most tests wait on a child process, so more workers than cores is quicker.
JOBS ?= 6

.PHONY: test test-tools simulate mutants test-crash test-peers lint reference demo bench test-boot test-power dist wheelhouse check installed clean

test: installed $(VENV)/has-test
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal $(ARGS)

# For those who run several targets at once in one environment.
test-tools: installed $(VENV)/has-test

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: installed
	$(BIN)/python scripts/config_reference.py > docs/config-reference.md

demo: installed
	@PATH="$(BIN):$$PATH" sh examples/demo/demo.sh

# ARGS=--help lists the measures and the options.
bench: installed $(VENV)/has-bench
	@PYTHONPATH=tests $(BIN)/python -m benchmarks $(ARGS)

# The shipped core in a model of all around it. LIVES=20000 plays fewer, and REPLAY=NAME prints one.
LIVES ?= 1000000
simulate: installed $(VENV)/has-test
	@cd tests && $(BIN)/python -m simulation $(if $(REPLAY),--replay=$(REPLAY),--lives=$(LIVES)) $(ARGS)

mutants: installed $(VENV)/has-test
	@cd tests && $(BIN)/python -m simulation.mutants $(ARGS)

# Real processes, killed at each write and call, and under several faults at once.
test-crash: installed $(VENV)/has-test
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal tests/crash $(ARGS)

# Beside programs that we did not write: tar, unzip, sshd, HAProxy, moto and MinIO.
test-peers: installed $(VENV)/has-test
	for installer in tests/peers/install-*; do $$installer || exit; done
	$(BIN)/pytest -q -n 3 --dist worksteal tests/peers $(ARGS)

# These two need root, on Debian. An empty ALL_BOOTS boots only a sample of each test's rows.
ALL_BOOTS ?= 1
test-boot: installed $(VENV)/has-test
	tests/boot/install-tools
	ALL_BOOTS=$(ALL_BOOTS) $(BIN)/pytest -q -n 4 --dist worksteal tests/boot $(ARGS)

test-power: installed $(VENV)/has-test
	tests/boot/install-tools --qemu
	$(BIN)/pytest -q tests/power $(ARGS)

dist: $(VENV)/has-dist
	rm -f dist/bootstrap_agent-*
	$(BIN)/uv build --quiet --python $(BIN)/python --no-create-gitignore
	$(BIN)/twine check --strict dist/bootstrap_agent-*

# For every supported Python and both machines, unless PYTHONS="3.9 3.12" or MACHINES=aarch64 chooses.
wheelhouse: dist
	rm -rf dist/wheelhouse
	$(BIN)/python packaging/wheelhouse.py dist/bootstrap_agent-*.whl dist/wheelhouse \
		$(if $(PYTHONS),--pythons $(PYTHONS)) $(if $(MACHINES),--machines $(MACHINES))
	tar -C dist --owner=0 --group=0 --mode=u=rwX,go=rX -czf dist/wheelhouse.tar.gz wheelhouse
	cd dist && sha256sum wheelhouse.tar.gz

# The distributions, the shell scripts, the templates, the Terraform module and the CDK constructs.
check: dist $(VENV)/has-templates
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --reinstall dist/bootstrap_agent-*.whl packaging/cdk/python/
	PATH="$(BIN):$$PATH" packaging/check.sh

# The tests drive a real install of the wheel, not the checkout.
installed: $(VENV)/has-agent

$(VENV)/has-agent: pyproject.toml $(shell find agent systemd -not -path '*__pycache__*') $(if $(LOWEST),$(VENV)/has-lowest) | $(BIN)/pip
	$(BIN)/pip install -q .
	@touch $@

# With uv, which the wheelhouse needs anyway: pip takes most of a minute over these.
$(VENV)/has-dist $(VENV)/has-templates: $(VENV)/has-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python -r pyproject.toml --extra $*
	@touch $@

$(VENV)/has-lowest: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --resolution lowest-direct -r pyproject.toml
	@touch $@

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install -q uv

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q '.[$*]'
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

clean:
	rm -rf .cache build dist
