# Each target sets itself up. PYTHON picks the interpreter; every version gets its own environment.
PYTHON ?= python3
VENV := .cache/venv-$(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
BIN := $(CURDIR)/$(VENV)/bin
# Most tests wait on a child process, so more workers than cores is quicker.
JOBS ?= 6

.PHONY: test lint reference demo bench test-boot test-power installed clean

test: installed $(VENV)/has-test
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal $(ARGS)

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
bench: installed
	@PYTHONPATH=tests $(BIN)/python -m benchmarks $(ARGS)

# These two need root, on Debian.
test-boot: installed $(VENV)/has-test
	tests/boot/install-tools
	$(BIN)/pytest -q -n 4 --dist worksteal tests/boot $(ARGS)

test-power: installed $(VENV)/has-test
	tests/boot/install-tools --qemu
	$(BIN)/pytest -q tests/power $(ARGS)

# The tests drive a real install of the wheel, not the checkout.
installed: $(VENV)/has-agent

$(VENV)/has-agent: pyproject.toml $(shell find agent systemd -not -path '*__pycache__*') | $(BIN)/pip
	$(BIN)/pip install -q .
	@touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q '.[$*]'
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

clean:
	rm -rf .cache build dist
