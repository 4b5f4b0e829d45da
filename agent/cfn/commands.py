"""Runs an entry of the `commands` section."""

from __future__ import annotations

import json
import os
import pwd
import signal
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

_SIGPIPE_STATUS = 128 + signal.SIGPIPE


@dataclass(frozen=True)
class Command(InitAction):
    repeatable = False

    command: str | tuple[str, ...] | None = key(COMMAND, None)
    test: str | tuple[str, ...] | None = key(COMMAND, None)
    env: Mapping[str, str] | None = key(ENVIRONMENT, None)
    cwd: str | None = key(TEXT, None)
    ignoreErrors: bool | None = key(BOOLEAN, None)
    runas: str | None = key(TEXT, None)
    # This is a command that prints, as JSON, values for the keys that the template leaves out.
    defaults: str | tuple[str, ...] | None = key(COMMAND, None)
    waitAfterCompletion: str | None = key(TEXT, None)  # This has a meaning only on Windows.

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        if "command" not in given and "defaults" not in given:
            yield "command", "is missing: add it"
        env = given.get("env")
        if isinstance(env, dict) and not all(_is_variable_name(name) for name in env):
            yield "env", "a variable's name cannot be empty, or hold ="

    def change(self, context: Context) -> bool:
        if self.defaults is not None:
            defaults = _read_defaults(self.defaults, context)
            return self._with_defaults(defaults).change(context)
        if self.command is None:
            raise failure("neither the template nor its defaults give a command", 'add the key "command"')

        if self.test is not None:
            status = _run(self.test, context, env=self.env, cwd=self.cwd)
            if status != 0:
                ending, _ = process.describe_exit(status)
                raise Skip(f"its test ended with {ending}")

        user = find_user(self.runas) if self.runas else None
        status = _run(self.command, context, env=self.env, cwd=self.cwd, user=user)
        if status == 0:
            return True

        ending, hint = process.describe_exit(status)
        if self.ignoreErrors:
            log.warning("step_failure_ignored", step=context.name, error=ending)
            return True
        if status == _SIGPIPE_STATUS:
            # The usual hint is about pipefail, which is not set for these commands.
            raise failure(ending)
        raise failure(ending, hint)

    def _with_defaults(self, defaults: Mapping[str, Any]) -> Command:
        """The template's own values win, and so does each of its variables."""
        values = dict(defaults)
        for name, value in vars(self).items():
            if value is not None:
                values[name] = value

        env = dict(defaults.get("env", {}))
        env.update(self.env or {})
        values["env"] = env
        values["defaults"] = None
        return replace(self, **values)


def _is_variable_name(name: str) -> bool:
    return name != "" and "=" not in name and "\0" not in name


def _run(
    command: str | tuple[str, ...],
    context: Context,
    *,
    env: Mapping[str, str] | None = None,
    cwd: str | None = None,
    user: pwd.struct_passwd | None = None,
    stdout: process.Sink | None = None,
) -> int:
    """This does not use `context.run`, which adds to the environment: here `env` is the whole of it."""
    context.ran_command = True
    environment = dict(env or process.environment(user, {}))
    if user:
        # These are the variables that su sets.
        environment.update(HOME=user.pw_dir, USER=user.pw_name, LOGNAME=user.pw_name)

    argv = ["/bin/sh", "-c", command] if isinstance(command, str) else command
    return process.run(
        argv,
        context.deadline,
        context.output,
        stdout=stdout,
        env=environment,
        user=user,
        cwd=_working_directory(cwd),
        register=context.register,
    )


def _working_directory(cwd: str | None) -> str:
    if cwd:
        return os.path.abspath(os.path.expanduser(cwd))
    try:
        return os.getcwd()
    except FileNotFoundError:  # An earlier command has removed it.
        return "/"


def _read_defaults(command: str | tuple[str, ...], context: Context) -> dict[str, Any]:
    output = bytearray()
    status = _run(command, context, stdout=output.extend)
    if status != 0:
        ending, _ = process.describe_exit(status)
        raise failure(f"defaults: {ending}")

    defaults = {}
    try:
        printed = dict(json.loads(output))
        for name, option in options_of(Command).items():
            if name in printed:
                defaults[name] = option.type.convert(_as_text(printed[name]))
    except Invalid as error:
        raise failure(f"defaults: a value that it printed {error}") from None
    except (ValueError, TypeError):
        raise failure("defaults: it did not print a JSON object") from None
    return defaults


def _as_text(value: Any) -> Any:
    """Options read booleans and numbers from text, which is how CloudFormation gives them."""
    return json.dumps(value) if isinstance(value, (bool, int)) else value
