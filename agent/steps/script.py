from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path

from agent.host import process
from agent.host.scripts import as_argv, interpreter_of
from agent.steps.action import Action, Context, failure
from agent.steps.options import TEXT, ValueType, option
from agent.steps.own_signals import own_failure

NAME = "script"
_AS_WRITTEN = ValueType("text", str, TEXT.schema)  # it may end in an archive


@dataclass(frozen=True)
class Script(Action):
    """No config names this kind. It is a whole source that has a `#!` line of its own."""

    repeatable = False

    script: str = option(_AS_WRITTEN, "Its text.")

    def apply(self, context: Context) -> bool:
        assert context.launch
        path = context.launch.record.config.partition("#sha256=")[0]
        if self._is_at(Path(path)):  # so that it finds the files beside it
            status = context.run([*interpreter_of(self.script), path])
        else:
            with as_argv(self.script, None, context.layout) as argv:
                status = context.run(argv)
        if status != 0:
            raise failure(*process.describe_exit(status))
        if findings := own_failure(context.launch, context.aws, context.deadline):
            raise failure(findings[0].message, "read its output")
        return True

    def _is_at(self, path: Path) -> bool:
        with contextlib.suppress(OSError):
            if path.is_absolute() and path.is_file() and not str(path).startswith(("/dev/", "/proc/")):
                return path.read_bytes() == self.script.encode("utf-8", "surrogateescape")
        return False
