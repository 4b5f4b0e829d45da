"""Stand-ins for the two listeners that would otherwise reach outside a rehearsal."""

from __future__ import annotations

from agent.deadline import Deadline
from agent.signals.codedeploy import CodeDeploy
from agent.signals.listener import Listener
from agent.signals.wait_handle import WaitHandle, put_signal
from agent.tools.rehearsal.settings import Rehearsal


class _CodeDeploy(CodeDeploy):
    def start_agent(self) -> str:
        return "its agent would be started"


class _WaitHandle(WaitHandle):
    def put(self, message: dict[str, str], deadline: Deadline) -> bool:
        return put_signal(Rehearsal.of(self.machine.layout).wait_handle, message, deadline)


REHEARSED: dict[str, type[Listener]] = {
    _CodeDeploy.target: _CodeDeploy,
    _WaitHandle.target: _WaitHandle,
}
