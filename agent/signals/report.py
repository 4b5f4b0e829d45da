"""Under `--report-only`, takes the place of every listener that would act on a verdict. It only reads."""

from __future__ import annotations

from collections.abc import Sequence

from agent.aws.imds import is_disabled
from agent.deadline import Deadline
from agent.errors import AgentError, Transient
from agent.promise import bounds
from agent.promise.delivery import REPORT, Answer
from agent.promise.record import NOT_NEEDED, PENDING
from agent.signals.discovery import Hook
from agent.signals.lifecycle import FIXES
from agent.signals.listener import Listener
from agent.state.boot_line import LEFT_WAITING
from agent.state.image_flags import is_report_only
from agent.state.run import Run
from agent.state.warning import warn

_NO_ONE_TOLD = "--report-only: no stack, hook or wait handle is told, and nothing is removed"
_SET_BY_IMAGE = "the image sets this, whatever the userdata says: to enforce, build one with `install --no-report-only`"


class Report(Listener):
    target = REPORT

    def send(self, deadline: Deadline) -> Answer:
        if not self.run.phase.hook or not self.listening.lifecycle or is_disabled():
            return self._no_one_told()

        try:
            hooks = self._our_hooks(deadline)
        except AgentError as error:
            if isinstance(error, Transient) and self.seconds_since("search") < bounds.SEARCH:
                return Answer(PENDING, error.message, bounds.DELIVERY)
            if self.discovery.seems_in_group():
                warning = f"cannot tell whether a hook is left waiting ({error.message}); {FIXES}"
                warn(self.run, "hook_warning", warning)
            return self._no_one_told()

        warn_of_unanswered_hooks(self.run, hooks)
        return self._no_one_told()

    def _no_one_told(self) -> Answer:
        """Whoever has taken the flag out of the userdata must learn why it still holds."""
        if is_report_only(self.machine.layout):
            return Answer(NOT_NEEDED, f"{_NO_ONE_TOLD}; {_SET_BY_IMAGE}")
        return Answer(NOT_NEEDED, _NO_ONE_TOLD)

    def _our_hooks(self, deadline: Deadline) -> list[Hook]:
        """A termination hook is named at the launch too, as a drain that goes well leaves no evidence."""
        if not self.discovery.group(deadline):
            return []

        ours = []
        for is_launch in (True, False):
            ours += self.discovery.hooks(is_launch, self.listening.hook_patterns(is_launch), deadline).ours
        return ours


def warn_of_unanswered_hooks(run: Run, hooks: Sequence[Hook]) -> None:
    for hook in hooks:
        if not hook.launch:
            outcome = "each scale-in waits for its timeout"
        elif hook.default_result == "CONTINUE":
            outcome = "each launch waits for its timeout"
        else:
            outcome = "each launch is ABANDONED at its timeout"
        warn(
            run,
            "hook_warning",
            f"hook {hook.name} {LEFT_WAITING}: unless something else answers it, {outcome}; "
            "delete the hook, or drop the flag",
        )
