"""Finds the steps that `validate` warns of: they are well formed, and will probably fail."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from agent.config import expressions
from agent.config.plan import Plan, Step
from agent.config.problems import Problem
from agent.host.scripts import interpreter_of
from agent.redaction.forms import texts_in
from agent.steps.options import Expression

_SELDOM_JSON_OR_YAML = (
    ".cfg",
    ".cnf",
    ".conf",
    ".env",
    ".ini",
    ".properties",
    ".repo",
    ".service",
    ".sh",
    ".toml",
    ".xml",
)


class _BashError(NamedTuple):
    line: int
    message: str


class _Account(NamedTuple):
    kind: str  # This is "user" or "group".
    name: str


def cautions(plan: Plan) -> list[Problem]:
    launch = [*plan.sections["steps"], *plan.sections["on_service"]]
    warnings = list(_accounts_made_too_late([], launch))
    for section in ("on_boot", "on_terminate"):
        warnings += _accounts_made_too_late(launch, plan.sections[section])

    warnings += _secret_edits_without_mode(plan)

    # The items of an `each` share their text and their position, so only one of them is checked.
    steps_by_position = {step.position: step for step in plan.all_steps()}
    for step in steps_by_position.values():
        warnings += _shell_syntax_errors(step)
        warnings += _merges_into_other_formats(step)
        warnings += _ambiguous_regions(step, plan)

    return list(dict.fromkeys(warnings))


def _shell_syntax_errors(step: Step) -> Iterator[Problem]:
    script = _shell_script_of(step)
    bash = shutil.which("bash") if script else None
    if not bash:
        return

    # A script may end in an archive, after an `exit`.
    before_exit = re.split(r"(?m)(?<=^exit 0)\n|(?<=^exit)\n", script)[0]
    if _first_bash_error(bash, before_exit) is None:
        return
    error = _first_bash_error(bash, script)
    if error is None:
        return

    last_line = script.rstrip("\n").count("\n") + 1
    line = min(error.line, last_line)
    position = step.places.get(step.kind, step.position)
    if "\n" in script:
        position = position._replace(line=position.line + line, column=1)
    yield Problem(position, f"the script's line {line}: {error.message}", warning=True)


def _shell_script_of(step: Step) -> str:
    """Return the text that the step gives to sh or bash, or nothing."""
    if step.kind not in ("run", "wait", "script"):
        return ""

    script = step.options[step.kind]
    if isinstance(script, dict):
        script = script.get("run")
    elif step.kind == "wait":
        return ""
    if not isinstance(script, str):
        return ""

    interpreter = " ".join(interpreter_of(script)) or "bash"
    return script if re.search(r"\b(ba)?sh\b", interpreter) else ""


def _first_bash_error(bash: str, script: str) -> _BashError | None:
    """With -n, bash reads the script and runs nothing. extglob is on, as a script may turn it on for itself."""
    result = subprocess.run(
        [bash, "-n", "-O", "extglob"],
        input=script.encode("utf-8", "surrogateescape"),
        capture_output=True,
        env={"LC_ALL": "C"},
    )
    match = re.search(r"line (\d+): (.*)", result.stderr.decode("utf-8", "replace"))
    if not match:
        return None
    return _BashError(int(match[1]), match[2].removeprefix("warning: "))


def _merges_into_other_formats(step: Step) -> Iterator[Problem]:
    if step.kind != "edit" or "merge" not in step.options or "format" in step.options:
        return

    suffix = os.path.splitext(step.options["edit"])[1]
    if suffix in _SELDOM_JSON_OR_YAML:
        advice = "use line and match; or if it is JSON or YAML after all, say which with format"
        message = f"merge takes JSON or YAML, and a {suffix} file is seldom either: {advice}"
        yield Problem(step.places.get("merge", step.position), message, warning=True)


def _secret_edits_without_mode(plan: Plan) -> Iterator[Problem]:
    """A file that an earlier step wrote is left to `rehearse` and the launch, as that step decides its mode."""
    declared_vars = plan.settings.get("vars") or {}
    written_paths = set()

    for step in plan.all_steps():
        path_key = "to" if step.kind == "fetch" else step.kind
        path = str(step.options.get(path_key))
        has_mode = "mode" in step.options

        if step.kind == "edit" and not has_mode and path not in written_paths:
            added = [step.options.get(key) for key in ("line", "section", "merge")]
            if step.sensitive or _reads_secret(added, declared_vars):
                message = f"this edit adds a secret, so it fails if every user can read {path}: give it a mode"
                yield Problem(step.position, message, warning=True)

        if step.kind in ("file", "fetch") or has_mode:
            written_paths.add(path)


def _reads_secret(value: object, declared_vars: Mapping[str, object]) -> bool:
    """Tell whether the value calls secret(), itself or through vars.

    A call of ssm() does not count, as only AWS knows whether a parameter is a SecureString.
    """
    unvisited_vars = dict(declared_vars)
    pending = [value]
    while pending:
        for text in texts_in(pending.pop()):
            if not isinstance(text, Expression):
                continue
            tree = expressions.parse(str(text))
            if expressions.mentions(tree, "secret"):
                return True
            for name in expressions.references(tree, "vars"):
                pending.append(unvisited_vars.pop(name, None))
    return False


def _ambiguous_regions(step: Step, plan: Plan) -> Iterator[Problem]:
    env = plan.settings.get("env")
    if step.kind != "aws" or "region" in step.options or not isinstance(env, dict):
        return

    name = "AWS_REGION" if "AWS_REGION" in env else "AWS_DEFAULT_REGION"
    if name in env and "instance.region" not in str(env[name]):
        message = f"this call goes to the instance's region, and not to env's {name}: add region, to say which you mean"
        yield Problem(step.position, message, warning=True)


def _accounts_made_too_late(earlier_steps: Sequence[Step], steps: Sequence[Step]) -> Iterator[Problem]:
    existing: set[_Account] = set()
    for step in earlier_steps:
        existing.update(_accounts_made_by(step))

    makers: dict[_Account, Step] = {}
    for step in steps:
        for account in _accounts_made_by(step):
            makers.setdefault(account, step)

    for step in steps:
        existing.update(_accounts_made_by(step))
        for key in ("owner", "as"):
            user, _, group = str(step.options.get(key, "")).partition(":")
            for account in (_Account("group", group), _Account("user", user)):
                if account in existing or account not in makers:
                    continue
                maker = makers[account]
                if maker.name in (step.needs or ()):
                    continue
                message = f'{account.kind} "{account.name}" is made only by a later step, at {maker.position}'
                yield Problem(step.places.get(key, step.position), f"{message}: move that one up", warning=True)


def _accounts_made_by(step: Step) -> list[_Account]:
    name = step.options[step.kind]
    if isinstance(name, Expression):
        return []
    if step.kind == "group":
        return [_Account("group", str(name))]
    if step.kind == "user":
        # A user comes with a group of the same name.
        return [_Account("group", str(name)), _Account("user", str(name))]
    return []
