"""The status and the logs, put in S3 before a failure can destroy the instance; and each run's line for `fleet`."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Callable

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
from agent.signals.discovery import Discovery
from agent.signals.listener import IMDS_GLANCE_SECONDS, Listener, Surroundings
from agent.state.boot_line import SCHEMA, BootLine, stamp_of
from agent.state.run import Run
from agent.state.summary import Summary, runs_of
from agent.state.view import View, status_view
from agent.terminal import printable_output, shorten

MOST_BYTES = 8 << 20  # of each log: the upload has ten seconds before the instance may be removed
SLOWEST_STEPS = 5


class Evidence(Listener):
    target = "evidence"

    def __init__(self, run: Run, discovery: Discovery, surroundings: Surroundings) -> None:
        super().__init__(run, discovery, surroundings)
        self._sent: set[str] = set()

    def send(self, deadline: Deadline) -> Answer:
        phase = self.run.record.phase
        folder = f"{self.discovery.instance_id(deadline)}/{'' if phase == LAUNCH else phase + '/'}"
        place = _place(self.run, folder)
        try:
            for name, read in self._files():
                if name not in self._sent:
                    put_object(self.aws, _place(self.run, folder + name), read(), deadline)
                    self._sent.add(name)
        except Denied as error:
            advice = error.hint if "explicit deny" in error.message else "the role needs s3:PutObject"
            return Answer(PENDING, f"{error.message}; {advice}", bounds.LOOK_AGAIN, refused=True)
        with contextlib.suppress(AgentError):
            self.discovery.group(deadline.at_most(IMDS_GLANCE_SECONDS))
        try:
            put_line(self.run, self.aws, deadline)
        except Denied:  # as by a role from before there were lines
            return Answer(DELIVERED, f"{place}; but the role may not write under runs/: see `bootstrap-agent policy`")
        return Answer(DELIVERED, str(place))

    def _files(self) -> Iterator[tuple[str, Callable[[], bytes]]]:
        """The most telling first."""
        status, layout = status_view(self.machine, self.run.record), self.machine.layout
        yield "status.json", json.dumps(status, indent=1).encode
        yield "summary.txt", lambda: _encoded(Summary(layout, for_later=True).status(status) + "\n")
        yield "steps.log", functools.partial(self._step_logs, runs_of(status)[self.run.record.phase])
        yield "agent.jsonl", lambda: tail(layout.agent_log, MOST_BYTES)
        sections = [f"==> {title} <==\n{text.rstrip()}\n" for title, text, _ in self.run.store.diagnostics()]
        yield "diagnostics.txt", lambda: _encoded("\n".join(sections) or "nothing could be gathered\n")

    def _step_logs(self, view: View) -> bytes:
        logs, room = {}, MOST_BYTES
        for index, step in sorted(enumerate(view["steps"]), key=lambda e: (e[1]["state"] != FAILED, -e[0])):
            if room > 0 and (text := tail(self.machine.layout.step_log(self.run.record.phase, index), MOST_BYTES)):
                logs[index] = _titled_log(step["name"], text)
                room -= len(text)
        return b"".join(logs[index] for index in sorted(logs))


def _titled_log(name: str, log: bytes) -> bytes:
    """It is masked again, as a later step may have looked up a secret that this one printed."""
    text = SECRETS.mask_again(log).decode("utf-8", "replace")
    return _encoded(printable_output(f"==> {name} <==\n{text}\n"))


def put_line(run: Run, aws: Aws, deadline: Deadline, fingerprint: str = "") -> None:
    record, facts = run.record, aws.instance.identity(deadline).facts()
    view = runs_of(status_view(run.machine, record))[record.phase]
    slowest = sorted(view["steps"], key=lambda step: -step["seconds"])[:SLOWEST_STEPS]
    line = BootLine(
        ended_at=stamp_of(record.started_at + record.seconds),
        instance_id=facts["id"],
        phase=record.phase,
        state=record.state,
        seconds=record.seconds,
        zone=facts.get("zone", ""),
        image=facts.get("image", ""),
        instance_type=facts.get("type", ""),
        group_name=(run.store.recall("found") or {}).get("group", ""),
        config=record.config,
        fingerprint=fingerprint,
        slowest=tuple({"name": step["name"], "seconds": step["seconds"]} for step in slowest if step["seconds"]),
    )
    if reason := record.reason:
        last_lines = tuple(Summary(run.machine.layout).key_lines(record.phase, view))
        line = line._replace(
            code=reason.code, step=reason.step or "", message=shorten(reason.message, 500), last_lines=last_lines
        )
    put_object(aws, _place(run, line.key), json.dumps({"schema": SCHEMA, **line._asdict()}).encode() + b"\n", deadline)


def _place(run: Run, name: str) -> Location:
    base = Location.parse(run.request.listening.evidence).folder()
    return base._replace(key=base.key + name)


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")
