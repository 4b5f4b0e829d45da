"""The search's own lives, with their faults, under --report-only: the agent does nothing in AWS but read."""

import pytest

from agent.run import entry

from . import cloud, search
from .judge import Judge

LIVES = search.lives(0, 200)
HARMLESS_CALLS = ("describe_", "put_object")


@pytest.fixture
def acts(monkeypatch):
    """All that the agent has changed, or tried to. The invariants are for verdicts that count, so they are off."""
    acts = []
    call = cloud.ModelAws.call

    def note_call(self, service, operation, *arguments, **request):
        if not operation.startswith(HARMLESS_CALLS):
            acts.append(operation)
        return call(self, service, operation, *arguments, **request)

    monkeypatch.setattr(cloud.ModelAws, "call", note_call)
    monkeypatch.setattr(Judge, "removal", lambda self, machine, how: acts.append(how))
    monkeypatch.setattr(Judge, "fail", lambda self, invariant, message: None)
    return acts


def test_no_life_changes_anything(acts, monkeypatch):
    monkeypatch.setattr(entry, "with_image_flags", lambda request, layout: request.as_report())

    findings, _ = search.play(LIVES)

    assert acts == []
    assert findings == []


def test_the_same_lives_act_without_the_flag(acts):
    search.play(LIVES[:30])

    assert "complete_lifecycle_action" in acts
