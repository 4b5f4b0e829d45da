"""What a check found, and checks run side by side within one bound."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from typing import Callable, NamedTuple

from agent.deadline import Deadline
from agent.errors import explain

OK, WARNING, FAILED, SKIPPED = "ok", "warning", "failed", "skipped"


class Finding(NamedTuple):
    state: str
    detail: str
    fix: str = ""


Check = Callable[[], Iterable[Finding]]


def examine(checks: Mapping[str, Check], deadline: Deadline) -> dict[str, list[Finding]]:
    """A check that raises, or does not end, has failed."""
    found: dict[str, list[Finding]] = {name: [] for name in checks}

    def run(name: str) -> None:
        try:
            for finding in checks[name]():
                found[name].append(finding)
        except Exception as error:
            cause = explain(error, "os_error")
            found[name].append(Finding(FAILED, cause.message, cause.hint or "run doctor again once that is mended"))

    threads = {name: threading.Thread(target=run, args=[name], daemon=True) for name in checks}
    for thread in threads.values():
        thread.start()
    for thread in threads.values():
        thread.join(deadline.remaining())
    late = Finding(FAILED, "no answer in time", "check the route, the DNS, the security group and the proxy")
    return {name: found[name] + ([late] if threads[name].is_alive() else []) for name in checks}
