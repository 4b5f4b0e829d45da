"""What the stack and the group's launch hook were told."""

from harness.host import until

FAILURE = ["FAILURE", "ABANDON"]
SUCCESS = ["SUCCESS", "CONTINUE"]


def heard(fleet):
    """Wait until both have been told, and return what they heard. A signal that the stack refused counts too."""
    until(lambda: fleet.stack.signals and fleet.group.results)
    sent = {call.params["Status"] for call in fleet.calls if call.action == "SignalResource"}
    results = [result for _hook, result in fleet.group.results]
    return [*sent, *results]
