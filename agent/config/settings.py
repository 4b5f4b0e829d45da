"""Declares the keys of a config, other than those of the step kinds.

Every boot loads these, and each method that a dataclass is given costs it time, so they have only `__init__`.
"""

from __future__ import annotations

import base64
import binascii
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agent.promise.bounds import DEFAULT_DEADLINE
from agent.steps.options import (
    ACCOUNT,
    BOOLEAN,
    DATA,
    DURATION,
    ENVIRONMENT,
    IDENTIFIER,
    LINE,
    PATH,
    PAUSE,
    Invalid,
    ValueType,
    list_of,
    mapping_of,
    one_of,
    option,
    options_of,
    url,
    whole_number,
)
from agent.steps.probe import PROBE

SECTIONS = ("steps", "on_service", "on_boot", "on_terminate")
MOST_ITEMS = 1000
_WEB_URL = url("https", "http")
_SWITCH_WORDS = ("true", "false", "yes", "no", "on", "off")


def block(kind: type, *, switch: bool = False) -> ValueType:
    """Return the type of a mapping of that dataclass's options. A switch may be true or false instead."""

    def parse(value: Any) -> Any:
        if isinstance(value, dict):
            return value
        if switch and str(value).lower() in _SWITCH_WORDS:
            return BOOLEAN.convert(value)
        forms = "true, false or a mapping" if switch else "a mapping"
        raise Invalid(f"must be {forms} of {', '.join(options_of(kind))}")

    if switch:
        return ValueType("mapping or boolean", parse, {"type": ["object", "boolean"]}, block=kind)
    return ValueType("mapping", parse, {"type": "object"}, block=kind)


def _parse_wait_handle(value: Any) -> str:
    # A line end comes along from a file or a YAML block.
    text = value.strip() if isinstance(value, str) else LINE.convert(value)

    # Templates often pass the URL through Fn::Base64, and the `base64` command breaks its lines.
    if "://" not in text:
        encoded = "".join(text.split())
        try:
            text = base64.b64decode(encoded, validate=True).decode().strip()
        except (binascii.Error, ValueError):
            text = value

    return str(_WEB_URL.convert(text))


def _parse_steps(value: Any) -> Any:
    if not isinstance(value, list):
        raise Invalid('must be a list: start each step with "- ", or write [] for none')
    return value


def _parse_version(value: Any) -> int:
    if value != "1":
        raise Invalid(f"this agent reads version 1, not {value}: upgrade it, or change the config")
    return 1


def _parse_each(value: Any) -> Any:
    if not isinstance(value, list) or len(value) > MOST_ITEMS:
        raise Invalid(f"must be a list of at most {MOST_ITEMS:,} items")
    return DATA.convert(value)


EACH = ValueType("list", _parse_each, {"type": "array"})
WAIT_HANDLE = ValueType("URL", _parse_wait_handle, {"type": "string"})
STEPS = ValueType("list of steps", _parse_steps, {"type": "array"})


@dataclass(eq=False, repr=False)
class Controls:
    """Options of every step."""

    name: str = option(LINE, "Unique. By default it is made of the kind and the subject.", "", literal=True)
    when: str = option(
        ValueType("expression", LINE.parse, LINE.schema),
        "A bare expression, settled before the step's other values. It must not yield text: use the `bool` filter.",
        "",
        literal=True,
    )
    timeout: float | None = option(DURATION, "For each attempt. Then its processes get TERM, and KILL 5 s later.", None)
    retries: int = option(whole_number(0, 10_000), "Attempts after the first.", 0)
    retry_delay: float | None = option(
        PAUSE, "The pause between attempts. By default it doubles from 1 s to 30 s, with jitter.", None
    )
    ignore_errors: bool = option(BOOLEAN, "A failure is recorded, and the run goes on.", False)
    always: bool = option(
        BOOLEAN, "Runs even after an earlier failure, for up to 60 s past the deadline.", False, literal=True
    )
    sensitive: bool = option(
        BOOLEAN,
        "Its output is not kept, and its `env`, `content` and `capture` count as secrets.",
        False,
        literal=True,
    )
    needs: tuple[str, ...] | None = option(
        list_of(LINE),
        "Start as soon as these steps have finished, instead of after all earlier ones.",
        None,
        literal=True,
    )
    each: Any = option(
        EACH, "Do the step once for each item of this list, which is `item` in its values and its `when`.", None
    )
    raw: bool = option(BOOLEAN, "Expand nothing in this step.", False, literal=True)


