"""What `validate` warns of beyond the rules: steps that are well formed, and will probably fail."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence

from agent.config import expressions
from agent.config.plan import Plan, Step
from agent.config.problems import Problem
from agent.host.scripts import interpreter_of
from agent.redaction.forms import texts_in
from agent.steps.options import Expression

_NEITHER_JSON_NOR_YAML = (".cnf", ".env", ".ini", ".properties", ".repo", ".service", ".sh", ".toml", ".xml")


def cautions(plan: Plan) -> list[Problem]:
    launch = [*plan.sections["steps"], *plan.sections["on_service"]]
    found = list(_late_accounts([], launch))
    for section in ("on_boot", "on_terminate"):
        found += _late_accounts(launch, plan.sections[section])
    found += _secret_edits(plan)
    # The items of an `each` share their text.
    for step in {step.position: step for steps in plan.sections.values() for step in steps}.values():
        found += [*_shell_mistakes(step), *_hopeless_merges(step), *_unsaid_region(step, plan)]
    return list(dict.fromkeys(found))


def _shell_mistakes(step: Step) -> Iterator[Problem]:
    script = step.options[step.kind] if step.kind in ("run", "wait", "script") else None
    script = script.get("run") if isinstance(script, dict) else None if step.kind == "wait" else script
    if not isinstance(script, str) or not (bash := shutil.which("bash")):
        return
    if not re.search(r"\b(ba)?sh\b", " ".join(interpreter_of(script)) or "bash"):
        return
    # A script may end in an archive, after an `exit`.
    before_exit = re.split(r"(?m)(?<=^exit 0)\n|(?<=^exit)\n", script)[0]
    if _syntax_error(bash, before_exit) and (found := _syntax_error(bash, script)):
        place, lines = step.places.get(step.kind, step.position), script.rstrip("\n").count("\n") + 1
        number = min(int(found[1]), lines)
        place = place._replace(line=place.line + number, column=1) if "\n" in script else place
        yield Problem(place, f"the script's line {number}: {found[2].removeprefix('warning: ')}", warning=True)


def _syntax_error(bash: str, script: str) -> re.Match[str] | None:
    """-n only reads. A script may turn extglob on for itself."""
    data = script.encode("utf-8", "surrogateescape")
    checked = subprocess.run([bash, "-n", "-O", "extglob"], input=data, capture_output=True, env={"LC_ALL": "C"})
    return re.search(r"line (\d+): (.*)", checked.stderr.decode("utf-8", "replace"))


def _hopeless_merges(step: Step) -> Iterator[Problem]:
    if step.kind == "edit" and "merge" in step.options and "format" not in step.options:
        suffix = os.path.splitext(step.options["edit"])[1]
        if suffix in (*_NEITHER_JSON_NOR_YAML, ".conf", ".cfg"):
            advice = "use line and match; or if it is JSON or YAML after all, say which with format"
            message = f"merge takes JSON or YAML, and a {suffix} file is seldom either: {advice}"
            yield Problem(step.places.get("merge", step.position), message, warning=True)


def _secret_edits(plan: Plan) -> Iterator[Problem]:
    """A file that an earlier step wrote is left to `rehearse` and the launch, as that step decides its mode."""
    declared = plan.settings.get("vars") or {}
    written = set()
    for step in (step for steps in plan.sections.values() for step in steps):
        path = str(step.options.get("to" if step.kind == "fetch" else step.kind))
        if step.kind == "edit" and "mode" not in step.options and path not in written:
            added = [step.options.get(key) for key in ("line", "section", "merge")]
            if step.sensitive or _reads_secret(added, declared):
                message = f"this edit adds a secret, so it fails if every user can read {path}: give it a mode"
                yield Problem(step.position, message, warning=True)
        if step.kind in ("file", "fetch") or "mode" in step.options:
            written.add(path)


def _reads_secret(value: object, declared: Mapping[str, object]) -> bool:
    """Whether it calls secret(), itself or through vars. Only AWS knows whether a parameter is a SecureString."""
    unread = dict(declared)
    pending = [value]
    while pending:
        for text in texts_in(pending.pop()):
            if not isinstance(text, Expression):
                continue
            tree = expressions.parse(str(text))
            if expressions.mentions(tree, "secret"):
                return True
            pending += [unread.pop(name, None) for name in expressions.references(tree, "vars")]
    return False


def _unsaid_region(step: Step, plan: Plan) -> Iterator[Problem]:
    env = plan.settings.get("env")
    if step.kind != "aws" or "region" in step.options or not isinstance(env, dict):
        return
    name = next((name for name in ("AWS_REGION", "AWS_DEFAULT_REGION") if name in env), None)
    if name and "instance.region" not in str(env[name]):
        message = f"this call goes to the instance's region, and not to env's {name}: add region, to say which you mean"
        yield Problem(step.position, message, warning=True)


def _late_accounts(before: Sequence[Step], steps: Sequence[Step]) -> Iterator[Problem]:
    made = {account for step in before for account in _accounts_made(step)}
    later = {account: step for step in reversed(steps) for account in _accounts_made(step)}
    for step in steps:
        made.update(_accounts_made(step))
        for key in ("owner", "as"):
            user, _, group = str(step.options.get(key, "")).partition(":")
            for account in sorted(({("user", user), ("group", group)} - made) & later.keys()):
                if later[account].name not in (step.needs or ()):
                    message = f'{account[0]} "{account[1]}" is made only by a later step, at {later[account].position}'
                    yield Problem(step.places.get(key, step.position), f"{message}: move that one up", warning=True)


def _accounts_made(step: Step) -> list[tuple[str, str]]:
    """A user comes with a group of the same name."""
    name = step.options[step.kind]
    if step.kind not in ("user", "group") or isinstance(name, Expression):
        return []
    return [("group", str(name)), *([("user", str(name))] if step.kind == "user" else [])]
