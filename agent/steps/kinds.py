"""The table of step kinds."""

from __future__ import annotations

import importlib

from agent.steps.action import Action

# Each kind's class, in the module that has the kind's name.
_CLASSES = {
    "run": "Run",
    "file": "File",
    "fetch": "Fetch",
    "directory": "Directory",
    "link": "Link",
    "edit": "Edit",
    "package": "InstallPackages",
    "user": "User",
    "group": "Group",
    "service": "Service",
    "wait": "Wait",
    "mount": "Mount",
    "swap": "Swap",
    "aws": "CallAws",
    "attach": "Attach",
    "reboot": "RebootHost",
}
KINDS = tuple(_CLASSES)


def action_of(kind: str) -> type[Action]:
    """Load a kind's module only now, so that a boot pays for none that its config does not use."""
    module = importlib.import_module(f"agent.steps.{kind}")
    action: type[Action] = getattr(module, _CLASSES[kind])
    return action
