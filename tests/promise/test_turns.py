"""Whether the group can spare an instance whose check fails, and whose turn it is."""

import math
import random

import pytest

from agent.promise import turns
from agent.promise.group import GroupState
from agent.promise.group_description import GroupDescription, Member

TURN = 30
NOON = 1_800_000_000  # A turn begins at this time.
SERVING = Member("", GroupState.IN_SERVICE, is_healthy=True)
MARKED = SERVING._replace(is_healthy=False)
LAUNCHING = SERVING._replace(state=GroupState.PENDING_WAIT)
LEAVING = SERVING._replace(state=GroupState.TERMINATING)
LARGE = SERVING._replace(weight=4)


def group_of(desired, members):
    named = tuple(member._replace(id=f"i-{number}") for number, member in enumerate(members))
    return GroupDescription(desired_capacity=desired, members=named)


def with_marks(group, ids):
    members = tuple(member._replace(is_healthy=member.id not in ids) for member in group.members)
    return group._replace(members=members)


def gets_a_turn(group, on_trial=()):
    return any(not turns.hold_of(group, "i-0", NOON + TURN * turn, on_trial) for turn in range(100))


@pytest.mark.parametrize(
    ("desired", "members", "may_go"),
    [
        (1, [SERVING], True),
        (0, [SERVING], True),
        (2, [SERVING] * 2, True),
        (2, [SERVING, MARKED], False),
        (3, [SERVING] * 3, True),
        (3, [SERVING] * 2, False),
        (3, [SERVING, SERVING, MARKED], False),
        (3, [SERVING, SERVING, LAUNCHING], False),
        (3, [SERVING, SERVING, LEAVING, LAUNCHING], False),
        (3, [SERVING, SERVING, SERVING, LEAVING], True),
        (3, [MARKED, MARKED, MARKED], True),
        (3, [LEAVING, SERVING, SERVING, SERVING], False),
        (4, [SERVING] * 3, True),
        (9, [SERVING] * 7, True),
        (9, [SERVING] * 6, False),
        (12, [LARGE] * 3, True),
        (12, [LARGE] * 2, False),
        (4, [LARGE], True),
        (5, [LARGE], False),
        (5, [LARGE] * 2, True),
    ],
)
def test_no_instance_goes_while_a_third_of_the_desired_capacity_is_missing(desired, members, may_go):
    assert gets_a_turn(group_of(desired, members)) == may_go


@pytest.mark.parametrize("size", [2, 3, 4, 7, 30])
def test_exactly_a_third_go_however_the_looks_and_marks_of_a_turn_interleave(size):
    group = group_of(size, [SERVING] * size)
    for seed in range(40):
        chance = random.Random(seed)
        going = []
        for member in chance.sample(group.members, size):
            shown = chance.sample(going, chance.randint(0, len(going)))
            if not turns.hold_of(with_marks(group, shown), member.id, NOON + TURN * seed + chance.uniform(0, 14)):
                going.append(member.id)
        assert len(going) == math.ceil(size / 3)


@pytest.mark.parametrize(("desired", "members"), [(5, [LARGE] * 2), (5, [LARGE, SERVING]), (10, [LARGE] * 3)])
def test_one_turn_never_takes_all_of_a_weighted_group(desired, members):
    group = group_of(desired, members)
    for turn in range(20):
        assert any(turns.hold_of(group, member.id, NOON + TURN * turn) for member in group.members)


def test_no_instance_goes_in_the_second_half_of_a_turn():
    group = group_of(3, [SERVING] * 3)
    assert all(turns.hold_of(group, member.id, NOON + 15) for member in group.members)


def test_the_only_instance_waits_for_no_turn():
    assert turns.hold_of(group_of(1, [SERVING]), "i-0", NOON + 15) is None


@pytest.mark.parametrize("instance_id", ["i-0", "i-1", "i-2"])
def test_an_instance_that_waits_is_told_when_its_turn_comes(instance_id):
    group = group_of(3, [SERVING] * 3)
    hold = turns.hold_of(group, instance_id, NOON + 20)
    assert turns.hold_of(group, instance_id, NOON + 20 + hold.turn_in) is None


def test_an_instance_on_trial_does_not_count():
    assert not gets_a_turn(group_of(3, [SERVING] * 3), on_trial=["i-2"])


@pytest.mark.parametrize(
    ("earlier", "on_trial"),
    [
        (None, []),
        ({"i-0": 0, "i-1": 0}, ["i-2"]),
        ({"i-0": 0, "i-1": 150}, ["i-1", "i-2"]),
        ({"i-0": 0, "i-1": 90}, []),
        ({"i-0": 0, "i-1": 0, "i-gone": 90}, ["i-2"]),
    ],
)
def test_new_instances_are_on_trial_until_one_of_them_has_outlasted_its_launch(earlier, on_trial):
    ends = turns.trial_ends(earlier, group_of(3, [SERVING] * 3), new_end=200)
    assert turns.still_on_trial(ends, now=100) == on_trial
