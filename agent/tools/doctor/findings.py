"""Runs checks side by side within one deadline, and gathers what they find."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from typing import Callable, NamedTuple

from agent.deadline import Deadline
from agent.errors import explain

OK = "ok"
WARNING = "warning"
FAILED = "failed"
SKIPPED = "skipped"


class Finding(NamedTuple):
    state: str
    detail: str
    fix: str = ""


Check = Callable[[], Iterable[Finding]]


def run_checks(checks: Mapping[str, Check], deadline: Deadline) -> dict[str, list[Finding]]:
    """Return the findings of each check by its name. A check that raises, or does not end in time, has failed."""
    findings: dict[str, list[Finding]] = {name: [] for name in checks}
    threads = {}
    for name, check in checks.items():
        threads[name] = threading.Thread(target=_run_check, args=(check, findings[name]), daemon=True)
        threads[name].start()
    for thread in threads.values():
        thread.join(deadline.remaining())

    results = {}
    for name, thread in threads.items():
        is_late = thread.is_alive()
        # A late check may still add to its list, so the result is a copy.
        results[name] = list(findings[name])
        if is_late:
            fix = "check the route, the DNS, the security group and the proxy"
            results[name].append(Finding(FAILED, "no answer in time", fix))
    return results


def _run_check(check: Check, findings: list[Finding]) -> None:
    try:
        for finding in check():
            findings.append(finding)
    except Exception as error:
        cause = explain(error, "os_error")
        findings.append(Finding(FAILED, cause.message, cause.hint or "run doctor again once that is mended"))
