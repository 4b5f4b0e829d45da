"""A fingerprint goes into a launch template, so one that moves with a release of the agent replaces whole fleets."""

import json
import sys

from harness import released

RECORDED = json.loads((released.FOLDER / "0.1.0/fingerprints.json").read_text())
RECORDED_LATER = json.loads((released.FOLDER / "7f4059d/fingerprints.json").read_text())
# This takes `fingerprint FOLDER FLAGS`, and does each config there in one process, as imports take most of the time.
EACH_IN_TURN = """
import pathlib, sys
from agent.cli.inputs import fingerprint

folder, *flags = sys.argv[2:]
for config in sorted(pathlib.Path(folder).glob("*.yaml")):
    if fingerprint([str(config), *flags]) != 0:
        sys.exit(f"{config.name} has no fingerprint")
"""


def test_the_command_prints_the_fingerprint_that_was_released(host, aws):
    released.put_inputs(aws)
    config = released.FOLDER / "examples/web-service.yaml"
    assert released.fingerprint(host, aws, config) == RECORDED[config.name]


def test_the_examples_keep_their_fingerprints(host, aws):
    released.put_inputs(aws)
    program = [sys.executable, "-c", EACH_IN_TURN]

    printed = released.fingerprint(host, aws, released.FOLDER / "examples", program=program)

    names = [path.name for path in released.EXAMPLES]
    assert dict(zip(names, printed.split())) == RECORDED


def test_both_releases_gave_the_same_fingerprints():
    assert RECORDED_LATER == RECORDED
