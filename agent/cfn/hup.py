"""Does cfn-hup's work: polls the stack, and runs the action of each hook whose value has changed."""

from __future__ import annotations

import json
import random
from typing import Any

from agent.cfn.hooks import Hook, Settings
from agent.cfn.stack import Resource, Stack
from agent.deadline import Deadline
from agent.errors import AgentError, explain
from agent.host import process
from agent.host.accounts import find_user
from agent.host.durable import write_file
from agent.host.layout import Layout
from agent.logs import log

LARGEST_VARIABLE = 130_000  # The kernel starts no program that has a variable of 128 KiB.
KEPT_OUTPUT = 4096
_JITTER_SECONDS = 30


class Poller:
    def __init__(self, layout: Layout, settings: Settings, stopping: Deadline) -> None:
        """`stopping` ends any wait, but never an action: that is usually cfn-init, which may be restarting cfn-hup."""
        self._settings = settings
        self._stopping = stopping
        self._stack = Stack(settings.stack, settings.access)
        # The file is kept with the runs, so that `clean` removes it.
        self._last_values_path = layout.state / "runs/cfn-hup.json"

    def keep_polling(self) -> None:
        while not self._stopping.stopped():
            self.poll()
            jitter = random.uniform(-_JITTER_SECONDS, _JITTER_SECONDS)
            self._stopping.sleep(60 * self._settings.minutes + jitter)

    def poll(self) -> None:
        resources: dict[str, Resource] = {}
        for hook in self._settings.hooks:
            try:
                self._stopping.check()
                if hook.resource not in resources:
                    resources[hook.resource] = self._stack.describe(hook.resource, self._stopping)
                self._check_hook(hook, resources[hook.resource])
            except (AgentError, OSError) as error:
                if not self._stopping.stopped():
                    log.error("hook_failed", hook=hook.name, error=explain(error, "os_error").message)

    def _check_hook(self, hook: Hook, resource: Resource) -> None:
        if resource.status.endswith("_IN_PROGRESS"):
            log.debug("hook_skipped", hook=hook.name, status=resource.status)
            return

        key = json.dumps([self._stack.name, hook.name, hook.resource, hook.variable, hook.key])
        old = self._read_last_values().get(key)
        new = _as_stored(hook.watched_value(resource))
        if hook.is_due(old, new):
            _run_action(hook, old, new)
        else:
            log.debug("hook_not_due", hook=hook.name)

        # A failed action has raised by now. Its old value stays, so that the next poll runs it again.
        if old != new:
            last_values = self._read_last_values()
            last_values[key] = new
            write_file(self._last_values_path, json.dumps(last_values).encode(), 0o600)

    def _read_last_values(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._last_values_path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}


def _as_stored(value: Any) -> Any:
    """Pass the value through JSON, so that it can be compared with one that was read from the file."""
    return json.loads(json.dumps(value, default=lambda timestamp: timestamp.isoformat()))


def _run_action(hook: Hook, old: Any, new: Any) -> None:
    variables = _action_variables(hook, old, new)
    output = bytearray()

    def keep_tail(data: bytes) -> None:
        output.extend(data)
        del output[:-KEPT_OUTPUT]

    log.info("action_started", hook=hook.name)
    user = find_user(hook.runas) if hook.runas else None
    env = process.environment(user, variables)
    status = process.run(["/bin/sh", "-c", hook.action], Deadline(), keep_tail, env=env, user=user)
    log.debug("action_output", hook=hook.name, output=output.decode("utf-8", "replace"))

    if status != 0:
        ending, _ = process.describe_exit(status)
        raise AgentError("step_failed", f"its action ended with {ending}, and will run again at the next poll")
    log.info("action_succeeded", hook=hook.name)


def _action_variables(hook: Hook, old: Any, new: Any) -> dict[str, str]:
    values = {f"CFN_OLD_{hook.variable}": old, f"CFN_NEW_{hook.variable}": new}
    variables = {}
    for name, value in values.items():
        text = value if isinstance(value, str) else json.dumps(value)
        if len(text.encode()) > LARGEST_VARIABLE or "\0" in text:
            log.warning("variable_left_out", hook=hook.name, name=name, why="no environment can hold it")
        elif value:
            variables[name] = text
    return variables
