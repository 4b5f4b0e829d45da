"""What the steps of an Init block share."""

from __future__ import annotations

from dataclasses import dataclass

from agent.cfn.logs import command_log
from agent.redaction import SECRETS, MaskedStream
from agent.steps.action import Action, Context


@dataclass(frozen=True)
class InitAction(Action):
    """What it prints goes to cfn-init-cmd.log as well as to the step's log."""

    def apply(self, context: Context) -> bool:
        file, masked, step_log = command_log(context.layout), MaskedStream(SECRETS), context.output
        last_byte = b""

        def copy(data: bytes) -> None:
            nonlocal last_byte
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
