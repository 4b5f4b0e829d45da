"""Reads one entry of a list of steps."""

from __future__ import annotations

from typing import Any

from agent.config.blocks import BlockReader, StepTraits, is_expression
from agent.config.plan import Step
from agent.config.problems import Position
from agent.config.reader import Map
from agent.config.settings import EACH, Controls
from agent.errors import suggestion
from agent.steps.kinds import KINDS, action_of
from agent.steps.options import Plain, is_null, options_of

_LONGEST_QUOTED_COMMAND = 59
# These kinds are easily mistaken for options of another kind.
_SECOND_KIND_HINTS = {
    "user": 'to run as a user, write "as"; for a file, "owner"',
    "group": 'for a file, write owner: "user:group"',
}


class StepReader(BlockReader):
    def __init__(self) -> None:
        super().__init__()
        self.has_step_of_unclear_kind = False

    def read_step(self, section: str, entry: Any, position: Position) -> Step | None:
        """Return None if the entry is too far from a step to be one. Whatever is wrong goes to `problems`."""
        if not isinstance(entry, Map):
            self.complain(position, _why_not_a_step(entry))
            return None

        kinds = [key for key in entry if key in KINDS]
        if len(kinds) == 1:
            return self._read_step_of_kind(kinds[0], section, entry, position)

        if kinds:
            self._report_two_kinds(entry, kinds[0], kinds[1])
        else:
            self._report_no_kind(entry)
        self.has_step_of_unclear_kind = True
        return None

    def _read_step_of_kind(self, kind: str, section: str, entry: Map, position: Position) -> Step:
        problems_before = len(self.problems)
        action = action_of(kind)

        traits = StepTraits(has_each="each" in entry, has_always="always" in entry, has_when="when" in entry)
        controls = self.read(Controls, _controls_in(entry), traits)
        each = None
        if "each" in controls:
            each = EACH.convert(controls.pop("each"))
        literals = _pop_literals(controls)
        options = self.read(action, entry, traits, raw=literals.get("raw", False), other_keys=options_of(Controls))
        when = ""
        if "when" in literals:
            when = self._read_condition(entry["when"], entry.positions["when"], traits)

        if action.alone and "each" in entry:
            self.complain(entry.key_positions["each"], "each: a reboot cannot be repeated")
        if action.alone and section == "on_terminate":
            self.complain(position, "a drain cannot reboot: remove this step")

        # A default name is made from the options, so a step with a problem is named for its position instead.
        name = literals.get("name", "")
        if not name and len(self.problems) > problems_before:
            name = str(position)

        return Step(
            action,
            options,
            position,
            name=name,
            when=when,
            always=literals.get("always", False),
            sensitive=literals.get("sensitive", False),
            needs=literals.get("needs"),
            controls=controls,
            places=entry.positions,
            each=each,
        )

    def _read_condition(self, when: str, position: Position, traits: StepTraits) -> str:
        # Without quotes these words are booleans to YAML, though Jinja does not know them.
        if isinstance(when, Plain):
            if when.lower() in ("yes", "on"):
                return "true"
            if when.lower() in ("no", "off"):
                return "false"

        if is_expression(when):
            self.complain(position, "when: is a bare expression: leave out the {{ }}")
        else:
            # The condition itself is evaluated on a good boot too.
            self.check_expression("{{ " + when + " }}", position, traits._replace(has_when=False))
        return str(when)

    def _report_two_kinds(self, entry: Map, first: str, second: str) -> None:
        hint = _SECOND_KIND_HINTS.get(second, f'put "- " before "{second}" to start another')
        message = f'a step has one kind, but this has "{first}" and "{second}": {hint}'
        self.complain(entry.key_positions[second], message)

    def _report_no_kind(self, entry: Map) -> None:
        unknown_keys = [key for key in entry if key not in options_of(Controls)]
        for key in unknown_keys:
            advice = suggestion(key, list(KINDS))
            if advice:
                self.complain(entry.key_positions[key], f'unknown step kind "{key}"; {advice}')
                return

        message = "this step has no kind"
        if unknown_keys:
            quoted_keys = ", ".join(f'"{key}"' for key in unknown_keys)
            message += f" (only {quoted_keys})"
        self.complain(entry.position, f"{message}: give it one of {', '.join(KINDS)}")


def _why_not_a_step(entry: Any) -> str:
    if is_null(entry):
        return 'this step is empty: fill it in, or remove its "-"'
    if isinstance(entry, str) and 0 < len(entry) <= _LONGEST_QUOTED_COMMAND:
        return f'a step is a mapping: write "- run: {entry}"'
    return 'a step is a mapping: write it as "- run: COMMAND"'


def _controls_in(entry: Map) -> Map:
    """Return the keys that a step of any kind may have."""
    controls = Map(entry.position)
    for key in entry:
        if key in options_of(Controls):
            controls.copy_entry(entry, key)
    return controls


def _pop_literals(controls: dict[str, Any]) -> dict[str, Any]:
    """Take out the controls that cannot be expressions, and return them converted."""
    literals = {}
    for key, option in options_of(Controls).items():
        if option.literal and key in controls:
            literals[key] = option.type.convert(controls.pop(key))
    return literals
