"""What the steps of an Init block share."""

from __future__ import annotations

import codecs
from dataclasses import dataclass

from agent.cfn.logs import command_log
from agent.redaction import SECRETS, MaskedStream
from agent.steps.action import Action, Context
from agent.terminal import printable_output


@dataclass(frozen=True)
class InitAction(Action):
    """What it prints goes to cfn-init-cmd.log as well as to the step's log."""

    def apply(self, context: Context) -> bool:
        file, masked, step_log = command_log(context.layout), MaskedStream(SECRETS), context.output
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        last_byte = b""

        def copy(output: bytes) -> None:
            nonlocal last_byte
            data = printable_output(decoder.decode(output)).encode()
            if data:
                if not last_byte:
                    file.note("info", f"output of {context.name}:")
                file.append(data)
                last_byte = data[-1:]

        def both(data: bytes) -> None:
            step_log(data)
            copy(masked.feed(data))

        context.output = both
        try:
            return self.change(context)
        finally:
            copy(masked.feed(b"", last=True))
            copy(b"" if last_byte in (b"", b"\n") else b"\n")

    def change(self, context: Context) -> bool:
        """Tells whether a service that names this step must restart."""
        raise NotImplementedError
