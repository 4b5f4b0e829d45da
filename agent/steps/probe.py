"""One look at whether something is up. `wait` and the health check share it."""

from __future__ import annotations

import os
import re
from typing import Any, Callable
from urllib.parse import urlsplit

from agent.deadline import Deadline
from agent.errors import AgentError, is_our_trouble
from agent.host.process import describe_exit
from agent.host.units_state import unit_name
from agent.steps.options import COMMAND, LINE, Invalid, ValueType, url

_URL = url("http", "https", "tcp")


def _probe(value: Any) -> Any:
    if isinstance(value, dict):
        if list(value) != ["run"]:
            raise Invalid("as a mapping must be {run: COMMAND}; its other options stand beside it, not inside")
        return {"run": COMMAND.convert(value["run"])}
    text = LINE.convert(value)
    if text.startswith("/"):
        return text
    if "://" not in text:
        raise Invalid("must be an http(s):// URL, tcp://host:port, an absolute path or {run: COMMAND}")
    if _URL.convert(text).startswith("tcp://") and not urlsplit(text).port:
        raise Invalid("needs a port: tcp://host:port")
    return text


PROBE = ValueType(
    "URL, path or `{run: COMMAND}`",
    _probe,
    {
        "anyOf": [
            {"type": "string", "pattern": "^(/|(https?|tcp)://)"},
            {
                "type": "object",
                "properties": {"run": COMMAND.schema},
                "required": ["run"],
                "additionalProperties": False,
            },
        ]
    },
    shell=True,
)


def _ready_target(value: Any) -> str:
    text = LINE.convert(value)
    if re.fullmatch(r"\w[\w@.\\-]*", text):
        return unit_name(text)
    if not text.startswith("/") and "://" not in text:
        raise Invalid("must be a unit, an http(s):// URL, tcp://host:port or an absolute path")
    return str(_probe(text))


READY_TARGET = ValueType("unit, URL or path", _ready_target, LINE.schema)


def complaint(probe: Any, deadline: Deadline, run: Callable[[Any], int], trust: str | bool | None = None) -> str | None:
    """What is wrong; empty if the probe passes, and None if the trouble is the agent's own."""
    from agent.aws import http, sockets  # not above: `run` reads its flags by these options, before it has a guard

    try:
        if isinstance(probe, dict):
            status = run(probe["run"])
            return describe_exit(status)[0] if status else ""
        if probe.startswith("/"):
            return "" if os.path.exists(probe) else f"{probe} does not exist"
        if probe.startswith("tcp://"):
            address = urlsplit(probe)
            sockets.connect(address.hostname, address.port, deadline, 10).close()
            return ""
        direct = http.is_loopback(probe)
        with http.request("GET", probe, deadline, direct=direct, read_seconds=3600, trust=trust) as response:
            return "" if response.status_code // 100 == 2 else f"HTTP {response.status_code}"
    except AgentError as error:
        return None if is_our_trouble(error) else error.message
    except (OSError, UnicodeError, MemoryError) as error:
        # A command's own failures come as its exit status, so an error here means that it was never started.
        is_ours = is_our_trouble(error) or isinstance(probe, dict)
        return None if is_ours else f"{probe}: {getattr(error, 'strerror', '') or error}"
