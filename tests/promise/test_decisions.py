"""The pure decisions, as tables."""

import botocore.session
import pytest

from agent.promise import delivery, group, life
from agent.promise.delivery import Answer, Tries
from agent.promise.group import GroupState, Sighting, Target
from agent.promise.hook_waits import wait_of
from agent.promise.life import Move, Notice, Watch
from agent.promise.record import Owner, Reason, Record, Signal, StepState
from agent.promise.standing import Facts, Standing, standing
from agent.promise.verdict import Proof, verdict

OWED = (Signal("cloudformation"),)
TERM = Reason("terminated", "the agent got SIGTERM")


def record(phase="launch", number=1, state="succeeded", **fields):
    fields = {"target": "InService", "delivery_boot": "b", "queued": False, "firmware_id": "i-1", **fields}
    plain = Record(
        phase, number, boot="b", owner=Owner(1, ""), started_at=0, uptime=0, origin=0, kill_at=100, not_a_launch=""
    )
    return plain._replace(state=state, **fields)


def records(*runs):
    return {run.phase: run for run in runs}


@pytest.mark.parametrize(
    ("stored", "facts", "expected"),
    [
        (None, {}, Standing.ABSENT),
        (None, {"damaged": True}, Standing.DAMAGED),
        (record(), {"firmware_id": "i-2"}, Standing.FOREIGN),
        (record(), {"firmware_id": ""}, Standing.CLOSED),
        (record(state="running", queued=True, handed_over=True), {}, Standing.QUEUED),
        (record(state="running", queued=True, handed_over=True), {"now": 101, "owner_alive": True}, Standing.ORPHANED),
        (record(state="running"), {"owner_alive": True}, Standing.RUNNING),
        (record(state="running"), {"owner_alive": True, "now": 101}, Standing.FROZEN),
        (record(state="running"), {"owner_alive": True, "boot": "c"}, Standing.SUSPENDED),
        (record(state="running"), {"stopping": True}, Standing.STOPPING),
        (record(state="running"), {}, Standing.ORPHANED),
        (record(signals=OWED), {"owner_alive": True}, Standing.DELIVERING),
        (record(signals=OWED), {"owner_alive": True, "boot": "c"}, Standing.OWING),
        (record(signals=OWED), {}, Standing.OWING),
    ],
)
def test_standing(stored, facts, expected):
    assert standing(stored, Facts("b", 50, "i-1")._replace(**facts)) is expected


def step(state, code="", **fields):
    return StepState("a", "run", state, reason=Reason(code, "") if code else None, **fields)


@pytest.mark.parametrize(
    ("proof", "code"),
    [
        ({"steps": []}, None),
        ({"steps": [step("succeeded"), step("skipped"), step("failed", "step_failed", ignored=True)]}, None),
        ({"steps": [step("succeeded")], "out_of_time": Reason("deadline_exceeded", "")}, None),
        ({"steps": [step("pending")], "out_of_time": Reason("deadline_exceeded", "")}, "deadline_exceeded"),
        ({"steps": None}, "internal_error"),
        ({"steps": [step("running")]}, "internal_error"),
        ({"steps": [step("succeeded")], "stopped": TERM}, "terminated"),
        ({"steps": [step("failed", "stopped"), step("failed", "step_failed", seconds=2)]}, "step_failed"),
        ({"steps": [], "destination": Target.TERMINATED}, "terminated"),
        ({"steps": [], "destination": Target.UNKNOWN}, "destination_unknown"),
    ],
)
def test_verdict(proof, code):
    reason = verdict("launch", Proof(destination=Target.SERVICE)._replace(**proof))
    assert (reason.code if reason else None) == code


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        (Sighting("Warmed:Stopped"), "Warmed:Stopped"),
        (Sighting("", GroupState.POOL_WAIT), "Warmed:"),
        (Sighting(None, GroupState.PENDING_WAIT), "InService"),
        (Sighting("", GroupState.TERMINATING_WAIT), "Terminated"),
        (Sighting("", GroupState.UNLISTED), ""),
        (Sighting("", GroupState.UNLISTED, tagged=True), None),
        (Sighting("", age=999), None),  # One call was throttled.
        (Sighting("", age=999, asked_for=15), ""),  # A lone instance has no route to the API.
        (Sighting("", age=999, denied=True), ""),
        (Sighting("", age=999, tagged=False), ""),
        (Sighting("", age=5, denied=True, tagged=False), None),
        (Sighting(None, denied=True, asked_for=999), None),
    ],
)
def test_destination(seen, expected):
    assert group.destination(seen) == expected


def test_every_state_that_botocore_names_is_known():
    words = botocore.session.Session().get_service_model("autoscaling").shape_for("LifecycleState").enum
    assert [word for word in words if group.state_of(word) is GroupState.UNKNOWN] == []


def test_a_state_that_is_new_is_unknown():
    assert group.state_of("Levitating") is GroupState.UNKNOWN


