"""What most tests need to drive the installed command."""

from harness.host import COMMAND, Host, Result, allow, until

__all__ = ["COMMAND", "Host", "Result", "allow", "until"]
