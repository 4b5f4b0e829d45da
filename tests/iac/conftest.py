"""Each tool's group, at each step of docs/existing-group.md. `make check` installs the tools, and runs these tests."""

import json
import re
import shutil
from typing import NamedTuple

import pytest
from harness import Host
from iac.cdk_apps import synthesise_python, synthesise_typescript
from iac.launches import ACCOUNT
from iac.page import PLAIN, blocks, follow, section, with_stage
from iac.stacks import HandWritten, Synthesised
from iac.tofu import Workspace
from moto.server import ThreadedMotoServer

CDK_STEPS = ("plain", "observe", "enforce", "hook")


class Rollout(NamedTuple):
    workspace: Workspace
    # Each of these has an entry for each step.
    files: dict
    actions: dict
    web: dict
    api: dict


@pytest.fixture(scope="session")
def cloudformation(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cloudformation")
    instructions = section("With CloudFormation")
    [commands] = blocks(instructions, "sh")
    print_policy, create_policy = commands.splitlines()
    with Host(folder, {"AWS_EC2_METADATA_DISABLED": "true"}) as workstation:
        assert workstation.agent("-c", print_policy, program=["sh"]).code == 0
    name, file = re.search(r"--policy-name (\S+) --policy-document file://(\S+)", create_policy).groups()
    policies = {f"arn:aws:iam::{ACCOUNT}:policy/{name}": json.loads((folder / file).read_text())["Statement"]}

    templates = {}
    for step, source in follow(instructions, (PLAIN / "stack.yaml").read_text()).items():
        path = folder / f"{step}.yaml"
        path.write_text(source)
        templates[step] = HandWritten(path, policies)
    return templates


@pytest.fixture(scope="session")
def moto_url():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    _, port = server.get_host_and_port()
    yield f"http://127.0.0.1:{port}"
    server.stop()


@pytest.fixture(scope="session")
def rollout(tmp_path_factory, moto_url):
    """Create the plain groups, apply each step to them, and then take the first step back."""
    web = follow(section("With Terraform or OpenTofu"), (PLAIN / "main.tf").read_text())
    api = follow(section("With terraform-aws-modules/autoscaling", "terraform.md"), (PLAIN / "wrapped.tf").read_text())
    api["enforce"] = with_stage(api["observe"], "enforce")
    api["hook"] = with_stage(api["observe"], "hook")
    files = {step: {"main.tf": web[step], "wrapped.tf": api[step]} for step in web}
    files["back"] = files["enforce"]

    folder = shutil.copytree(PLAIN, tmp_path_factory.mktemp("terraform"), dirs_exist_ok=True)
    result = Rollout(Workspace(folder, moto_url), files, {}, {}, {})
    for step in files:
        result.actions[step] = result.workspace.apply(files[step])
        result.web[step] = result.workspace.deployed("web")
        result.api[step] = result.workspace.deployed("api")
    return result


@pytest.fixture(scope="session")
def terraform(rollout):
    return rollout.web


@pytest.fixture(scope="session")
def typescript_out(tmp_path_factory):
    return synthesise_typescript(tmp_path_factory.mktemp("typescript"))


@pytest.fixture(scope="session")
def python_out(tmp_path_factory):
    return synthesise_python(tmp_path_factory.mktemp("python"))


@pytest.fixture(scope="session")
def typescript(typescript_out):
    return {step: Synthesised(typescript_out / step) for step in CDK_STEPS}


@pytest.fixture(scope="session")
def python(python_out):
    return {step: Synthesised(python_out / step) for step in CDK_STEPS}
