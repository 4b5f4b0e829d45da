"""One step in a rehearsal: it is either shown or, under `--execute`, run.

A step that is only shown captures nothing, so a stand-in takes the place of each of its captures.
A later step whose course would depend on such a stand-in is skipped, or fails under `--strict`.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from agent.config.scope import Evaluation
from agent.engine.execution import Execution
from agent.errors import AgentError
from agent.logs import log
from agent.steps.action import Action, Context, Skip
from agent.steps.cloud_init import AwaitCloudInit
from agent.steps.ready import Ready
from agent.tools.rehearsal import calls
from agent.tools.rehearsal.missing import missing_object_forgiven
from agent.tools.rehearsal.settings import SHOWN, STAND_IN, Rehearsal
from agent.tools.rehearsal.step_values import show_values

# This finds what follows an `if`, an `elif` or a `for` within a template.
_BRANCH = re.compile(r"\{[{%][^}]*?\b(?:if|elif|for)\b([^}]*)")
# This finds the NAME in vars.NAME and in vars['NAME'].
_VAR = re.compile(r"\bvars(?:\.|\[\W+)(\w+)")


class RehearsedExecution(Execution):
    """Runs the step, but takes an AWS call's reply from a flag where one gives it."""

    def condition_holds(self, when: str, evaluation: Evaluation) -> bool:
        with self._skipping_if_stand_in_breaks(when):
            holds = super().condition_holds(when, evaluation)
        if not holds or _is_strict():
            self._skip_if_depends_on_stand_in(when)
        return holds

    def evaluate_items(self, evaluation: Evaluation) -> tuple[list[Any], bool]:
        self._skip_if_depends_on_stand_in(self.step.each)
        return super().evaluate_items(evaluation)

    def build_action(self, evaluation: Evaluation) -> tuple[Action, frozenset[str]]:
        options = dict(self.step.options)
        if _is_strict():
            # A value can have branches too, and a stand-in must not choose between them.
            self._skip_if_depends_on_stand_in(_BRANCH.findall(str(options)))

        try:
            with self._skipping_if_stand_in_breaks(options):
                return super().build_action(evaluation)
        except AgentError as error:
            # That a stand-in is no digest, say, is not the config's fault.
            is_due_to_stand_in = error.code == "expression_failed" and STAND_IN in error.message
            if _is_strict() or not is_due_to_stand_in:
                raise
            show_values(self.step, evaluation, self.output.write)
            raise Skip("its values cannot be checked with a stand-in") from error

    def perform(self, action: Action, context: Context, evaluation: Evaluation) -> bool:
        if isinstance(action, Ready) and action.is_unit:
            raise Skip("a rehearsal has no units")

        if self.step.kind in calls.STEP_KINDS:
            calls.check_policy(action, context)
            if calls.has_reply(action):
                return calls.take_reply(action, context)

        with missing_object_forgiven(_source_of(action)):
            return super().perform(action, context, evaluation)
        return False

    def stand_in_for_captures(self, flag: str = "") -> None:
        """Give a stand-in to each variable that the step would have captured. `flag` would supply the real values."""
        item = "all" if self.step.item else ""
        for name in self.step.captures():
            if name not in self.shared.scope.known:
                self.shared.values.capture({name: _stand_in_for(name)}, False, item)
                log.warning("not_supplied", flag=flag or f"--var {name}=VALUE", stood_in=True)

    @contextlib.contextmanager
    def _skipping_if_stand_in_breaks(self, value: object) -> Iterator[None]:
        try:
            yield
        except AgentError as error:
            if error.code == "expression_failed":
                self._skip_if_depends_on_stand_in(value)
            raise

    def _skip_if_depends_on_stand_in(self, value: object) -> None:
        scope = self.shared.scope
        stood_in = {name for name, (known, _) in scope.known.items() if _stand_in_for(name) in str(known)}
        needed = sorted(stood_in & _vars_in(value, scope.declared))
        if not needed:
            return

        why = f"it depends on vars.{needed[0]}, which a step that was only shown would capture"
        if _is_strict():
            raise AgentError("input_unknown", why, "supply that with the --var or the --reply that is listed above")
        self.stand_in_for_captures()
        raise Skip(why)


class ShownExecution(RehearsedExecution):
    """Shows the step's values, and checks what can be checked without running it."""

    def may_retry(self, error: BaseException) -> bool:
        """Nothing runs, so nothing would be different next time."""
        return False

    def begin_capture_lists(self) -> None:
        """Nothing is captured, and an empty list would hide that."""

    def perform(self, action: Action, context: Context, evaluation: Evaluation) -> bool:
        if isinstance(action, AwaitCloudInit):
            # This step only judges the records under the temporary root, so it is safe to run.
            return super().perform(action, context, evaluation)

        # The values go to the step's log, where secrets are masked.
        show_values(self.step, evaluation, context.output)
        with missing_object_forgiven(_source_of(action)):
            action.rehearse(context)

        if self.step.kind in calls.STEP_KINDS:
            self._capture_reply(action, context)
        else:
            self.stand_in_for_captures()
        raise Skip("sensitive, so neither shown nor run" if self.step.sensitive else SHOWN)

    def _capture_reply(self, action: Action, context: Context) -> None:
        calls.check_policy(action, context)
        if calls.has_reply(action):
            calls.take_reply(action, context)
            self.store_captures(context)
        else:
            self.stand_in_for_captures(f"--reply {calls.name_of(action)}=FILE")


def _is_strict() -> bool:
    return not Rehearsal.current().stands_in


def _stand_in_for(name: str) -> str:
    return f"{STAND_IN}-{name}"


def _source_of(action: Action) -> str:
    """Return the URL that the step fetches, if it is of a kind that does."""
    return getattr(action, "fetch", "")


def _vars_in(value: object, declared: Mapping[str, Any]) -> set[str]:
    """Return the variables that a value names, and those that their declarations name in turn."""
    names: set[str] = set()
    unread = [str(value)]
    while unread:
        new_names = set(_VAR.findall(unread.pop())) - names
        names.update(new_names)
        unread += [str(declared[name]) for name in new_names if name in declared]
    return names
