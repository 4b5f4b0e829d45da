"""What becomes of a launch when `run` is called again."""

import pytest

from agent.promise.second_run import IMAGE, LINE, Call, SecondRunAction, second_run_action


@pytest.mark.parametrize(
    ("first", "second", "facts", "expected"),
    [
        (Call(IMAGE), Call(), {}, SecondRunAction.REPLACE),
        (Call(IMAGE), Call(LINE), {}, SecondRunAction.REPLACE),
        (Call(IMAGE), Call(), {"by_person": True}, SecondRunAction.FOLLOW),
        (Call(IMAGE), Call(), {"is_awaiting": False}, SecondRunAction.FOLLOW),
        (Call(LINE), Call(IMAGE), {}, SecondRunAction.RETURN),
        (Call(LINE, "a"), Call(LINE), {}, SecondRunAction.RETURN),
        (Call(LINE, "a"), Call(LINE, "a"), {}, SecondRunAction.RETURN),
        (Call(LINE), Call(LINE, "a"), {"adds_anything": True}, SecondRunAction.REPLACE),
        (Call(LINE, "a"), Call(LINE, "b"), {}, SecondRunAction.FAIL),
        (Call(LINE), Call(), {}, SecondRunAction.FAIL),
        (Call(LINE), Call(), {"by_person": True}, SecondRunAction.FOLLOW),
        (Call(), Call(LINE), {"is_awaiting": False}, SecondRunAction.RETURN),
    ],
)
def test_a_second_run(first, second, facts, expected):
    facts = {"is_awaiting": True, "by_person": False, "adds_anything": False, **facts}
    assert second_run_action(first, second, **facts) is expected
