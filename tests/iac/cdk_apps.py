"""Synthesises the apps in each language, with an installed construct and no network."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from harness.host import STARTUP
from iac.cdk_cases import CASES, CONFIGS
from iac.launches import ACCOUNT, REGION
from iac.page import PLAIN, REPOSITORY, follow, section

APPS = Path(__file__).with_name("apps")
TYPESCRIPT = REPOSITORY / "packaging/cdk/typescript"
EXAMPLE = REPOSITORY / "examples/cdk"
EXAMPLE_CONTEXT = {
    "image": "ami-0123456789abcdef0",
    "vpc": "vpc-0123456789abcdef0",
    "subnets": "subnet-0123456789abcdef0,subnet-0123456789abcdef1",
    "security_group": "sg-0123456789abcdef0",
}
AGENT_BIN = Path(sys.executable).parent


def synthesise_typescript(folder):
    """Install what `npm pack` makes. Return the folder that has one for each case, and for each step of the page."""
    steps = _write_sources(folder, "TypeScript", ".ts")
    (folder / "package.json").write_text("{}")
    npm = ["npm", "--offline", "--no-audit", "--no-fund", "--no-update-notifier"]
    _run(folder, [*npm, "pack", TYPESCRIPT], PATH=os.environ["PATH"])
    [package] = folder.glob("*.tgz")
    _run(folder, [*npm, "install", "--legacy-peer-deps", package], PATH=os.environ["PATH"])
    for name in ("aws-cdk-lib", "constructs", "@types"):
        (folder / "node_modules" / name).symlink_to(TYPESCRIPT / "node_modules" / name)

    options = ["--strict", "--skipLibCheck", "--module", "node16", "--target", "es2022", "--types", "node"]
    _run(folder, [TYPESCRIPT / "node_modules/.bin/tsc", *options, *folder.glob("*.ts")], PATH=os.environ["PATH"])

    # An empty PATH shows that a synthesis without a config needs neither Python nor the agent.
    with_config = {name: given for name, given in CASES.items() if "config" in given}
    without_config = {name: given for name, given in {**steps, **CASES}.items() if "config" not in given}
    for cases, path in ((without_config, ""), (with_config, str(AGENT_BIN))):
        (folder / "cases.json").write_text(json.dumps(cases))
        _run(folder, [shutil.which("node"), "synthesise.js", "cases.json"], PATH=path)
    return folder / "out"


def synthesise_python(folder):
    """Return the folder that has one for each case, for each step of the page, and for the example."""
    steps = _write_sources(folder, "Python", ".py")
    (folder / "cases.json").write_text(json.dumps({**steps, **CASES}))
    _run(
        folder,
        [sys.executable, "synthesise.py", "cases.json", EXAMPLE / "app.py"],
        PATH=f"{AGENT_BIN}:{os.environ['PATH']}",
        CDK_OUTDIR=str(folder / "out/example"),
        CDK_CONTEXT_JSON=json.dumps(EXAMPLE_CONTEXT),
        CDK_DEFAULT_ACCOUNT=ACCOUNT,
        CDK_DEFAULT_REGION=REGION,
    )
    return folder / "out"


def _write_sources(folder, heading, suffix):
    """Return a case for the plain app, and for the app after each step of the page."""
    shutil.copy(APPS / f"synthesise{suffix}", folder)
    for name, text in CONFIGS.items():
        (folder / name).write_text(text)

    versions = follow(section(heading), (PLAIN / f"web{suffix}").read_text())
    for step, source in versions.items():
        (folder / f"{step}{suffix}").write_text(source)
    return {step: {"module": step} for step in versions}


def _run(folder, command, **variables):
    refused = folder / "refused-addresses"
    environment = {
        "HOME": str(folder),
        "NODE_OPTIONS": f'--require "{APPS / "no_network.js"}"',
        "PYTHONPATH": STARTUP,
        "TEST_REFUSED_ADDRESSES": str(refused),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
        "CDK_VALIDATION": "false",  # It is slow, and cfn-lint follows.
        "JSII_RUNTIME_PACKAGE_CACHE_ROOT": str(REPOSITORY / ".cache/jsii"),
        **variables,
    }
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert not refused.exists(), f"{command[0]} tried to reach {refused.read_text()}"
    assert result.returncode == 0, result.stdout + result.stderr
