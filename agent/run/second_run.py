"""A `run` that finds a launch. Only where one of the two awaits cloud-init is there more to it than following."""

from __future__ import annotations

from agent.host.machine import Machine
from agent.promise.record import Record
from agent.promise.second_run import CLAIM, Meeting, meeting
from agent.state.request import Request
from agent.state.run import awaits_cloud_init
from agent.state.store import Store


class SecondRun:
    def __init__(self, machine: Machine, store: Store, request: Request) -> None:
        self._machine, self._store, self.request = machine, store, request
        self._claim = machine.lock(CLAIM)

    def meet(self, record: Record | None) -> Meeting:
        """To relieve or fail the launch it holds the claim, which the launch's runner looks for."""
        first = (self._store.request() or Request()) if record else Request()
        if not record or not (first.after_cloud_init or self.request.after_cloud_init):
            return Meeting.FOLLOW
        found = meeting(
            first.call,
            self.request.call,
            is_awaiting=awaits_cloud_init(self._store, record, first),
            # Userdata may have sent its output to the console, which is a terminal too.
            by_person=self._machine.has_terminal() and not self._machine.is_started_by_cloud_init(),
            adds_anything=self.request.adds_to(first),
        )
        if found in (Meeting.FOLLOW, Meeting.NOTHING):
            self.finish()
            return found
        if self._claim.holder() != self._machine.me():
            self._store.remember(CLAIM, found.value)
            self._claim.acquire(float("inf"))
            return self.meet(self._store.peek())  # another may have held it, and be the launch by now
        if found is Meeting.RELIEVE:
            self.request = self.request.over(first)
        return found

    def finish(self) -> None:
        self._claim.release()
