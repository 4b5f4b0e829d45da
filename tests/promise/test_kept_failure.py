"""With `on_failure: keep` a launch hook is left open on purpose, which is no call to run anything again."""

from harness import allow, until

from agent.tools.simulator import Hook


def test_an_on_service_that_failed_and_is_kept_does_not_run_again(host, aws):
    aws.add_stack()
    aws.add_group(hooks=[Hook("bootstrap-launch")], warm_pool="Stopped")
    host.succeed("on_failure: keep\non_service: [{run: echo x >> $WORK/served; exit 1}]")
    host.cut_power()
    aws.group.leave_warm_pool()
    host.spawn("resume")
    until(lambda: aws.stack.signals)
    allow(20, lambda: len(host.lines("served")) > 1)
    assert host.lines("served") == ["x"]
