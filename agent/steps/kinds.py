"""The table of step kinds."""

from __future__ import annotations

import importlib

from agent.steps.action import Action

# A kind's module is loaded only by a config that uses it.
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
    action: type[Action] = getattr(importlib.import_module(f"agent.steps.{kind}"), _CLASSES[kind])
    return action
