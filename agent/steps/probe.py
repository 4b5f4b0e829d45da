"""A probe asks once whether something is up. `wait`, `--ready` and the health check share it."""

from __future__ import annotations

import os
import re
from typing import Any, Callable
from urllib.parse import urlsplit

from agent.deadline import Deadline
from agent.errors import AgentError, is_resource_shortage
from agent.host.process import describe_exit
from agent.host.units_state import unit_name
from agent.steps.options import COMMAND, LINE, Invalid, ValueType, url

TCP_SECONDS = 10
HTTP_SECONDS = 3600  # This is so long that only the caller's deadline ends a request.
_URL = url("http", "https", "tcp")


def _parse_probe(value: Any) -> Any:
    if isinstance(value, dict):
        if list(value) != ["run"]:
            raise Invalid("as a mapping must be {run: COMMAND}; its other options stand beside it, not inside")
        return {"run": COMMAND.convert(value["run"])}

    text = LINE.convert(value)
    if text.startswith("/"):
        return text
    if "://" not in text:
        raise Invalid("must be an http(s):// URL, tcp://host:port, an absolute path or {run: COMMAND}")

    _URL.convert(text)  # This raises if the URL is not valid.
    if text.startswith("tcp://") and not urlsplit(text).port:
        raise Invalid("needs a port: tcp://host:port")
    return text


PROBE = ValueType(
    "URL, path or `{run: COMMAND}`",
    _parse_probe,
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


def _parse_ready_target(value: Any) -> str:
    text = LINE.convert(value)
    if re.fullmatch(r"\w[\w@.\\-]*", text):
        return unit_name(text)
    if not text.startswith("/") and "://" not in text:
        raise Invalid("must be a unit, an http(s):// URL, tcp://host:port or an absolute path")
    return str(_parse_probe(text))


READY_TARGET = ValueType("unit, URL or path", _parse_ready_target, LINE.schema)


def run_probe(
    probe: Any, deadline: Deadline, run_command: Callable[[Any], int], trust: str | bool | None = None
) -> str | None:
    """Return what is wrong: nothing if the probe passes, and None if the trouble is the agent's own."""
    is_command = isinstance(probe, dict)
    try:
        if is_command:
            status = run_command(probe["run"])
            return _problem_with_exit(status)
        if probe.startswith("/"):
            return "" if os.path.exists(probe) else f"{probe} does not exist"
        return _probe_network(probe, deadline, trust)
    except AgentError as error:
        return None if is_resource_shortage(error) else error.message
    except (OSError, UnicodeError, MemoryError) as error:
        # A command's own failures come as its exit status, so an error here means that it was never started.
        if is_command or is_resource_shortage(error):
            return None
        reason = getattr(error, "strerror", "") or error
        return f"{probe}: {reason}"


def _problem_with_exit(status: int) -> str:
    if status == 0:
        return ""
    message, _hint = describe_exit(status)
    return message


def _probe_network(address: Any, deadline: Deadline, trust: str | bool | None) -> str:
    # These load requests, which is slow. `run` parses its flags with this module, before its guard is armed.
    from agent.aws import http, sockets

    if address.startswith("tcp://"):
        parts = urlsplit(address)
        sockets.connect(parts.hostname, parts.port, deadline, TCP_SECONDS).close()
        return ""

    direct = http.is_loopback(address)
    with http.request("GET", address, deadline, direct=direct, read_seconds=HTTP_SECONDS, trust=trust) as response:
        status = response.status_code
    return "" if 200 <= status < 300 else f"HTTP {status}"