@pytest.mark.parametrize(
    ("run", "word", "expected"),
    [
        (record(), "ReplacingRootVolume:Proceed", "early"),
        (record(), "Pending:Wait", "open"),
        (record(), "InService", "over"),
        (record(target="Warmed:Stopped"), "Warmed:Pending", "early"),
        (record(target="Warmed:Stopped"), "Pending:Wait", "over"),  # That wait is for `on_service`.
        (record(state="failed", target=""), "Warmed:Pending:Wait", "open"),  # A guard settled it.
        (record("on_service"), "Warmed:Stopped", "early"),
        (record("on_service"), "Warmed:Terminating", "over"),
        (record("on_terminate", target="Terminated"), "InService", "early"),
        (record("on_terminate", target="Terminated"), "ReplacingRootVolume:Wait", "open"),
        (record("on_terminate", target="Terminated"), "Terminating:Retained", "over"),
        (record("on_terminate", target="Warmed:Running"), "Warmed:Pending:Wait", "open"),
        (record("on_terminate", target="Warmed:Running"), "Warmed:Running", "over"),
        (record("on_terminate"), "InService", "over"),  # This drain is for a Spot notice.
        (record("release", target="Warmed:Terminated"), "Warmed:Terminating", "early"),
    ],
)
def test_where_a_hook_stands(run, word, expected):
    wait = wait_of(run)
    state = group.state_of(word)
    assert (state in wait.early) == (expected == "early")
    assert (state in wait.open) == (expected == "open")


SPOT_DRAIN = record("on_terminate", 2, termination={"cause": "spot", "notice": "T1", "until": 120})
POOLED = record(target="Warmed:Running")


@pytest.mark.parametrize(
    ("runs", "notice", "move"),
    [
        ([record()], {}, None),
        ([record()], {"target": None, "spot": "T1"}, None),
        ([record()], {"target": "Terminated"}, Move("on_terminate", "scale_in")),
        ([record()], {"target": "Warmed:Stopped"}, Move("on_terminate", "warm_pool")),
        ([record(state="running")], {"target": "Warmed:Stopped"}, None),
        ([record()], {"spot": "T1"}, Move("on_terminate", "spot")),
        ([record(), SPOT_DRAIN], {"spot": "T1"}, None),
        ([record(), SPOT_DRAIN], {"target": "Terminated"}, Move("release")),
        ([record(), SPOT_DRAIN], {"spot": "T2", "wall": 999}, Move("on_terminate", "spot")),
        ([POOLED], {}, Move("on_service")),
        ([POOLED], {"target": "Warmed:Terminated"}, Move("release")),
        ([POOLED._replace(state="failed")], {}, None),
        ([record(signals=OWED)], {"open_hook": "launch"}, Move("on_service")),
        ([record(), record("on_boot", 2, target="Warmed:")], {}, Move("on_service")),
    ],
)
def test_next_move(runs, notice, move):
    seen = Notice("b", 0, "InService")._replace(**notice)
    assert life.next_move(records(*runs), Watch(on_terminate=True), seen) == move


@pytest.mark.parametrize(
    ("runs", "earlier", "announced", "expected"),
    [
        ([record()], None, "T1", "T1"),
        ([record()], "T1", "T2", "T1"),
        ([record()], "T1", "", ""),
        ([record(), SPOT_DRAIN], None, "T2", "T1"),  # The watcher was restarted.
        ([record(), SPOT_DRAIN], "", "T2", "T2"),
    ],
)
def test_a_spot_notice_is_the_same_until_it_has_gone(runs, earlier, announced, expected):
    assert life.spot_notice(records(*runs), earlier, announced) == expected


@pytest.mark.parametrize(
    ("runs", "target", "expected"),
    [
        ([record()], None, "succeeded"),
        ([POOLED], None, "running"),
        ([POOLED], "InService", "running"),
        ([POOLED], "Warmed:Running", "succeeded"),
        ([POOLED, record("on_service", 2, "failed")], None, "failed"),
        ([record(), record("on_terminate", 2, target="Terminated")], None, "failed"),
        ([record(), SPOT_DRAIN], None, "failed"),
    ],
)
def test_the_gate(runs, target, expected):
    assert life.gate(records(*runs), Notice("b", 0, target)) == expected


def play(answers, seconds=60):
    """The times at which each listener of a failure is tried, if each takes 1 s to give its answer."""
    waiting = [Tries(target, removes=target == "lifecycle") for target in answers]
    tried = {}
    now = 0.0
    while waiting and now < seconds:
        tries, due_at = delivery.next_try(waiting, now)
        place = waiting.index(tries)
        began = max(now, due_at)
        now = began + 1
        tried.setdefault(tries.target, []).append(began)

        tries = delivery.after_try(tries, answers[tries.target], began, ended=now, jitter=0.5)
        if delivery.signal_after(tries, deliver_until=3600).open:
            waiting[place] = tries
        else:
            del waiting[place]
    return tried


DONE = Answer("delivered")
DOWN = Answer("pending", retry_for=3600)
DENIED = Answer("pending", retry_for=3600, refused=True)


def test_a_dead_listener_has_its_head_start_and_then_blocks_no_other():
    tried = play({"evidence": DOWN, "cloudformation": DONE, "lifecycle": DONE})
    assert 10 <= tried["cloudformation"][0] < tried["lifecycle"][0] <= 12
    assert tried["evidence"][-1] > 50


def test_a_refusal_holds_up_only_the_removal():
    tried = play({"evidence": DENIED, "cloudformation": DONE, "lifecycle": DONE})
    assert tried["cloudformation"] == [1]
    assert 10 <= tried["lifecycle"][0] <= 12


def test_news_is_tried_once_more_before_each_try_at_removal():
    tried = play({"cloudformation": DOWN, "lifecycle": DOWN})
    for before, after in zip(tried["lifecycle"], tried["lifecycle"][1:]):
        assert any(before < news < after for news in tried["cloudformation"])


def test_delivery_ends_after_the_hour():
    tries = delivery.after_try(Tries("cloudformation", False), DOWN, 3599, 3601, 0)
    assert delivery.signal_after(tries, 3600) == Signal("cloudformation", "undelivered", "", False)
