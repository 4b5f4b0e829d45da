"""The promise's first six invariants, judged by what AWS saw and what the steps did in one phase."""

LAUNCHED = ("bootstrap-launch", "CONTINUE")


def check_invariants(life):
    view = life.view(life.host.status())
    if view["state"] == "never_ran":
        # The runner died before its first record, so all must be as if the userdata had not begun.
        assert life.host.lines("ran") == []
        assert life.aws.group.results == []
        assert life.aws.stack.signals == []
        assert life.host.marker() is None
        return

    assert view["state"] in ("succeeded", "failed")
    succeeded = view["state"] == "succeeded"
    _one_verdict(life, view["state"])
    if succeeded:
        _success_is_proved(life, view)
    _removal_is_earned(life, succeeded)
    _every_hook_is_answered(life, succeeded)
    _news_comes_before_removal(life)
    _nothing_runs_twice(life)


def _calls(life, action):
    return [call for call in life.aws.calls[life.first_call :] if call.action == action]


def _blows(life, *hows):
    return [strike.blow for strike in life.strikes if strike.blow.how in hows]


def _may_abandon_drain(life, succeeded):
    """A failed drain answers ABANDON if the group's lifecycle policy cannot be read."""
    is_hindered = any(blow.fault.service == "autoscaling" for blow in _blows(life, "aws"))
    return life.trial.phase == "on_terminate" and not succeeded and is_hindered


def _one_verdict(life, state):
    """Every attempt counts, and not only those that AWS accepted."""
    phase = life.trial.phase
    good_news = state == "succeeded" or phase == "on_terminate"
    status = "SUCCESS" if good_news else "FAILURE"
    results = {"CONTINUE" if good_news else "ABANDON"}
    if _may_abandon_drain(life, state == "succeeded"):
        results.add("ABANDON")

    assert {call.params["Status"] for call in life.aws.calls if call.action == "SignalResource"} == {status}
    assert life.aws.stack.signals == [status]
    sent = {call.params["LifecycleActionResult"] for call in _calls(life, "CompleteLifecycleAction")}
    assert sent
    assert sent <= results
    assert {strike.state for strike in life.strikes} <= {"never_ran", "running", state}
    assert life.host.marker() == ("0\n" if good_news else "1\n")


def _success_is_proved(life, view):
    assert life.trial.ending == "good"
    assert life.host.lines("ran") == ["first", "last"]
    assert life.host.lines("beside") == ["x"]
    assert {step["state"] for step in view["steps"]} == {"succeeded"}

    if _blows(life, "power cut"):
        return  # The next boot cannot know of a blow that left no trace.
    for strike in life.strikes:
        ended_the_runner = strike.blow.how in ("kill", "term") and strike.blow.victim == "runner"
        if ended_the_runner:
            assert strike.ran != ["first"]


def _removal_is_earned(life, succeeded):
    was_stopped = _blows(life, "power cut") or any(blow.victim == "runner" for blow in _blows(life, "kill", "term"))
    assert succeeded or was_stopped or life.trial.ending != "good"
    # A launch that failed may be marked too, if AWS left it in doubt about its ABANDON.
    if succeeded or life.trial.phase == "on_terminate" or not _blows(life, "aws"):
        assert life.aws.group.health == []


def _every_hook_is_answered(life, succeeded):
    answer = ("bootstrap-launch", "CONTINUE" if succeeded else "ABANDON")
    expected = {
        "launch": [answer],
        "on_service": [LAUNCHED, answer],
        "on_terminate": [LAUNCHED, ("bootstrap-drain", "CONTINUE")],
    }
    allowed = [expected[life.trial.phase]]
    if _may_abandon_drain(life, succeeded):
        allowed.append([LAUNCHED, ("bootstrap-drain", "ABANDON")])
    assert life.aws.group.results in allowed


def _news_comes_before_removal(life):
    # A stack that cannot be reached holds the removal back only for a while, so there a try is enough.
    is_hindered = any(blow.fault.service != "autoscaling" for blow in _blows(life, "aws"))
    told = life.trial.phase == "on_terminate"  # A drain has nothing to tell the stack.
    for call in life.aws.calls[life.first_call :]:
        if call.action == "SignalResource":
            told = told or is_hindered or call.status == 200
        elif call.action == "SetInstanceHealth" or call.params.get("LifecycleActionResult") == "ABANDON":
            assert told, f"{call.action} came before the stack had heard"


def _nothing_runs_twice(life):
    assert life.host.lines("ran") in ([], ["first"], ["first", "last"])
