"""The base class of every step kind, and the context that a step runs in."""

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
from agent.state.warning import warn

if TYPE_CHECKING:
    from agent.aws.connection import Aws
    from agent.state.run import Run
    from agent.steps.prefetched import Prefetched

MOST_STRAGGLERS = 4  # A timeout names this many of the programs that were still running.


class Skip(Exception):
    """The step found that it has nothing to do. The text says why."""


class Reboot(Exception):
    """The step is done, and the machine must reboot before the next."""


@dataclasses.dataclass
class Context:
    """What one attempt at a step is given, and what it reports back."""

    name: str
    layout: Layout
    deadline: Deadline
    aws: Aws
    env: Mapping[str, str]  # The config's own `env`.
    output: process.Sink  # The step's log.
    register: Path | None  # The file in which running commands are noted for the guard.
    prefetcher: Prefetched
    has_changed: Callable[[str], bool]  # Tells whether the earlier step of that name changed anything.
    render: Callable[[str, str], tuple[str, bool]]  # From (template, its name) to (text, whether it holds a secret).
    note_input: Callable[[str, str], None]  # Takes the name and the version of something that was read from AWS.
    secret_options: frozenset[str] = frozenset()  # The options whose values came from a secret.
    health: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # The check, as the watcher will make it.
    launch: Run | None = None  # The run itself, for the few steps that need its record.
    meanwhile: Callable[[], None] = lambda: None  # It is called again and again while cloud-init is awaited.
    item_key: str = ""  # It tells the items of one step apart.
    is_sensitive: bool = False

    # The step sets the rest.
    stragglers: list[str] = dataclasses.field(default_factory=list)  # What was running when a command was stopped.
    progress: str = ""  # It is shown while the step runs.
    captured: dict[str, Any] = dataclasses.field(default_factory=dict)  # These become vars if the step succeeds.
    ran_command: bool = False  # If so, the disks are synced before the step counts as finished.

    @property
    def tools(self) -> Tools:
        return Tools(self.layout, self.deadline, self.output, self.run, self.show_progress, self.warn)

    def show_progress(self, text: str) -> None:
        self.progress = text

    def warn(self, warning: str) -> None:
        """Log a warning, and keep it for `status`."""
        if self.launch is None:
            log.warning("step_warning", step=self.name, detail=warning)
        else:
            warn(self.launch, "step_warning", warning, step=self.name)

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
        variables = dict(self.env)
        if env:
            variables.update(env)

        def before_stop(tree: ProcessTree) -> None:
            # A command with a deadline of its own is only a probe, and its end is not the step's.
            if deadline is None:
                self.stragglers = _program_names(tree)

        return process.run(
            argv,
            deadline or self.deadline,
            output or self.output,
            stdout=stdout,
            env=process.environment(user, variables),
            user=user,
            cwd=cwd,
            register=self.register,
            before_stop=before_stop,
        )


def _program_names(tree: ProcessTree) -> list[str]:
    """Return only names, as an argument may be a secret that the script has fetched for itself."""
    # The shell that runs the step's own script tells the user nothing.
    command_lines = [argv for argv in tree.command_lines() if "/script-" not in argv[-1]]
    names = []
    for argv in command_lines[:MOST_STRAGGLERS]:
        program = argv[0].partition(" ")[0]
        name = os.path.basename(program)
        if name not in names:
            names.append(name)
    return names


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
        """Return a reason to skip the step, if there is one.

        It is asked before the first attempt only, as one that failed may have left just what this looks for.
        """
        return ""

    def apply(self, context: Context) -> bool:
        """Inspect the host, change only the difference, and tell whether anything changed."""
        raise NotImplementedError

    def rehearse(self, context: Context) -> None:
        """Check what can be checked without changing the host."""

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        """Yield (key, message) for options that are each valid but wrong together. Any may still be an Expression."""
        return iter(())


def failure(message: str, hint: str = "") -> AgentError:
    return AgentError("step_failed", message, hint)
