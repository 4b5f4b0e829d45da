"""What the stack and the group's launch hook were told."""

from harness.host import until

FAILURE, SUCCESS = ["FAILURE", "ABANDON"], ["SUCCESS", "CONTINUE"]


def heard(fleet):
    """Waits for both. A signal that the stack refused counts too."""
    until(lambda: fleet.stack.signals and fleet.group.results)
    sent = {call.params["Status"] for call in fleet.calls if call.action == "SignalResource"}
    return [*sent, *(result for _, result in fleet.group.results)]
