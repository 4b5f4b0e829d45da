"""SysV init scripts. systemd calls one active once it has exited 0, whatever became of its daemon."""

from __future__ import annotations

import re
from pathlib import Path

from agent.provision.tools import Tools

# Without this variable, the script's library hands the question back to systemctl.
_NO_REDIRECT = {"SYSTEMCTL_SKIP_REDIRECT": "1"}
# A script that never looks at its argument would take `status` for `start`. Debian's init-d-script brings the action.
_HAS_STATUS = rb"""\bstatus["']?\s*[|)]|/init-d-script"""
# By the LSB these mean dead with a pid file left, with a lock file left, and with neither. 4 means "unknown".
_DEAD = (1, 2, 3)


def says_it_is_dead(tools: Tools, script: str) -> bool:
    """Ask the script about its daemon. The answer is False if it has no `status` action."""
    try:
        source = Path(script).read_bytes()
    except FileNotFoundError:
        return False
    if not re.search(_HAS_STATUS, source):
        return False

    status, output = tools.query(script, "status", env=_NO_REDIRECT)
    printed_usage = re.search(r"(?i)\busage\b", output)
    return status in _DEAD and not printed_usage
