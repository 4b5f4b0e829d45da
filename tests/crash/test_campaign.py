"""Two or three faults a boot, chosen by a seed."""

import os
import random

import pytest
from harness.crashes import PHASES, Blow, Trial, play

from agent.tools.simulator import Fault

SEED = os.environ.get("CRASH_SEED", "1")
BOOTS = int(os.environ.get("CRASH_BOOTS", "10"))


def aws_fault(chance):
    service = chance.choice(["autoscaling", "cloudformation", "imds"])
    kinds = ["error", "throttle", "reset", "lose_reply", "hang"]
    if service != "imds":  # A denial by IMDS means that it is turned off, which does not pass.
        kinds.append("deny")
    kind = chance.choice(kinds)
    times = 1 if kind == "hang" else chance.randint(1, 3)
    return Fault(kind, service, times=times)


def blow(chance, at):
    how = chance.choice(["kill", "kill", "term", "freeze", "power cut", "aws", "aws"])
    if how == "aws":
        return Blow(how, at=at, fault=aws_fault(chance))
    victim = chance.choice(["runner", "runner", "guard", "watcher"])
    return Blow(how, victim, at, restart=chance.random() < 0.3, seconds=chance.uniform(0.2, 2))


def trial(chance):
    phase = chance.choice(["launch", *PHASES])
    points = [chance.randrange(24)]
    # The others follow closely, so that each falls while the agent is still dealing with the last.
    for _ in range(chance.randint(1, 2)):
        points.append(chance.randrange(5))
    blows = tuple(blow(chance, at) for at in points)
    return Trial(phase, chance.choice(["good", "good", "failing"]), blows, health=True)


@pytest.mark.parametrize("boot", range(BOOTS), ids=lambda boot: f"seed_{SEED}-boot_{boot:04}")
def test_the_promise_holds_through_several_faults(tmp_path, boot):
    chance = random.Random(f"{SEED} {boot}")
    # A boot can end before all its blows are due. It is checked too, but another takes its place.
    for attempt in range(20):
        has_all_blows_fallen = play(tmp_path / str(attempt), trial(chance))
        if has_all_blows_fallen:
            return
    pytest.fail("each boot ended before all its blows had fallen")
