"""Holds what the steps of an Init block share."""

from __future__ import annotations

import codecs
import shutil
from dataclasses import dataclass

from agent.cfn.logs import LogFile, command_log
from agent.host import process
from agent.redaction import SECRETS, MaskedStream
from agent.steps.action import Action, Context
from agent.terminal import printable_output


@dataclass(frozen=True)
class InitAction(Action):
    """What such a step prints goes to cfn-init-cmd.log, as well as to the step's log."""

    def apply(self, context: Context) -> bool:
        write_to_step_log = context.output
        copy = _OutputCopy(command_log(context.layout), context.name)

        def write_to_both(data: bytes) -> None:
            write_to_step_log(data)
            copy.write(data)

        context.output = write_to_both
        try:
            return self.change(context)
        finally:
            copy.close()

    def change(self, context: Context) -> bool:
        """Do the step's work, and tell whether a service that names this step must restart."""
        raise NotImplementedError


def has_program(name: str) -> bool:
    """Tell whether it is on the PATH that steps get."""
    path = process.environment(None, {})["PATH"]
    return shutil.which(name, path=path) is not None


class _OutputCopy:
    """Writes one step's output to a log file: masked, printable, and under a heading if there is any output."""

    def __init__(self, file: LogFile, step_name: str) -> None:
        self._file = file
        self._step_name = step_name
        self._masker = MaskedStream(SECRETS)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._has_heading = False
        self._is_mid_line = False

    def write(self, data: bytes) -> None:
        self._append(self._masker.feed(data))

    def close(self) -> None:
        self._append(self._masker.feed(b"", last=True))
        if self._is_mid_line:
            self._append(b"\n")

    def _append(self, data: bytes) -> None:
        text = printable_output(self._decoder.decode(data))
        if not text:
            return

        if not self._has_heading:
            self._file.note("info", f"output of {self._step_name}:")
            self._has_heading = True
        self._file.append(text.encode())
        self._is_mid_line = not text.endswith("\n")