@dataclass(eq=False, repr=False)
class StackSignal:
    stack: str = option(LINE, "The stack's name or ARN. By default, from the instance's tags.", "")
    resource: str = option(LINE, "The logical id that waits. By default, from the instance's tags.", "")


@dataclass(eq=False, repr=False)
class HookSignal:
    hook: tuple[str, ...] = option(
        list_of(LINE), "Names or globs of launch hooks. By default, those with `bootstrap` in their name.", ()
    )
    terminate_hook: tuple[str, ...] = option(list_of(LINE), "The same, for termination hooks.", ())


@dataclass(eq=False, repr=False)
class DeploySignal:
    marker: str = option(PATH, "A second file that gets `0` or `1`.", "")


@dataclass(eq=False, repr=False)
class Signals:
    cloudformation: Any = option(block(StackSignal, switch=True), "`false` turns it off.", True)
    wait_handle: str = option(WAIT_HANDLE, "A wait condition handle's presigned URL.", "")
    lifecycle: Any = option(block(HookSignal, switch=True), "`false` turns it off.", True)
    load_balancer: bool = option(
        BOOLEAN,
        "SUCCESS waits until the group's load balancers call the instance healthy, and a Spot notice takes it out of "
        "them. `false` turns both off.",
        True,
    )
    codedeploy: Any = option(
        block(DeploySignal, switch=True),
        "Says that the appspec has the `status --wait` gate. CodeDeploy's agent is started after the marker.",
        False,
    )


@dataclass(eq=False, repr=False)
class EvidenceSettings:
    to: str = option(url("s3"), "The prefix. `run --evidence` overrides it.", "")
    files: tuple[str, ...] = option(list_of(PATH), "Logs to add to a failure's evidence. Globs work.", ())
    successes: bool = option(BOOLEAN, "A good boot leaves a line too, for `fleet`.", False)


def _parse_evidence(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    return url("s3").convert(value)


EVIDENCE = ValueType(
    "s3 URL or mapping", _parse_evidence, {**url("s3").schema, "type": ["object", "string"]}, block=EvidenceSettings
)


@dataclass(eq=False, repr=False)
class HealthCheck:
    check: Any = option(PROBE, "As for `wait`.")
    every: float = option(DURATION, "The pause between checks.", 30.0)
    failures: int = option(whole_number(1, 10_000), "How many in a row mark the instance unhealthy.", 3)
    timeout: float = option(DURATION, "For each check.", 10.0)
    env: Mapping[str, str] | None = option(ENVIRONMENT, "Variables for a command.", None)
    as_: str | None = option(ACCOUNT, "The user to run a command as.", None)


@dataclass(eq=False, repr=False)
class Settings:
    """The top level. A key that starts with `x-` is ignored, so it can hold anchors."""

    version: int = option(ValueType("`1`", _parse_version, {"const": 1}), "The format.", 1, literal=True)
    deadline: float = option(DURATION, "For the whole run. Time powered off does not count.", DEFAULT_DEADLINE)
    include: tuple[str, ...] = option(
        list_of(LINE),
        "Other configs, whose steps come first and whose settings this one overrides. "
        "A relative name is beside the file that includes it.",
        (),
    )
    env: Mapping[str, str] | None = option(ENVIRONMENT, "For every step, and for the agent itself.", None)
    vars: Mapping[str, Any] | None = option(
        mapping_of(DATA, IDENTIFIER), "Values, each looked up when first needed.", None
    )
    signals: Any = option(block(Signals), "The listeners. Those left out are found.", None)
    on_failure: str = option(
        one_of("unhealthy", "keep", "poweroff"),
        "What a failed launch does to the instance. By default `unhealthy`. "
        "Where CodeDeploy is declared, that waits while CodeDeploy's hook holds the instance.",
        "",
    )
    evidence: Any = option(EVIDENCE, "The status and the logs go under here before a failure is signalled.", "")
    steps: Any = option(STEPS, "Run once, at launch.", ())
    on_service: Any = option(STEPS, "Run on entering service: straight after `steps`, or on leaving a warm pool.", ())
    on_boot: Any = option(STEPS, "Run at each later boot.", ())
    on_terminate: Any = option(STEPS, "Drain the instance, under a termination hook or a Spot notice.", ())
    drain_deadline: float = option(DURATION, "For `on_terminate`, from when its steps may begin.", 3600.0)
    health: Any = option(block(HealthCheck), "A check while in service.", None)
