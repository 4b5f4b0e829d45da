"""Metadata for tests of AWS::CloudFormation::Init."""

import json

INIT = "AWS::CloudFormation::Init"


def metadata(host, init, **siblings):
    """Return a resource's Metadata. WORK/ in it stands for the host's work directory."""
    document = {INIT: init}
    for key, value in siblings.items():
        document[f"AWS::CloudFormation::{key}"] = value
    text = json.dumps(document)
    return json.loads(text.replace("WORK/", f"{host.work}/"))


def metadata_file(host, init, name="metadata.json", **siblings):
    path = host.directory / name
    path.write_text(json.dumps(metadata(host, init, **siblings), indent=1, ensure_ascii=False))
    return path


def note(word):
    """A config that adds a line to WORK/order."""
    return {"commands": {"note": {"command": f"echo {word} >> WORK/order"}}}


def init_steps(host, phase="cfn_init"):
    return {step["name"]: step for step in host.status()["phases"][phase]["steps"]}


def cfn_signal(fleet, flags=""):
    return f"bootstrap-agent cfn-signal --stack {fleet.stack.name} --resource {fleet.stack.resource} {flags}"
