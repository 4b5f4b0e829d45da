"""Where the agent keeps its own files."""

from __future__ import annotations

import os
from pathlib import Path

ROOT_VARIABLE = "BOOTSTRAP_AGENT_ROOT"


class Layout:
    def __init__(self, root: str | None = None) -> None:
        if root is None:
            root = os.environ.get(ROOT_VARIABLE, "")
        self.moved = bool(root)
        self.root = Path(os.path.abspath(root or "/"))

        self.settings = self.root / "etc/bootstrap-agent"
        self.state = self.root / "var/lib/bootstrap-agent"
        self.logs = self.root / "var/log/bootstrap-agent"
        self.runtime = self.root / "run/bootstrap-agent"

        self.default_config = self.settings / "config.yaml"
        self.moved_state = self.settings / "moved-state.json"
        self.sealed_mount_points = self.settings / "sealed-mount-points.json"

        self.status = self.state / "status.json"
        self.exit_code = self.state / "exit-code"
        self.unconfirmed = self.state / "unconfirmed"  # This exists while the state may be another instance's.
        self.scripts = self.state / "scripts"
        self.instance_store = self.state / "instance-store.json"

        self.cfn_metadata = self.root / "var/lib/cfn-init/data/metadata.json"  # AWS's cfn-init keeps it here.
        self.cfn_log = self.root / "var/log/cfn-init.log"
        self.agent_log = self.logs / "agent.jsonl"

    def step_logs(self, phase: str) -> Path:
        return self.logs / "steps" / phase

    def step_log(self, phase: str, index: int) -> Path:
        return self.step_logs(phase) / f"{index + 1:04}.log"
