"""SysV init scripts. systemd calls one active once it has exited 0, whatever became of its daemon."""

from __future__ import annotations

import re
from pathlib import Path

from agent.provision.tools import Tools

# Or the script's library hands the question back to systemctl.
_ITSELF = {"SYSTEMCTL_SKIP_REDIRECT": "1"}
# A script that never looks at its argument would take `status` for `start`. Debian's init-d-script brings the action.
_HAS_STATUS = rb"""\bstatus["']?\s*[|)]|/init-d-script"""
_DEAD = (1, 2, 3)  # by the LSB: with a pid file left, with a lock file left, and with neither. 4 is "unknown"


def says_it_is_dead(tools: Tools, script: str) -> bool:
    """False if it has no `status` action."""
    try:
        if not re.search(_HAS_STATUS, Path(script).read_bytes()):
            return False
    except FileNotFoundError:
        return False
    status, said = tools.look(script, "status", env=_ITSELF)
    return status in _DEAD and not re.search(r"(?i)\busage\b", said)
