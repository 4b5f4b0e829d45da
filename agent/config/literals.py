"""The secrets that a config writes out, as far as a name or `sensitive` shows them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from agent.config.plan import Plan, Step
from agent.redaction.forms import texts_in
from agent.redaction.registry import named_secrets
from agent.steps.options import Expression

_SENSITIVE_OPTIONS = ("env", "content", "line", "merge")
# A var such as db_secret mostly holds the name of a secret, which errors must show.
_NAMES_A_SECRET = ("secret", "credentials", "creds")


def literal_secrets(plan: Plan, overrides: Mapping[str, str]) -> list[str]:
    """`overrides` are the values of --var."""
    all_vars = {**(plan.settings.get("vars") or {}), **overrides}
    value_vars = {name: value for name, value in all_vars.items() if not name.lower().endswith(_NAMES_A_SECRET)}
    found = list(named_secrets([value_vars, plan.settings.get("env"), plan.settings.get("health")]))
    for steps in plan.sections.values():
        for step in steps:
            found += _in_step(step)
    return list(dict.fromkeys(found))


def _in_step(step: Step) -> Iterator[str]:
    if step.item:
        yield from named_secrets(step.item.value)
        if step.item.number:  # the items of an `each` share their options
            return
    for value in step.options.values():
        yield from named_secrets(value)
    if step.sensitive:
        texts = texts_in([step.options.get(key) for key in _SENSITIVE_OPTIONS])
        yield from (text for text in texts if not isinstance(text, Expression))
