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
        has_owner = bool(self._machine.lock(self._store.phase).holder())
        if not (record or has_owner):
            return Meeting.FOLLOW
        first = self._store.request() or Request()
        if not (first.after_cloud_init or self.request.after_cloud_init):
            return Meeting.FOLLOW
        found = self._choose(record, first) if record else self._choose_without_record(first)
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

    def _choose(self, record: Record, first: Request) -> Meeting:
        return meeting(
            first.call,
            self.request.call,
            is_awaiting=awaits_cloud_init(self._store, record, first),
            by_person=self._is_by_person(),
            adds_anything=self.request.adds_to(first),
        )

    def _choose_without_record(self, first: Request) -> Meeting:
        """The userdata may have deleted the record, or mounted a disk over it.

        A runner that awaits cloud-init writes it again only when it is asked to step aside or to fail.
        So even a line that adds nothing asks, or the two would wait for each other until the deadline.
        """
        found = meeting(
            first.call,
            self.request.call,
            is_awaiting=bool(first.after_cloud_init),
            by_person=self._is_by_person(),
            adds_anything=True,
        )
        return Meeting.FOLLOW if found is Meeting.NOTHING else found

    def _is_by_person(self) -> bool:
        """Userdata may have sent its output to the console, which is a terminal too."""
        return self._machine.has_terminal() and not self._machine.is_started_by_cloud_init()
