"""The agent's own trouble is neither damage nor a failed check, and it passes."""

from harness import allow, until
from harness.shortage import Shortages
from harness.verdicts import FAILURE, SUCCESS, heard

CHECKED = "health: {check: {run: echo x >> $WORK/checks}, every: 0.1, failures: 2}"


def test_a_watcher_that_runs_out_of_descriptors_harms_nothing(host, fleet):
    shortages = Shortages(host)
    host.succeed(CHECKED)
    until(lambda: len(host.lines("checks")) > 1 and not host.processes("_guard"))

    def go_short_of(name):
        enough = shortages.refusals() + 20
        shortages.begin(name)
        until(lambda: host.nudge_watcher() or shortages.refusals() >= enough or not host.processes("resume"))
        until(lambda: not host.processes("_run"))  # one that was started over the trouble has had its say
        shortages.end(name)

        checks = len(host.lines("checks"))
        host.nudge_watcher()
        until(lambda: len(host.lines("checks")) > checks + 3 or fleet.group.health or not host.processes("resume"))

    for name in ("records", "pipes"):
        go_short_of(name)
        status = host.status()
        assert (status["state"], list(status["phases"]), host.marker()) == ("succeeded", [], "0\n"), name
        assert (heard(fleet), fleet.group.health) == (SUCCESS, []), name
        assert host.processes("resume"), name


def test_a_failure_is_told_although_its_step_used_up_the_processes(host, fleet):
    shortages = Shortages(host)
    host.start(f"steps: [{{run: cd {shortages.folder}; touch threads processes; exit 1}}]")
    until(lambda: shortages.refusals() or fleet.stack.signals)
    allow(8, lambda: fleet.group.results or not host.processes())
    shortages.end("threads", "processes")
    assert heard(fleet) == FAILURE
