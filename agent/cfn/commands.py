"""The `commands` section."""

from __future__ import annotations

import contextlib
import json
import os
import pwd
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from agent.cfn.action import InitAction
from agent.cfn.values import BOOLEAN, COMMAND, ENVIRONMENT, TEXT, key
from agent.host import process
from agent.host.accounts import find_user
from agent.logs import log
from agent.steps.action import Context, Skip, failure
from agent.steps.options import Invalid, options_of


@dataclass(frozen=True)
class Command(InitAction):
    repeatable = False

    command: str | tuple[str, ...] | None = key(COMMAND, None)
    test: str | tuple[str, ...] | None = key(COMMAND, None)
    env: Mapping[str, str] | None = key(ENVIRONMENT, None)
    cwd: str | None = key(TEXT, None)
    ignoreErrors: bool | None = key(BOOLEAN, None)
    runas: str | None = key(TEXT, None)
    defaults: str | tuple[str, ...] | None = key(COMMAND, None)
    waitAfterCompletion: str | None = key(TEXT, None)  # for Windows alone

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        if "command" not in given and "defaults" not in given:
            yield "command", "is missing: add it"
        env = given.get("env")
        if isinstance(env, dict) and any(not name or set(name) & set("=\0") for name in env):
            yield "env", "a variable's name cannot be empty, or hold ="

    def change(self, context: Context) -> bool:
        if self.defaults is not None:
            return self._with_defaults(self.defaults, context).change(context)
        if self.command is None:
            raise failure("neither the template nor its defaults give a command", 'add the key "command"')
        if self.test is not None and (status := self._run(self.test, context)):
            raise Skip(f"its test ended with {process.describe_exit(status)[0]}")
        status = self._run(self.command, context, find_user(self.runas) if self.runas else None)
        what, hint = process.describe_exit(status)
        if status and not self.ignoreErrors:
            raise failure(what, hint if status != 141 else "")  # that hint is about pipefail
        if status:
            log.warning("step_failure_ignored", step=context.name, error=what)
        return True

    def _run(
        self,
        command: str | tuple[str, ...],
        context: Context,
        user: pwd.struct_passwd | None = None,
        stdout: process.Sink | None = None,
    ) -> int:
        """Not through `context.run`, which adds to the environment: here `env` is the whole of it."""
        context.ran_command = True
        env = self.env or process.environment(user, {})
        if user:  # as su does
            env = {**env, "HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}
        return process.run(
            ["/bin/sh", "-c", command] if isinstance(command, str) else command,
            context.deadline,
            context.output,
            stdout=stdout,
            env=env,
            user=user,
            cwd=os.path.abspath(os.path.expanduser(self.cwd)) if self.cwd else _own_directory(),
            register=context.register,
        )

    def _with_defaults(self, script: str | tuple[str, ...], context: Context) -> Command:
        printed = bytearray()
        if status := Command()._run(script, context, stdout=printed.extend):
            raise failure(f"defaults: {process.describe_exit(status)[0]}")
        try:
            found = dict(json.loads(printed))
            values = {
                name: o.type.convert(_as_text(found[name])) for name, o in options_of(Command).items() if name in found
            }
        except Invalid as error:
            raise failure(f"defaults: a value that it printed {error}") from None
        except (ValueError, TypeError):
            raise failure("defaults: it did not print a JSON object") from None
        own = {name: value for name, value in vars(self).items() if value is not None}
        env = {**values.get("env", {}), **(self.env or {})}
        return replace(self, **{**values, **own, "env": env, "defaults": None})


def _as_text(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, (bool, int)) else value


def _own_directory() -> str:
    with contextlib.suppress(FileNotFoundError):  # an earlier command removed it
        return os.getcwd()
    return "/"
