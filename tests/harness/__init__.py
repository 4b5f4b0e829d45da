from harness.host import COMMAND, Host, Result, until

__all__ = ["COMMAND", "Host", "Result", "until"]
