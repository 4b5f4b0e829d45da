"""A rehearsal shows that declaring CodeDeploy does not keep a failed launch."""

import pytest


@pytest.mark.parametrize(("key", "is_shown"), [("", True), ("on_failure: keep", False)], ids=["default", "keep"])
def test_a_rehearsal_names_the_key_that_keeps_a_failed_launch(offline, key, is_shown):
    result = offline.agent("rehearse", offline.config(f"signals: {{codedeploy: true}}\n{key}\nsteps: []"))

    assert result.code == 0
    assert ("on_failure: keep would keep it" in result.stdout) == is_shown
