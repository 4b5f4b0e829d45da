"""A fingerprint goes into a launch template, so one that moves with a release of the agent replaces whole fleets."""

import json

from harness import released


def test_the_examples_keep_their_fingerprints(host, aws):
    released.put_inputs(aws)
    found = {path.name: released.fingerprint(host, aws, path) for path in released.EXAMPLES}
    assert found == json.loads((released.FOLDER / "0.1.0/fingerprints.json").read_text())
