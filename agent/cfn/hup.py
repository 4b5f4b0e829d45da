"""cfn-hup's work: poll the stack, and run the action of each hook whose value has changed."""

from __future__ import annotations

import contextlib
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

LARGEST_VARIABLE = 130_000  # the kernel starts no program with one of 128 KiB
KEPT_OUTPUT = 4096


class Poller:
    def __init__(self, layout: Layout, settings: Settings, stopping: Deadline) -> None:
        """`stopping` ends any wait, but never an action: that is usually cfn-init, which may be restarting us."""
        self._settings, self._stopping = settings, stopping
        self._stack = Stack(settings.stack, settings.access)
        self._seen_path = layout.state / "runs/cfn-hup.json"  # with the runs, which `clean` removes

    def keep_polling(self) -> None:
        while not self._stopping.stopped():
            self.poll()
            self._stopping.sleep(60 * self._settings.minutes + random.uniform(-30, 30))

    def poll(self) -> None:
        resources: dict[str, Resource] = {}
        for hook in self._settings.hooks:
            try:
                self._stopping.check()
                if hook.resource not in resources:
                    resources[hook.resource] = self._stack.describe(hook.resource, self._stopping)
                self._follow(hook, resources[hook.resource])
            except (AgentError, OSError) as error:
                if not self._stopping.stopped():
                    log.error("hook_failed", hook=hook.name, error=explain(error, "os_error").message)

    def _follow(self, hook: Hook, resource: Resource) -> None:
        if resource.status.endswith("_IN_PROGRESS"):
            log.debug("hook_skipped", hook=hook.name, status=resource.status)
            return
        key = json.dumps([self._stack.name, hook.name, hook.resource, hook.variable, hook.key])
        # Through JSON, as the old value came.
        old, new = (
            self._seen().get(key),
            json.loads(json.dumps(hook.watched(resource), default=lambda t: t.isoformat())),
        )
        if hook.is_due(old, new):
            self._act(hook, old, new)
        else:
            log.debug("hook_not_due", hook=hook.name)
        if old != new:
            write_file(self._seen_path, json.dumps({**self._seen(), key: new}).encode(), 0o600)

    def _seen(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            return dict(json.loads(self._seen_path.read_bytes()))
        return {}

    def _act(self, hook: Hook, old: Any, new: Any) -> None:
        variables, said = {}, bytearray()
        for name, value in ((f"CFN_OLD_{hook.variable}", old), (f"CFN_NEW_{hook.variable}", new)):
            text = value if isinstance(value, str) else json.dumps(value)
            if len(text.encode()) > LARGEST_VARIABLE or "\0" in text:
                log.warning("variable_left_out", hook=hook.name, name=name, why="no environment can hold it")
            elif value:
                variables[name] = text

        def keep(data: bytes) -> None:
            said.extend(data)
            del said[:-KEPT_OUTPUT]

        log.info("action_started", hook=hook.name)
        user = find_user(hook.runas) if hook.runas else None
        env = process.environment(user, variables)
        status = process.run(["/bin/sh", "-c", hook.action], Deadline(), keep, env=env, user=user)
        log.debug("action_output", hook=hook.name, output=said.decode("utf-8", "replace"))
        if status != 0:
            what = process.describe_exit(status)[0]
            raise AgentError("step_failed", f"its action ended with {what}, and will run again at the next poll")
        log.info("action_succeeded", hook=hook.name)
