"""`_storage`: rebuilds the instance store. The storage unit runs this, early in each later boot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from agent.deadline import Deadline
from agent.host import process
from agent.host.layout import Layout
from agent.logs import log, start_logging
from agent.provision import instance_store
from agent.provision.tools import Tools
from agent.terminal import STDERR
from agent.writing import write_all

SECONDS = 300


def storage(_arguments: list[str]) -> int:
    layout = Layout()
    deadline = Deadline(SECONDS)
    start_logging(layout.agent_log, process="storage")

    def run(argv: Sequence[str], *, env: Mapping[str, str], output: process.Sink) -> int:
        return process.run(argv, deadline, output, env=process.environment(None, env))

    def show(data: bytes) -> None:
        write_all(STDERR, data)

    tools = Tools(layout, deadline, show, run, lambda _progress: None)
    changed = instance_store.rebuild(tools)
    log.info("instance_store_ready", changed=changed)
    return 0
