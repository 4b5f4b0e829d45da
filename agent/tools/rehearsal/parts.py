"""The machine, the engine and the listeners that the agent's processes are given under `rehearse`."""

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

_AWS_DOMAIN = re.compile(r"(.*\.)?(amazonaws\.(com|com\.cn|eu)|(api|on)\.aws|amazonwebservices\.com\.cn)\.?")
_METADATA_ADDRESS = re.compile(r"169\.254\.\d+\.\d+|fd00:ec2:.*")


def rehearsed_parts() -> Parts:
    layout = Layout()
    is_in_rehearsal = layout.moved and Rehearsal.is_in(layout)
    if not is_in_rehearsal:
        # Anywhere else, these parts would fake a success.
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
        # The engine loads jinja2 and yaml, which must wait until the guard is armed.
        from agent.tools.rehearsal.engine import RehearsedEngine, ShowingEngine

        if Rehearsal.of(self.machine.layout).executes:
            return RehearsedEngine(run, aws, limits, before_command)
        return ShowingEngine(run, aws, limits, before_command)

    def listener(self, target: str) -> type[Listener] | None:
        # The listeners load AWS's clients, which must wait until the guard is armed.
        from agent.tools.rehearsal.listeners import REHEARSED

        return REHEARSED.get(target) or super().listener(target)

    def check_health(self, settings: dict[str, Any]) -> str | None:
        rehearsal = Rehearsal.of(self.machine.layout)
        if rehearsal.failing_health:
            return "the rehearsal made it fail"
        if not rehearsal.executes:
            return ""
        return super().check_health(settings)


def is_real_aws(url: str) -> bool:
    """Return whether the URL is in one of AWS's own domains, or at an address of the metadata service."""
    host = urlsplit(url).hostname or ""
    return bool(_AWS_DOMAIN.fullmatch(host) or _METADATA_ADDRESS.fullmatch(host))


def keep_off_real_aws() -> None:
    """Every request to a URL is screened, after each redirect too."""
    http.SCREENS.add(_refuse_real_aws)


def _refuse_real_aws(url: str) -> None:
    if is_real_aws(url):
        hint = "name an s3:// source instead, and supply it with --object"
        raise AgentError("unreachable", f"{public_url(url)}: a rehearsal does not reach real AWS", hint)
