"""Keeps what has been found out about the stack and the group. A run's threads and its guard share it, through /run."""

from __future__ import annotations

import threading
from typing import Any, Callable

from agent.deadline import Deadline
from agent.state.store import Store

NOTE = "found"


class Findings:
    """With no store, the findings are kept only in this process."""

    def __init__(self, store: Store | None) -> None:
        self._store = store
        self._values: dict[str, Any] = {}
        self._being_fetched: set[str] = set()
        self._writing = threading.Lock()

    def get(self, name: str) -> Any:
        if name not in self._values:
            # The runner may have found it since the guard began.
            saved = self._read_note()
            if name in saved:
                self._values[name] = saved[name]
        return self._values.get(name)

    def keep(self, name: str, value: Any) -> None:
        with self._writing:
            if self._values.get(name) == value:
                return
            self._values[name] = value
            if self._store:
                self._store.remember(NOTE, {**self._read_note(), **self._values})

    def get_or_fetch(self, name: str, fetch: Callable[[], Any], deadline: Deadline) -> Any:
        """Fetch the value unless it is known. An empty answer is fetched again next time, as it may only be late."""
        if name in self._being_fetched:
            # Another thread is asking already. Half the time is kept for a try of our own.
            deadline.clock.wait(lambda: name not in self._being_fetched, deadline.remaining() / 2)

        known = self.get(name)
        if known:
            return known

        self._being_fetched.add(name)
        try:
            value = fetch()
            # An empty list is kept too, so that a caller can tell that the question has been asked.
            if value or value == []:
                self.keep(name, value)
        finally:
            self._being_fetched.discard(name)
        return self._values.get(name)

    def _read_note(self) -> dict[str, Any]:
        if not self._store:
            return {}
        saved = self._store.recall(NOTE)
        return saved if isinstance(saved, dict) else {}
