"""The built-in step that runs a plain script which was given in place of a config."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from agent.host import process
from agent.host.scripts import as_argv, interpreter_of
from agent.steps.action import Action, Context, failure
from agent.steps.options import TEXT, ValueType, option
from agent.steps.own_signals import own_failure

NAME = "script"
_AS_WRITTEN = ValueType("text", str, TEXT.schema)  # The text is not checked, as a script may end in an archive.


@dataclass(frozen=True)
class Script(Action):
    """No config names this kind. It is a whole source that has a `#!` line of its own."""

    repeatable = False

    script: str = option(_AS_WRITTEN, "Its text.")

    def apply(self, context: Context) -> bool:
        assert context.launch
        path = context.launch.record.config.partition("#sha256=")[0]
        if self._is_stored_at(Path(path)):
            # It runs from its own place, so that it finds the files beside it.
            status = context.run([*interpreter_of(self.script), path])
        else:
            with as_argv(self.script, None, context.layout) as argv:
                status = context.run(argv)

        if status != 0:
            message, hint = process.describe_exit(status)
            raise failure(message, hint)
        findings = own_failure(context.launch, context.aws, context.deadline)
        if findings:
            raise failure(findings[0].message, "read its output")
        return True

    def _is_stored_at(self, path: Path) -> bool:
        # A path such as /dev/stdin names something else in the script's own process.
        if not path.is_absolute() or str(path).startswith(("/dev/", "/proc/")):
            return False
        try:
            return path.is_file() and path.read_bytes() == self.script.encode("utf-8", "surrogateescape")
        except OSError:
            return False
