"""What the stack and the group's launch hook were told."""

from harness.host import until

FAILURE = ["FAILURE", "ABANDON"]
SUCCESS = ["SUCCESS", "CONTINUE"]
READS = ("Describe", "Get", "Head", "List")


def heard(fleet):
    """Wait until both have been told, and return what they heard. A signal that the stack refused counts too."""
    until(lambda: fleet.stack.signals and fleet.group.results)
    sent = {call.params["Status"] for call in fleet.calls if call.action == "SignalResource"}
    results = [result for _hook, result in fleet.group.results]
    return [*sent, *results]


def changes(aws):
    """Every call that could change anything but the evidence, whether or not it was accepted."""
    actions = [call.action for call in aws.calls if call.service not in ("imds", "s3")]
    return [action for action in actions if not action.startswith(READS)]


def reported(host):
    """Wait until the launch has told everyone that it ever will, and return its status."""

    def closed():
        signals = host.published_signals()
        return "report" in signals and "pending" not in signals.values()

    until(closed)
    return host.published()
