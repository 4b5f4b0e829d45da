"""Leaves a watcher behind a launch, if there is anything for one to watch."""

from __future__ import annotations

import contextlib
import threading

from agent.deadline import Deadline
from agent.errors import AgentError, Denied, Transient
from agent.run.background import watcher_of
from agent.signals.discovery import Discovery
from agent.state.ledger import Ledger
from agent.state.record import LAUNCH, RUNNING


class Aftercare:
    def __init__(self, ledger: Ledger, discovery: Discovery) -> None:
        self._ledger, self._discovery = ledger, discovery
        self._watcher = watcher_of(ledger.layout)
        self._group_is_known = False
        self._lock = threading.Lock()

    def ask_group(self) -> None:
        """Learn whether a hook or a warm pool can call on this instance again."""
        ledger = self._ledger
        with self._lock:
            if ledger.record.phase != LAUNCH or ledger.request.watch.group:
                return
            calls_again = ledger.record.warmed
            if not (calls_again or self._group_is_known) and self._discovery.seems_in_group():
                try:
                    calls_again = self._calls_again(Deadline(5))
                except Transient:
                    calls_again = ledger.record.state != RUNNING  # in doubt at the end, watching costs little
                except AgentError:
                    pass
            if calls_again:
                ledger.update_watch(group=True)

    def keep_watcher(self) -> None:
        if self._is_wanted():
            self._watcher.ensure()

    def leave_watcher(self) -> None:
        self.ask_group()
        if self._is_wanted():
            self._watcher.wait_until_there()

    def _is_wanted(self) -> bool:
        return self._ledger.record.phase == LAUNCH and self._ledger.request.watch.needed

    def _calls_again(self, deadline: Deadline) -> bool:
        listening, discovery = self._ledger.request.listening, self._discovery
        if not discovery.group(deadline):
            return False
        launch_hooks = []
        if listening.lifecycle:
            launch_hooks = discovery.hooks(True, listening.hooks, deadline)[0]
            with contextlib.suppress(AgentError):  # a role that may not list hooks has only named its launch hook
                if discovery.hooks(False, listening.terminate_hooks, deadline)[0]:
                    return True
        with contextlib.suppress(Denied):  # the permission is optional, so a refusal means no
            if (launch_hooks or self._ledger.request.watch.on_service) and discovery.returns_to_pool(deadline):
                return True
        self._group_is_known = True
        return False
