"""All the processes that one command started. `timeout` and `set -m` leave its group; `su` and daemons its session."""

from __future__ import annotations

import contextlib
import os
import signal
from pathlib import Path

from agent.host.identity import ProcessId, Stat, all_processes, read_word

# In a command's environment. It is the only trace of a process that has left the session and lost its parent.
MARK_VARIABLE = "BOOTSTRAP_AGENT_COMMAND"
_MOST_KILL_ROUNDS = 20


class ProcessTree:
    def __init__(self, leader: ProcessId) -> None:
        """`leader` began a session of its own. It may have ended since."""
        self._leader = leader
        self._seen = {leader}  # kept, as a child cannot be traced once its parent has gone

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
        """The newest first, as the others are mostly waiting for those. One that is stuck gives only its name."""
        members = sorted(self._members().items(), key=lambda member: (-int(member[1].started), -member[0].pid))
        lines = []
        for member, stat in members:
            with contextlib.suppress(OSError):
                text = read_word(f"/proc/{member.pid}/{'comm' if stat.state == 'D' else 'cmdline'}")
                lines += [text.rstrip("\0").split("\0")] if text else []
        return lines

    def is_busy(self) -> bool:
        return any(stat.state in "RD" for stat in self._members().values())

    def kill(self) -> None:
        killed: set[ProcessId] = set()
        for _ in range(_MOST_KILL_ROUNDS):  # one may fork between the look and the signal
            members = self._members()
            self._signal(members, signal.SIGKILL)
            if killed.issuperset(members):
                return
            killed.update(members)

    def _signal(self, members: dict[ProcessId, Stat], number: int) -> None:
        group = self._leader.pid
        with contextlib.suppress(OSError):
            if not self._pid_was_reused():
                os.killpg(group, number)
        for member, stat in members.items():
            if stat.group != group:  # a second TERM would cut short a trap's work
                with contextlib.suppress(OSError):
                    member.signal(number)

    def _pid_was_reused(self) -> bool:
        try:
            return ProcessId.of(self._leader.pid).started not in ("", self._leader.started)
        except OSError:
            return False

    def _members(self) -> dict[ProcessId, Stat]:
        """Zombies do not count: a container's init may be slow to reap them, or never do it."""
        try:
            everyone = all_processes()
        except OSError:  # out of files or memory: the group can still be signalled
            return {}
        began = int(self._leader.started or 0)
        others = {pid: stat for pid, stat in everyone.items() if int(stat.started) >= began and pid != os.getpid()}
        found = {pid for pid, stat in others.items() if self._is_known(pid, stat)}
        if not self._pid_was_reused():  # it cannot be while its session has a member
            found.add(self._leader.pid)
        while more := {pid for pid, stat in others.items() if stat.parent in found or stat.session in found} - found:
            found |= more
        members = {ProcessId(pid, s.started): s for pid, s in others.items() if pid in found and s.state not in "ZX"}
        self._seen.update(members)
        return members

    def _is_known(self, pid: int, stat: Stat) -> bool:
        if ProcessId(pid, stat.started) in self._seen:
            return True
        if stat.state == "D":  # reading its memory could hang, as on a dead NFS mount
            return False
        try:
            return f"{MARK_VARIABLE}={self.mark}".encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
        except OSError:
            return False
