"""A short sweep: a few points in each phase. `make test-crash` plays the others."""

import pytest
from harness.crashes import Blow, Trial, play_until_struck

RUNNER = ("runner",)
GUARD = ("guard",)
TRIALS = {
    "launch, killed at once": Trial("launch", "good", (Blow("kill", at=2),), ("write",), RUNNER),
    "launch, power cut among the steps": Trial("launch", "good", (Blow("power cut", at=10),), ("write",), RUNNER),
    "launch, TERM as it fails": Trial("launch", "failing", (Blow("term", at=6),), ("call",), RUNNER),
    "launch, guard killed as it settles": Trial("launch", "dying", (Blow("kill", "guard", 2),), ("write",), GUARD),
    "on_service, power cut": Trial("on_service", "good", (Blow("power cut", at=6),), ("call",), RUNNER),
    "on_terminate, killed": Trial("on_terminate", "good", (Blow("kill", at=5),), ("write",), RUNNER),
}


@pytest.mark.parametrize("name", TRIALS)
def test_the_promise_holds_through_a_crash(tmp_path, name):
    play_until_struck(tmp_path, TRIALS[name])
