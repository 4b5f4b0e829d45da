"""The agent's own trouble is neither damage nor a failed check, and it passes."""

import pytest
from harness import allow, until
from harness.shortage import Shortages
from harness.verdicts import FAILURE, SUCCESS, heard

CHECKED = "health: {check: {run: echo x >> $WORK/checks}, every: 0.1, failures: 2}"


@pytest.mark.parametrize("shortage", ["records", "pipes"])
def test_a_watcher_that_runs_out_of_descriptors_harms_nothing(host, fleet, shortage):
    shortages = Shortages(host)
    host.succeed(CHECKED)
    until(lambda: len(host.lines("checks")) > 1 and not host.processes("_guard"))
    enough_refusals = shortages.refusals() + 20

    def nudge_until_refused_enough():
        host.nudge_watcher()
        return shortages.refusals() >= enough_refusals or not host.processes("resume")

    shortages.begin(shortage)
    until(nudge_until_refused_enough)
    until(lambda: not host.processes("_run"))  # A runner that was started over the trouble has ended.
    shortages.end(shortage)

    checks = len(host.lines("checks"))
    host.nudge_watcher()
    until(lambda: len(host.lines("checks")) > checks + 3 or fleet.group.health or not host.processes("resume"))

    status = host.status()
    assert status["state"] == "succeeded"
    assert list(status["phases"]) == []
    assert host.marker() == "0\n"
    assert heard(fleet) == SUCCESS
    assert fleet.group.health == []
    assert host.processes("resume")


def test_a_failure_is_told_although_its_step_used_up_the_processes(host, fleet):
    shortages = Shortages(host)
    host.start(f"steps: [{{run: cd {shortages.folder}; touch threads processes; exit 1}}]")
    until(lambda: shortages.refusals() or fleet.stack.signals)
    allow(8, lambda: fleet.group.results or not host.processes())
    shortages.end("threads", "processes")
    assert heard(fleet) == FAILURE
