"""The status and the logs, put in S3 before a failure can destroy the instance."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from typing import Any, Callable

from agent.aws.s3_names import Location
from agent.deadline import Deadline
from agent.errors import Denied
from agent.promise import bounds
from agent.promise.delivery import Answer
from agent.promise.phases import LAUNCH
from agent.promise.record import DELIVERED, FAILED, PENDING
from agent.signals.discovery import Discovery
from agent.signals.listener import Listener, Surroundings
from agent.state.run import Run
from agent.state.summary import Summary, runs_of
from agent.state.view import View, status_view

MOST_BYTES = 8 << 20  # of each log: the upload has ten seconds before the instance may be removed


class Evidence(Listener):
    target = "evidence"

    def __init__(self, run: Run, discovery: Discovery, surroundings: Surroundings) -> None:
        super().__init__(run, discovery, surroundings)
        self._sent: set[str] = set()

    def send(self, deadline: Deadline) -> Answer:
        base, phase = Location.parse(self.listening.evidence), self.run.record.phase
        parts = (base.key.rstrip("/"), self.discovery.instance_id(deadline), "" if phase == LAUNCH else phase)
        folder = base._replace(key="/".join(filter(None, parts)) + "/")
        try:
            for name, read in self._files():
                if name not in self._sent:
                    request: dict[str, Any] = {"Bucket": folder.bucket, "Key": folder.key + name, "Body": read()}
                    self.aws.call("s3", "put_object", deadline, subject=f"cannot write {folder}{name}", **request)
                    self._sent.add(name)
        except Denied as error:
            return Answer(PENDING, f"{error.message}; the role needs s3:PutObject", bounds.LOOK_AGAIN, refused=True)
        return Answer(DELIVERED, str(folder))

    def _files(self) -> Iterator[tuple[str, Callable[[], bytes]]]:
        """The most telling first."""
        status = status_view(self.machine, self.run.record)
        yield "status.json", json.dumps(status, indent=1).encode
        yield "summary.txt", (Summary(self.machine.layout).status(status) + "\n").encode
        yield "steps.log", functools.partial(self._step_logs, runs_of(status)[self.run.record.phase])
        yield "agent.jsonl", lambda: _tail(str(self.machine.layout.agent_log))

    def _step_logs(self, view: View) -> bytes:
        logs, room = {}, MOST_BYTES
        for index, step in sorted(enumerate(view["steps"]), key=lambda e: (e[1]["state"] != FAILED, -e[0])):
            if room > 0 and (text := _tail(str(self.machine.layout.step_log(self.run.record.phase, index)))):
                logs[index] = f"==> {step['name']} <==\n".encode() + text + b"\n"
                room -= len(text)
        return b"".join(logs[index] for index in sorted(logs))


def _tail(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, 2) - MOST_BYTES))
            return file.read()
    except OSError:
        return b""
