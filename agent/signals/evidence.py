"""Puts the status and the logs in S3 before a failure can destroy the instance, and each run's line for `fleet`."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any, Callable

from agent.aws.connection import Aws
from agent.aws.s3 import put_object
from agent.aws.s3_names import Location
from agent.deadline import Deadline
from agent.errors import AgentError, Denied
from agent.host.cloud_init import tail
from agent.promise import bounds
from agent.promise.delivery import Answer
from agent.promise.phases import LAUNCH
from agent.promise.record import DELIVERED, FAILED, PENDING
from agent.redaction import SECRETS
from agent.signals import findings
from agent.signals.discovery import Discovery
from agent.signals.listener import IMDS_GLANCE_SECONDS, Listener, Surroundings
from agent.state.boot_line import LEFT_WAITING, MOST_WARNINGS, SCHEMA, BootLine, stamp_of
from agent.state.formats import encoded
from agent.state.run import Run
from agent.state.summary import Summary, runs_of
from agent.state.view import View, status_view
from agent.terminal import printable_output, shorten

MOST_BYTES = 8 << 20  # Each log is cut to this, as the upload has ten seconds before the instance may be removed.
SLOWEST_STEPS = 5
_LONGEST_MESSAGE = 500


class Evidence(Listener):
    target = "evidence"

    def __init__(self, run: Run, discovery: Discovery, surroundings: Surroundings) -> None:
        super().__init__(run, discovery, surroundings)
        self._uploaded: set[str] = set()

    def send(self, deadline: Deadline) -> Answer:
        folder = f"{self.discovery.instance_id(deadline)}/"
        if self.run.record.phase != LAUNCH:
            folder += f"{self.run.record.phase}/"
        location = _location(self.run, folder)

        try:
            self._upload_files(folder, deadline)
        except Denied as error:
            advice = error.hint if "explicit deny" in error.message else "the role needs s3:PutObject"
            return Answer(PENDING, f"{error.message}; {advice}", bounds.LATE_LISTENER, refused=True)

        # The line names the group, if that can be found quickly.
        with contextlib.suppress(AgentError):
            self.discovery.group(deadline.at_most(IMDS_GLANCE_SECONDS))

        try:
            put_line(self.run, self.aws, deadline)
        except Denied:
            # A role that was written for a release without these lines allows only the instance's own folder.
            note = "but the role may not write under runs/: see `bootstrap-agent policy`"
            return Answer(DELIVERED, f"{location}; {note}")
        return Answer(DELIVERED, str(location))

    def _upload_files(self, folder: str, deadline: Deadline) -> None:
        """A later try goes on with the first file that is missing."""
        for name, read in self._files():
            if name not in self._uploaded:
                put_object(self.aws, _location(self.run, folder + name), read(), deadline)
                self._uploaded.add(name)

    def _files(self) -> Iterator[tuple[str, Callable[[], bytes]]]:
        """Yield each file's name and a function that makes its content. The most useful file comes first."""
        layout = self.machine.layout
        status = status_view(self.machine, self.run.record)
        summary = Summary(layout, for_later=True)

        yield "status.json", lambda: json.dumps(status, indent=1).encode()
        yield "summary.txt", lambda: _utf8(summary.status(status) + "\n")
        yield "steps.log", lambda: self._step_logs(status)
        yield "agent.jsonl", lambda: tail(layout.agent_log, MOST_BYTES)
        yield "diagnostics.txt", self._diagnostics

    def _step_logs(self, status: View) -> bytes:
        """Join the steps' logs in their order. If room is short, failed steps get it first, and then the latest."""
        phase = self.run.record.phase
        steps = runs_of(status)[phase]["steps"]

        latest_first = list(reversed(range(len(steps))))
        failed = [index for index in latest_first if steps[index]["state"] == FAILED]
        others = [index for index in latest_first if steps[index]["state"] != FAILED]

        logs = {}
        room = MOST_BYTES
        for index in failed + others:
            if room <= 0:
                break
            output = tail(self.machine.layout.step_log(phase, index), MOST_BYTES)
            if output:
                logs[index] = _titled_log(steps[index]["name"], output)
                room -= len(output)
        return b"".join(logs[index] for index in sorted(logs))

    def _diagnostics(self) -> bytes:
        sections = [f"==> {title} <==\n{text.rstrip()}\n" for title, text, _ in self.run.store.diagnostics()]
        if not sections:
            return b"nothing could be gathered\n"
        return _utf8("\n".join(sections))


def put_line(run: Run, aws: Aws, deadline: Deadline, fingerprint: str = "") -> None:
    """Upload the run's one line for `fleet`."""
    line = _boot_line(run, aws.instance.identity(deadline).facts(), fingerprint)
    content = encoded({"schema": SCHEMA, **line._asdict()})
    put_object(aws, _location(run, line.key), content, deadline)


def _boot_line(run: Run, facts: dict[str, str], fingerprint: str) -> BootLine:
    record = run.record
    view = runs_of(status_view(run.machine, record))[record.phase]
    found = run.store.recall(findings.NOTE) or {}

    line = BootLine(
        ended_at=stamp_of(record.started_at + record.seconds),
        instance_id=facts["id"],
        phase=record.phase,
        state=record.state,
        seconds=record.seconds,
        zone=facts.get("zone", ""),
        image=facts.get("image", ""),
        instance_type=facts.get("type", ""),
        group_name=found.get("group", ""),
        config=record.config,
        fingerprint=fingerprint,
        slowest=_slowest_steps(view),
        warnings=_main_warnings(record.warnings),
        report_only=record.report_only,
        agent_version=record.agent_version,
    )
    if not record.reason:
        return line

    last_lines = Summary(run.machine.layout).key_lines(record.phase, view)
    return line._replace(
        code=record.reason.code,
        step=record.reason.step or "",
        message=shorten(record.reason.message, _LONGEST_MESSAGE),
        last_lines=tuple(last_lines),
    )


def _main_warnings(warnings: tuple[str, ...]) -> tuple[str, ...]:
    hooks_first = sorted(warnings, key=lambda warning: LEFT_WAITING not in warning)
    return tuple(shorten(SECRETS.mask(warning), _LONGEST_MESSAGE) for warning in hooks_first[:MOST_WARNINGS])


def _slowest_steps(view: View) -> tuple[dict[str, Any], ...]:
    timed = [step for step in view["steps"] if step["seconds"]]
    timed.sort(key=lambda step: step["seconds"], reverse=True)
    return tuple({"name": step["name"], "seconds": step["seconds"]} for step in timed[:SLOWEST_STEPS])


def _titled_log(name: str, log: bytes) -> bytes:
    """The log is masked again, as a later step may have looked up a secret that this one printed."""
    text = SECRETS.mask_again(log).decode("utf-8", "replace")
    return _utf8(printable_output(f"==> {name} <==\n{text}\n"))


def _location(run: Run, name: str) -> Location:
    base = Location.parse(run.request.listening.evidence).folder()
    return base._replace(key=base.key + name)


def _utf8(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")
