"""The table of listeners."""

from __future__ import annotations

from agent.signals.cloudformation import CloudFormation
from agent.signals.codedeploy import CodeDeploy
from agent.signals.console import SerialConsole
from agent.signals.evidence import Evidence
from agent.signals.lifecycle import Lifecycle
from agent.signals.listener import Listener
from agent.signals.removal import Removal
from agent.signals.report import Report
from agent.signals.wait_handle import WaitHandle

LISTENERS: dict[str, type[Listener]] = {
    kind.target: kind
    for kind in (CodeDeploy, SerialConsole, Evidence, CloudFormation, WaitHandle, Lifecycle, Removal, Report)
}
