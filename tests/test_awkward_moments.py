"""Later phases, when a reboot, a kill or an outage comes at the worst time."""

from harness import until

from agent.rehearsal.aws import Fault, Hook

LAUNCH, DRAIN = Hook("bootstrap-launch"), Hook("bootstrap-drain", "terminate")
IN, OUT = (LAUNCH.name, "CONTINUE"), (DRAIN.name, "CONTINUE")


def test_a_throttled_question_about_the_pool_still_leaves_a_watcher(host, aws):
    aws.add_group(hooks=[LAUNCH])
    aws.group.pool_state, aws.group.reuse = "Running", True
    aws.inject(Fault("throttle", "autoscaling", "DescribeWarmPool"))
    host.succeed("steps: []")
    assert host.processes("resume")
