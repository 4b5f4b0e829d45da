"""A `run` that finds a launch. Only where one of the two awaits cloud-init is there more to it than following."""

from __future__ import annotations

import math

from agent.host.machine import Machine
from agent.promise.record import Record
from agent.promise.second_run import CLAIM, SecondRunAction, second_run_action
from agent.state.request import Request
from agent.state.run import awaits_cloud_init
from agent.state.store import Store


class SecondRun:
    def __init__(self, machine: Machine, store: Store, request: Request) -> None:
        self.request = request
        self._machine = machine
        self._store = store
        self._claim = machine.lock(CLAIM)

    def choose(self, record: Record | None) -> SecondRunAction:
        """What to do about the launch. To replace or fail it, this takes the claim, which its runner looks for."""
        has_owner = bool(self._machine.lock(self._store.phase).holder())
        if record is None and not has_owner:
            return SecondRunAction.FOLLOW
        first = self._store.request() or Request()
        if not first.after_cloud_init and not self.request.after_cloud_init:
            return SecondRunAction.FOLLOW

        action = self._action_for(record, first) if record else self._action_without_record(first)
        if action in (SecondRunAction.FOLLOW, SecondRunAction.RETURN):
            self.release_claim()
            return action

        if self._claim.holder() != self._machine.me():
            self._store.remember(CLAIM, action.value)
            self._claim.acquire(math.inf)
            # Another `run` may have held the claim, and be the launch by now.
            return self.choose(self._store.peek())

        if action is SecondRunAction.REPLACE:
            # A setting of the first one's config, such as `on_failure: keep`, holds until a config is read again.
            self.request = self.request.over(first)._replace(declared=first.declared)
        return action

    def release_claim(self) -> None:
        self._claim.release()

    def _action_for(self, record: Record, first: Request) -> SecondRunAction:
        return second_run_action(
            first.call,
            self.request.call,
            is_awaiting=awaits_cloud_init(self._store, record, first),
            by_person=self._is_by_person(),
            adds_anything=self.request.adds_to(first),
        )

    def _action_without_record(self, first: Request) -> SecondRunAction:
        """The userdata may have deleted the record, or mounted a disk over it.

        A runner that awaits cloud-init writes it again only when it is asked to step aside or to fail.
        So even a line that adds nothing asks, or the two would wait for each other until the deadline.
        """
        action = second_run_action(
            first.call,
            self.request.call,
            is_awaiting=bool(first.after_cloud_init),
            by_person=self._is_by_person(),
            adds_anything=True,
        )
        if action is SecondRunAction.RETURN:
            return SecondRunAction.FOLLOW
        return action

    def _is_by_person(self) -> bool:
        """Userdata may have sent its output to the console, which is a terminal too."""
        return self._machine.has_terminal() and not self._machine.is_started_by_cloud_init()
