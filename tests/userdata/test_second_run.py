"""What becomes of a launch when `run` is called again."""

import pytest

from agent.promise.second_run import IMAGE, LINE, Call, Meeting, second_run_action


@pytest.mark.parametrize(
    ("first", "second", "facts", "expected"),
    [
        (Call(IMAGE), Call(), {}, Meeting.RELIEVE),
        (Call(IMAGE), Call(LINE), {}, Meeting.RELIEVE),
        (Call(IMAGE), Call(), {"by_person": True}, Meeting.FOLLOW),
        (Call(IMAGE), Call(), {"is_awaiting": False}, Meeting.FOLLOW),
        (Call(LINE), Call(IMAGE), {}, Meeting.RETURN),
        (Call(LINE, "a"), Call(LINE), {}, Meeting.RETURN),
        (Call(LINE, "a"), Call(LINE, "a"), {}, Meeting.RETURN),
        (Call(LINE), Call(LINE, "a"), {"adds_anything": True}, Meeting.RELIEVE),
        (Call(LINE, "a"), Call(LINE, "b"), {}, Meeting.FAIL),
        (Call(LINE), Call(), {}, Meeting.FAIL),
        (Call(LINE), Call(), {"by_person": True}, Meeting.FOLLOW),
        (Call(), Call(LINE), {"is_awaiting": False}, Meeting.RETURN),
    ],
)
def test_a_second_run(first, second, facts, expected):
    facts = {"is_awaiting": True, "by_person": False, "adds_anything": False, **facts}
    assert second_run_action(first, second, **facts) is expected
