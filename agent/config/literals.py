"""Finds the secrets that a config writes out, as far as a name or `sensitive` shows them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from agent.config.plan import Plan, Step
from agent.redaction.forms import texts_in
from agent.redaction.names import may_name_a_secret
from agent.redaction.registry import named_secrets
from agent.steps.options import Expression

_SENSITIVE_OPTIONS = ("env", "content", "line", "merge")


def literal_secrets(plan: Plan, overrides: Mapping[str, str]) -> list[str]:
    """`overrides` are the values of --var."""
    declared_vars = plan.settings.get("vars") or {}
    all_vars = {**declared_vars, **overrides}
    value_vars = {name: value for name, value in all_vars.items() if not may_name_a_secret(name)}

    secrets = list(named_secrets([value_vars, plan.settings.get("env"), plan.settings.get("health")]))
    for step in plan.all_steps():
        secrets += _secrets_in_step(step)
    return list(dict.fromkeys(secrets))


def _secrets_in_step(step: Step) -> Iterator[str]:
    if step.item:
        yield from named_secrets(step.item.value)
        # The items of an `each` share their options, so only the first item's are searched.
        if step.item.number > 0:
            return

    for value in step.options.values():
        yield from named_secrets(value)

    if step.sensitive:
        for text in texts_in([step.options.get(key) for key in _SENSITIVE_OPTIONS]):
            if not isinstance(text, Expression):
                yield text
