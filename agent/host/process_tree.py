"""Finds and ends all the processes that one command started.

Its process group is not enough: `timeout` and `set -m` leave the group, and `su` and daemons leave the session.
"""

from __future__ import annotations

import contextlib
import os
import signal
from pathlib import Path

from agent.host.identity import ProcessId, Stat, all_processes, read_stripped

# Each command has this in its environment. Nothing else traces a process that has left the session and lost its parent.
MARK_VARIABLE = "BOOTSTRAP_AGENT_COMMAND"
_MOST_KILL_ROUNDS = 20


class ProcessTree:
    def __init__(self, leader: ProcessId) -> None:
        """`leader` began a session of its own. It may have ended since."""
        self._leader = leader
        # Members are remembered, as a child cannot be traced once its parent has gone.
        self._seen = {leader}

    @classmethod
    def from_mark(cls, mark: str) -> ProcessTree:
        pid, _, started = mark.partition("-")
        return cls(ProcessId(int(pid), started))

    @property
    def mark(self) -> str:
        return f"{self._leader.pid}-{self._leader.started}"

    def terminate(self) -> None:
        members = self._members()
        self._signal(members, signal.SIGTERM)
        self._signal(members, signal.SIGCONT)

    def is_running(self) -> bool:
        return bool(self._members())

    def command_lines(self) -> list[list[str]]:
        """Return each member's arguments. The newest comes first, as the others are mostly waiting for it."""
        members = self._members()
        newest_first = sorted(members, key=lambda member: (int(member.started), member.pid), reverse=True)

        lines = []
        for member in newest_first:
            # A process that is stuck gives only its name, as its arguments are in its memory.
            source = "comm" if members[member].is_in_disk_wait else "cmdline"
            with contextlib.suppress(OSError):
                text = read_stripped(f"/proc/{member.pid}/{source}")
                if text:
                    lines.append(text.rstrip("\0").split("\0"))
        return lines

    def is_busy(self) -> bool:
        return any(stat.is_busy for stat in self._members().values())

    def kill(self) -> None:
        killed: set[ProcessId] = set()
        # A member may fork between the listing and the signal, so this goes on until it finds no new one.
        for _ in range(_MOST_KILL_ROUNDS):
            members = self._members()
            self._signal(members, signal.SIGKILL)
            if killed.issuperset(members):
                return
            killed.update(members)

    def _signal(self, members: dict[ProcessId, Stat], number: int) -> None:
        group = self._leader.pid
        if not self._pid_was_reused():
            with contextlib.suppress(OSError):
                os.killpg(group, number)

        for member, stat in members.items():
            # The group has had its signal, and a second TERM would cut short a trap's work.
            if stat.group != group:
                with contextlib.suppress(OSError):
                    member.signal(number)

    def _pid_was_reused(self) -> bool:
        try:
            current = ProcessId.of(self._leader.pid)
        except OSError:
            return False
        return current.started not in ("", self._leader.started)

    def _members(self) -> dict[ProcessId, Stat]:
        try:
            candidates = self._started_since_leader()
        except OSError:
            # This process is out of files or memory. The group can still be signalled.
            return {}

        pids = {pid for pid, stat in candidates.items() if self._is_known(pid, stat)}
        # The kernel does not reuse the leader's pid while its session has a member.
        if not self._pid_was_reused():
            pids.add(self._leader.pid)
        pids = _with_descendants(pids, candidates)

        members = {}
        for pid, stat in candidates.items():
            # Zombies do not count: a container's init may be slow to reap them, or never do it.
            if pid in pids and not stat.has_ended:
                members[ProcessId(pid, stat.started)] = stat
        self._seen.update(members)
        return members

    def _started_since_leader(self) -> dict[int, Stat]:
        began = int(self._leader.started or 0)
        processes = all_processes()
        processes.pop(os.getpid(), None)
        return {pid: stat for pid, stat in processes.items() if int(stat.started) >= began}

    def _is_known(self, pid: int, stat: Stat) -> bool:
        """Return whether the process was a member before, or has the command's mark in its environment."""
        if ProcessId(pid, stat.started) in self._seen:
            return True
        if stat.is_in_disk_wait:
            return False

        try:
            variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
        except OSError:
            return False
        return f"{MARK_VARIABLE}={self.mark}".encode() in variables


def _with_descendants(pids: set[int], processes: dict[int, Stat]) -> set[int]:
    """Add every process that descends from one of these, or is in a session that one of them leads."""
    while True:
        children = {pid for pid, stat in processes.items() if stat.parent in pids or stat.session in pids}
        if children.issubset(pids):
            return pids
        pids = pids | children
