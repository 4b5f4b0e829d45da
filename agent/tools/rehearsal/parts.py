"""What the agent's processes work with under `rehearse`. The core is the same, and does not know."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable
from urllib.parse import urlsplit

from agent.aws import http
from agent.errors import AgentError
from agent.host.layout import Layout
from agent.host.machine import MovedMachine
from agent.redaction import public_url
from agent.run.parts import Parts
from agent.state.request import Request
from agent.tools.rehearsal.settings import Rehearsal

if TYPE_CHECKING:
    from agent.aws.connection import Aws
    from agent.engine.engine import Engine
    from agent.engine.limits import Limits
    from agent.signals.listener import Listener
    from agent.state.run import Run


def rehearsed_parts() -> Parts:
    layout = Layout()
    if not (layout.moved and Rehearsal.is_in(layout)):  # anywhere else it would fake a success
        raise AgentError("bad_usage", "this command is the agent's own", "see bootstrap-agent rehearse --help")
    return RehearsedParts(RehearsedMachine(layout))


class RehearsedMachine(MovedMachine):
    def argv(self, *arguments: str) -> list[str]:
        return super().argv("_rehearsed", *arguments)

    def is_stopping(self) -> bool:
        return False

    def write_marker(self, path: Path, code: int | None) -> None:
        if path == self.layout.exit_code or Rehearsal.of(self.layout).executes:
            super().write_marker(path, code)


class RehearsedParts(Parts):
    def set_up(self, request: Request, **context: str) -> None:
        super().set_up(request, **context)
        keep_off_real_aws()

    def engine(self, run: Run, aws: Aws, limits: Limits, before_command: Callable[[], None]) -> Engine:
        from agent.tools.rehearsal.engine import RehearsedEngine, ShowingEngine

        kind = RehearsedEngine if Rehearsal.of(self.machine.layout).executes else ShowingEngine
        return kind(run, aws, limits, before_command)

    def listener(self, target: str) -> type[Listener] | None:
        from agent.tools.rehearsal.listeners import REHEARSED

        return REHEARSED.get(target) or super().listener(target)

    def check_health(self, settings: dict[str, Any]) -> str | None:
        rehearsal = Rehearsal.of(self.machine.layout)
        if rehearsal.failing_health:
            return "the rehearsal made it fail"
        return super().check_health(settings) if rehearsal.executes else ""


def is_real_aws(url: str) -> bool:
    """One of AWS's own domains, or an address of the metadata service."""
    names = r"(.*\.)?(amazonaws\.(com|com\.cn|eu)|(api|on)\.aws|amazonwebservices\.com\.cn)\.?"
    return bool(re.fullmatch(rf"{names}|169\.254\.\d+\.\d+|fd00:ec2:.*", urlsplit(url).hostname or ""))


def keep_off_real_aws() -> None:
    """Every request to a URL is screened, after each redirect too."""
    http.SCREENS.add(_refuse_real_aws)


def _refuse_real_aws(url: str) -> None:
    if is_real_aws(url):
        hint = "name an s3:// source instead, and supply it with --object"
        raise AgentError("unreachable", f"{public_url(url)}: a rehearsal does not reach real AWS", hint)
