#!/usr/bin/env bash
# Checks every shell script, template and HCL file, the module, the constructs, and the wheelhouse, without calling AWS. `make check` runs it.
set -euo pipefail
cd "$(dirname "$0")/.."

# Outside the checkout: the AWS provider alone is over 1 GB.
tools=${XDG_CACHE_HOME:-$HOME/.cache}/bootstrap-agent-check
if [ ! -e "$tools/ready" ]; then
    installer=$(command -v micromamba || command -v mamba || command -v conda) ||
        { echo "the checkers come from conda-forge: install micromamba" >&2 && exit 1; }
    rm -rf "$tools"
    "$installer" create -q -y -p "$tools" --override-channels -c conda-forge \
        opentofu packer shellcheck 'terraform-provider-aws=6'
    mv "$tools/plugins/registry.terraform.io" "$tools/plugins/registry.opentofu.org"
    touch "$tools/ready"
fi
export PATH="$tools/bin:$PATH" CHECKPOINT_DISABLE=1 AWS_EC2_METADATA_DISABLED=true

scripts=()
while IFS= read -r -d '' file; do
    if [ -f "$file" ] && [[ $file == *.sh || $(head -n 1 "$file" | tr -d '\0') =~ ^#!.*[/\ ](ba)?sh( |$) ]]; then
        scripts+=("$file")
    fi
done < <(git ls-files -z --cached --others --exclude-standard)
shellcheck "${scripts[@]}"
echo "shellcheck: ${#scripts[@]} scripts pass"

# Its amazon plugin is not on conda-forge, so the builder's own settings go unchecked.
packer fmt -check -diff packaging/packer
packer validate -syntax-only packaging/packer

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# The tests reach no registry, so what the TypeScript construct is built with is installed here.
command -v npm >/dev/null || { echo "the CDK constructs need Node.js and npm: install them" >&2 && exit 1; }
(cd packaging/cdk/typescript && npm install --silent --ignore-scripts --no-audit --no-fund --no-update-notifier)
pytest -q tests/iac --basetemp "$scratch/iac" --timeout 900
cfn-lint examples/cloudformation/stack.yaml examples/evidence/bucket.yaml
echo "cfn-lint: the stacks pass"

# The boot tests install from a wheelhouse for this machine. These are as far from that as they get.
python packaging/wheelhouse.py dist/bootstrap_agent-*.whl "$scratch/wheelhouse" --pythons 3.9 3.14 --machines aarch64
grep -q '^urllib3==1\.' "$scratch/wheelhouse/requirements-3.9-aarch64.txt" # botocore's limit, on 3.9 alone
ls "$scratch"/wheelhouse/wheels/*-cp39-*aarch64.whl >/dev/null
ls "$scratch"/wheelhouse/wheels/*-cp314-*aarch64.whl >/dev/null
echo "wheelhouse: the oldest and the newest Python get their own wheels, on arm64"

# In a copy, so that no lock file is left that names the local provider.
copy=$scratch/terraform
mkdir "$copy"
cp examples/terraform/* "$copy"
tofu fmt -check -diff -recursive examples/terraform packaging/terraform tests/iac/plain
tofu -chdir="$copy" init -no-color -backend=false -plugin-dir="$tools/plugins" >/dev/null
tofu -chdir="$copy" test -no-color
