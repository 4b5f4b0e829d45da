from harness.host import COMMAND, Host, Result, allow, until

__all__ = ["COMMAND", "Host", "Result", "allow", "until"]
