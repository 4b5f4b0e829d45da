"""Three instances behind HAProxy, under load, while the group replaces and removes them."""

import json
from contextlib import ExitStack

import pytest
from harness.balanced.fleet import Fleet
from harness.balanced.instance import release


@pytest.fixture
def balanced(tmp_path):
    with ExitStack() as cleanup:
        fleet = Fleet(tmp_path, cleanup)
        fleet.create(release("old"))
        yield fleet


def answers_of(instances, name):
    return {f"{instance.id} {name}" for instance in instances}


def failed_requests(fleet):
    fleet.load.stop()
    return fleet.load.failures


def test_a_rolling_update_drops_no_request(balanced):
    assert balanced.roll(release("new")) is None

    assert balanced.serving() == answers_of(balanced.instances, "new")
    assert failed_requests(balanced) == []


def test_the_same_update_drops_requests_if_the_agent_ignores_the_balancer(balanced):
    assert balanced.roll(release("new", signals={"load_balancer": False})) is None

    assert balanced.serving() == answers_of(balanced.instances, "new")
    assert {answer.status for answer in failed_requests(balanced)} == {503}


def test_a_release_that_answers_502_is_rolled_back_while_the_old_instances_serve(balanced):
    old = balanced.instances.copy()

    # The verdict comes at the deadline, so that is short. A machine too slow to reach the balancer by then gets longer.
    for deadline in (10, 40, 160):
        failed = balanced.roll(release("broken", deadline=deadline))
        assert failed.signals == ["FAILURE"]
        status = json.dumps(failed.host.status())
        if "Target.ResponseCodeMismatch" in status:
            break

    assert "Target.ResponseCodeMismatch" in status
    assert balanced.serving() == answers_of(old, "old")
    assert failed_requests(balanced) == []


def test_a_scale_in_drops_no_request(balanced):
    leaving, *staying = balanced.instances

    balanced.scale_in(leaving)

    assert leaving.stopped.exists()
    assert balanced.serving() == answers_of(staying, "old")
    assert failed_requests(balanced) == []


def test_a_spot_notice_drops_no_request(balanced):
    leaving, *staying = balanced.instances

    balanced.interrupt(leaving)

    assert leaving.stopped.exists()
    assert balanced.serving() == answers_of(staying, "old")
    assert failed_requests(balanced) == []
