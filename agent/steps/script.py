from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agent.errors import AgentError
from agent.host import process
from agent.host.scripts import as_argv, interpreter_of
from agent.state.cfn_signals import Sent, logged
from agent.steps.action import Action, Context, failure
from agent.steps.options import TEXT, ValueType, option

NAME = "script"
_AS_WRITTEN = ValueType("text", str, TEXT.schema)  # it may end in an archive


@dataclass(frozen=True)
class Script(Action):
    """No config names this kind. It is a whole source that has a `#!` line of its own."""

    repeatable = False

    script: str = option(_AS_WRITTEN, "Its text.")

    def apply(self, context: Context) -> bool:
        assert context.launch
        before, path = logged(context.layout), context.launch.record.config.partition("#sha256=")[0]
        if self._is_at(Path(path)):  # so that it finds the files beside it
            status = context.run([*interpreter_of(self.script), path])
        else:
            with as_argv(self.script, None, context.layout) as argv:
                status = context.run(argv)
        if status != 0:
            raise failure(*process.describe_exit(status))
        refuse_own_failure([sent for at, sent in logged(context.layout) if (at, sent) not in before], "step_failed")
        return True

    def _is_at(self, path: Path) -> bool:
        with contextlib.suppress(OSError):
            if path.is_absolute() and path.is_file() and not str(path).startswith(("/dev/", "/proc/")):
                return path.read_bytes() == self.script.encode("utf-8", "surrogateescape")
        return False


def refuse_own_failure(sent: Sequence[Sent], code: str) -> None:
    """A script that ends in `cfn-signal -e $?` exits 0, however it went."""
    if failed := [one for one in sent if one.status == "FAILURE"]:
        verb = "tried to send" if failed[0].was_refused else "sent"
        raise AgentError(code, f"its own cfn-signal {verb} FAILURE to {failed[0].resource}", "read its output")
