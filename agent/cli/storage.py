"""What the storage unit runs, early in each later boot."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from agent.deadline import Deadline
from agent.host import process
from agent.host.layout import Layout
from agent.logs import log, start_logging
from agent.provision import instance_store
from agent.provision.tools import Tools

SECONDS = 300


def storage(_arguments: list[str]) -> int:
    layout, deadline = Layout(), Deadline(SECONDS)
    start_logging(layout.agent_log, process="storage")

    def run(argv: Sequence[str], *, env: Mapping[str, str], output: process.Sink) -> int:
        return process.run(argv, deadline, output, env=process.environment(None, env))

    def show(data: bytes) -> None:
        os.write(2, data)

    changed = instance_store.rebuild(Tools(layout, deadline, show, run, lambda _progress: None))
    log.info("instance_store_ready", changed=changed)
    return 0
