"""What the tests of an instance's later life share: its hooks, a config with every phase, and two ways to wait."""

from harness import until

from agent.tools.simulator import Hook

LAUNCH_HOOK = Hook("bootstrap-launch")
DRAIN_HOOK = Hook("bootstrap-drain", "terminate")
HOOKS = [LAUNCH_HOOK, DRAIN_HOOK]

LAUNCHED = (LAUNCH_HOOK.name, "CONTINUE")
ABANDONED = (LAUNCH_HOOK.name, "ABANDON")
DRAINED = (DRAIN_HOOK.name, "CONTINUE")

EVERY_PHASE = """
    steps: [{run: echo steps >> $WORK/ran}]
    on_boot: [{wait: WORK/go}, {run: echo on_boot >> $WORK/ran}]
    on_service: [{run: echo on_service >> $WORK/ran; test ! -e $WORK/break}]
    on_terminate:
      - run: echo "drain $CAUSE" >> $WORK/ran; echo "$LEFT" > $WORK/left
        env: {CAUSE: "{{ termination.cause }}", LEFT: "{{ termination.seconds_left }}"}
"""


def wait_until_settled(host, phase):
    """Return the phase's status, once it has a verdict and no signal is pending."""

    def settled_view():
        view = host.published()["phases"].get(phase)
        if not view or view["state"] == "running":
            return None
        if any(signal["state"] == "pending" for signal in view["signals"]):
            return None
        return view

    return until(settled_view)


def wait_for_results(host, aws, count):
    """Have the watcher poll now, and return the hooks' results once there are that many."""
    host.nudge_watcher()
    until(lambda: len(aws.group.results) >= count)
    return aws.group.results
