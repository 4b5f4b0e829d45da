"""AWS says something that is not so, says nothing, or changes while no one looks."""

import signal

from harness import until
from harness.verdicts import SUCCESS, heard

from agent.tools.simulator import Fault, Hook

LAUNCH = Hook("bootstrap-launch")
DRAIN = Hook("bootstrap-drain", "terminate")
IN = (LAUNCH.name, "CONTINUE")
OUT = (DRAIN.name, "CONTINUE")


def test_one_404_for_the_identity_document_is_asked_again(host, fleet):
    absence = fleet.inject(Fault("absent", "imds", "*identity/document", times=1))
    host.succeed("steps: []")
    assert (absence.hits, heard(fleet)) == (1, SUCCESS)


def test_a_lookup_that_hangs_past_its_steps_timeout_can_be_ignored(host, fleet):
    fleet.inject(Fault("hang", "ssm"))
    steps = host.succeed(
        """
        steps:
          - {run: "true"}
          - {name: hangs, file: WORK/x, content: "{{ ssm('/a') }}", timeout: 3s, ignore_errors: true}
        """
    )
    assert (steps["hangs"]["reason"]["code"], steps["hangs"]["ignored"]) == ("step_timeout", True)
    assert heard(fleet) == SUCCESS


def test_a_drain_runs_although_a_parameter_of_the_top_level_env_is_gone(host, aws):
    aws.add_group(hooks=[LAUNCH, DRAIN])
    aws.parameters.put("/launch/token", "a-token")
    host.succeed(
        """
        env: {TOKEN: "{{ ssm('/launch/token') }}"}
        on_terminate: [{file: WORK/draining, content: x}, {run: echo x >> $WORK/drained}]
        """
    )
    del aws.parameters.versions["/launch/token"]
    aws.group.scale_in()
    host.nudge_watcher()
    until(lambda: aws.group.results == [IN, OUT])
    assert (host.lines("draining"), host.lines("drained")) == (["x"], ["x"])


def test_a_hibernation_into_the_pool_and_back_between_two_polls_is_noticed(host, aws):
    aws.add_stack()
    aws.add_group(hooks=[LAUNCH])
    aws.group.pool_state = "Hibernated"
    aws.group.reuse = True
    host.succeed("on_service: [{run: echo x >> $WORK/served}]")
    host.nudge_watcher()
    until(lambda: not host.processes("_guard"))
    watcher = host.processes("resume")

    host.signal(watcher, signal.SIGSTOP)
    aws.group.scale_in(to_warm_pool=True)
    aws.group.leave_warm_pool()
    host.signal(watcher, signal.SIGCONT)

    until(lambda: aws.group.results == [IN, IN])
    assert host.lines("served") == ["x", "x"]
