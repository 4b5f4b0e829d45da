"""One blow a boot, at each durable write and each AWS call of a phase in turn."""

import itertools
import os
import random
from typing import NamedTuple

import pytest
from harness.crashes import PHASES, Blow, Trial, play, play_until_struck

SEED = os.environ.get("CRASH_SEED", "1")
HOW_MANY = os.environ.get("CRASH_SWEEPS", "12")
# About how many points there are. Only a sample needs it, and one that aims too late tries again.
POINTS = {("runner", "write"): 20, ("runner", "call"): 9, ("guard", "write"): 8, ("guard", "call"): 5}


class Sweep(NamedTuple):
    phase: str
    ending: str
    target: str
    kind: str

    @property
    def whose(self):
        return "guard" if self.target == "settling_guard" else "runner"

    def trial(self, at):
        chance = random.Random(f"{SEED} {self} {at}")
        return Trial(self.phase, self.ending, (self._blow(at, chance),), (self.kind,), (self.whose,))

    def _blow(self, at, chance):
        signal = chance.choice(["kill", "term"])
        if self.target == "stopped_runner":
            return Blow("term", "runner", at)
        if self.target == "waiting_guard":
            return Blow(signal, "guard", at)
        if chance.random() < 0.5:
            return Blow("power cut", at=at)
        restart = chance.random() < 0.5
        if self.whose == "guard":
            return Blow(signal, "guard", at, restart)
        return Blow("kill", "runner", at, restart)


CASES = [
    *itertools.product(["good", "failing"], ["killed_runner", "stopped_runner", "waiting_guard"]),
    ("dying", "settling_guard"),
]
SWEEPS = [Sweep(phase, *case, kind) for phase in PHASES for case in CASES for kind in ("write", "call")]
CHOSEN = SWEEPS if HOW_MANY == "all" else random.Random(SEED).sample(SWEEPS, int(HOW_MANY))


@pytest.mark.parametrize("sweep", CHOSEN, ids=lambda sweep: "-".join([f"seed_{SEED}", *sweep]))
def test_the_promise_holds_wherever_the_blow_falls(tmp_path, sweep):
    if HOW_MANY == "all":
        for at in itertools.count():
            has_blow_fallen = play(tmp_path / str(at), sweep.trial(at))
            if not has_blow_fallen:  # The phase has no more points.
                break
        assert at > 0, "the sweep reached no point at all"
    else:
        at = random.Random(f"{SEED} {sweep}").randrange(POINTS[sweep.whose, sweep.kind])
        play_until_struck(tmp_path, sweep.trial(at))
