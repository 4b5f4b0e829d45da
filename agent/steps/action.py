"""What every step kind is, and what it is given."""

from __future__ import annotations

import dataclasses
import os
import pwd
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, ClassVar

from agent.deadline import Deadline
from agent.errors import AgentError
from agent.host import process
from agent.host.layout import Layout
from agent.host.process_tree import ProcessTree
from agent.logs import log
from agent.provision.tools import Tools
from agent.redaction import SECRETS

if TYPE_CHECKING:
    from agent.aws.connection import Aws
    from agent.state.run import Run
    from agent.steps.prefetched import Prefetched

MOST_STRAGGLERS = 4


class Skip(Exception):
    """The step found that it has nothing to do. The text says why."""


class Reboot(Exception):
    """The step is done, and the machine must reboot before the next."""


@dataclasses.dataclass
class Context:
    """One attempt at a step."""

    name: str
    layout: Layout
    deadline: Deadline
    aws: Aws
    env: Mapping[str, str]  # the config's own `env`
    output: process.Sink  # the step's log
    register: Path | None  # where running commands are noted for the guard
    prefetcher: Prefetched
    has_changed: Callable[[str], bool]  # whether the earlier step of that name changed anything
    render: Callable[[str, str], tuple[str, bool]]  # (template, its name) to (text, whether it holds a secret)
    note_input: Callable[[str, str], None]  # the name and version of something that was read from AWS
    secret_options: frozenset[str] = frozenset()  # the options whose values came from a secret
    health: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the check, as the watcher will make it
    launch: Run | None = None  # the run itself, for the few steps that need its record
    meanwhile: Callable[[], None] = lambda: None  # to be called again and again while cloud-init is awaited
    item_key: str = ""  # tells the items of one step apart
    is_sensitive: bool = False
    stragglers: list[str] = dataclasses.field(default_factory=list)  # what was running when a command was stopped
    progress: str = ""  # shown while the step runs
    captured: dict[str, Any] = dataclasses.field(default_factory=dict)  # become vars if the step succeeds
    ran_command: bool = False  # then the disks are synced before the step counts as finished

    @property
    def tools(self) -> Tools:
        return Tools(self.layout, self.deadline, self.output, self.run, self._show_progress, self.warn)

    def _show_progress(self, text: str) -> None:
        self.progress = text

    def warn(self, warning: str) -> None:
        """Log it, and keep it for `status`."""
        warning = SECRETS.mask(warning)
        if self.launch is None or self.launch.warn(warning):
            log.warning("step_warning", step=self.name, detail=warning)

    def run(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        user: pwd.struct_passwd | None = None,
        cwd: str | None = None,
        stdout: process.Sink | None = None,
        output: process.Sink | None = None,
        deadline: Deadline | None = None,
    ) -> int:
        """Run a command, by default into the step's log, and return its exit status."""
        self.ran_command = True
        return process.run(
            argv,
            deadline or self.deadline,
            output or self.output,
            stdout=stdout,
            env=process.environment(user, {**self.env, **(env or {})}),
            user=user,
            cwd=cwd,
            register=self.register,
            before_stop=self._note_stragglers if deadline is None else lambda _: None,  # else it is only one look
        )

    def _note_stragglers(self, tree: ProcessTree) -> None:
        """Names only: an argument may be a secret that the script has fetched for itself."""
        lines = [argv for argv in tree.command_lines() if "/script-" not in argv[-1]][:MOST_STRAGGLERS]
        self.stragglers = list(dict.fromkeys(os.path.basename(argv[0].partition(" ")[0]) for argv in lines))


@dataclasses.dataclass(frozen=True)
class Action:
    """A step kind. Its first option is the subject, under the key that names the kind."""

    # Whether an attempt that a power cut ended can simply be made again.
    repeatable: ClassVar[bool] = True
    # Whether it touches only local files and runs no command, and so cannot change what AWS would answer.
    local: ClassVar[bool] = False
    # Steps with the same word here never run side by side.
    takes_turns: ClassVar[str] = ""
    # Whether every other step must be wholly before it or wholly after it.
    alone: ClassVar[bool] = False

    @classmethod
    def is_repeatable(cls, given: Mapping[str, Any]) -> bool:
        return cls.repeatable

    def why_skip(self) -> str:
        """Judged before the first attempt only, as one that failed may have left just what this looks for."""
        return ""

    def apply(self, context: Context) -> bool:
        """Look, change only the difference, and tell whether anything changed."""
        raise NotImplementedError

    def rehearse(self, context: Context) -> None:
        """Check what can be checked without changing the host."""

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        """Options that are each valid but wrong together, as (key, message). Any may still be an Expression."""
        return iter(())


def failure(message: str, hint: str = "") -> AgentError:
    return AgentError("step_failed", message, hint)
