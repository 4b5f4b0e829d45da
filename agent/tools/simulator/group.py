"""The instance's life in an Auto Scaling group: its states, the hooks that hold it, and its place in the balancers."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from .balancer import Balancer
from .instance import Instance
from .timeline import Timeline

# Heartbeats can keep a hook open for this many of its timeouts, or for 48 hours if that is less.
_MOST_TIMEOUTS = 100
_LONGEST_WAIT_SECONDS = 48 * 3600


@dataclass(frozen=True)
class Hook:
    name: str
    transition: str = "launch"
    heartbeat_timeout: float = 300
    default_result: str = "ABANDON"

    def __post_init__(self) -> None:
        if self.transition not in ("launch", "terminate"):
            raise ValueError(f'a hook is for "launch" or "terminate", not {self.transition!r}')

    @property
    def global_timeout(self) -> float:
        return min(_MOST_TIMEOUTS * self.heartbeat_timeout, _LONGEST_WAIT_SECONDS)


@dataclass
class Peer:
    """Another instance of the group, on which no agent runs."""

    instance_id: str
    state: str = "InService"
    health_status: str = "Healthy"


@dataclass
class Fleet:
    """What is the same for every instance of a group."""

    members: list[Group | Peer] = field(default_factory=list)
    balancers: list[Balancer] = field(default_factory=list)
    desired_capacity: int | None = None  # Until this is set, it is the number of members.
    retains_abandoned: bool = False  # The instance lifecycle policy has TerminateHookAbandon: retain.


class Group:
    def __init__(
        self,
        timeline: Timeline,
        instance: Instance,
        name: str,
        hooks: Iterable[Hook],
        warm_pool: str | None,
        state: str | None,
    ) -> None:
        self.name = name
        self.hooks = list(hooks)
        self.tags: dict[str, str] = {}
        self.pool_state = warm_pool
        self.reuse = False
        self.grace_period = 300
        self.results: list[tuple[str, str]] = []
        self.heartbeats: list[str] = []
        self.health: list[str] = []
        self.waiting: dict[Hook, threading.Timer] = {}  # Each open hook has a timer for its timeout.
        self.entered = time.monotonic()  # This is when the present state began.
        self.fleet = Fleet(members=[self])
        self.registers_at_once = True  # If not, the instance stays in Pending:Proceed until `register`.
        self._timeline = timeline
        self._instance = instance

        self.target = f"Warmed:{warm_pool}" if warm_pool else "InService"
        self.state = "Warmed:Pending" if warm_pool else "Pending"
        if state is None:
            self.open_hooks()
        elif state not in ("Pending", "Warmed:Pending"):
            if ":Wait" in state or "Terminating" in state:
                raise ValueError(f"an instance cannot start in {state}: lead it there with the group's methods")
            self.state = state
            self.target = state

    @property
    def instance_id(self) -> str:
        return self._instance.id

    @property
    def health_status(self) -> str:
        return self.health[-1] if self.health else "Healthy"

    def add_peer(self, state: str = "InService", health_status: str = "Healthy") -> Peer:
        """A peer that is in service is a healthy target of each balancer."""
        with self._timeline.lock:
            peer = Peer(f"i-0fee{len(self.fleet.members):013x}", state, health_status)
            self.fleet.members.append(peer)
            if state == "InService":
                for balancer in self.fleet.balancers:
                    balancer.set_health(peer.instance_id, "healthy")
            return peer

    def attach(self, balancer: Balancer) -> None:
        self.fleet.balancers.append(balancer)
        for member in self.fleet.members:
            if member.state != "InService":
                continue
            if isinstance(member, Peer):
                balancer.set_health(member.instance_id, "healthy")
            else:
                balancer.register(member.instance_id)

    def join(self, other: Group) -> None:
        self.fleet = other.fleet
        self.fleet.members.append(self)
        self.grace_period = other.grace_period
        if self.state == "InService":
            self.register()

    def register(self) -> None:
        """By "How lifecycle hooks work" in the user guide, this comes after the launch hooks and before InService."""
        with self._timeline.lock:
            for balancer in self.fleet.balancers:
                balancer.register(self.instance_id)
            self._enter("InService")

    def open_hooks(self) -> None:
        with self._timeline.lock:
            if self.state.endswith("Pending"):
                self._wait_for("launch", self.state)

    def hold(self) -> None:
        """Go back to the moment before the launch hooks opened."""
        with self._timeline.lock:
            self._enter("Pending" if self.target == "InService" else "Warmed:Pending")

    def replace_hooks(self, hooks: Iterable[Hook]) -> None:
        """Change the hooks, as if the group had had these all along."""
        with self._timeline.lock:
            self.hooks = list(hooks)
            if self.waiting:
                open_hooks = list(self.waiting)
                self._wait_for(open_hooks[0].transition, self.state.removesuffix(":Wait"))

    def leave_warm_pool(self) -> None:
        with self._timeline.lock:
            self.target = "InService"
            self._wait_for("launch", "Pending")

    def scale_in(self, to_warm_pool: bool = False) -> None:
        with self._timeline.lock:
            if to_warm_pool:
                self.reuse = True
                self.pool_state = self.pool_state or "Stopped"
                self.target = f"Warmed:{self.pool_state}"
                self._leave("Warmed:Pending")
            else:
                self.target = self._with_pool_prefix("Terminated")
                self._leave(self._with_pool_prefix("Terminating"))

    def heartbeat(self, hook: Hook) -> None:
        self.heartbeats.append(hook.name)
        self._timeline.note("lifecycle", f"heartbeat for {hook.name}")
        self.waiting[hook].cancel()
        self._start_timer(hook)

    def complete(self, hook: Hook, result: str) -> None:
        self.results.append((hook.name, result))
        self._close(hook, result, f"{result} for {hook.name}")

    def _close(self, hook: Hook, result: str, text: str) -> None:
        self._timeline.note("lifecycle", text)
        self.waiting.pop(hook).cancel()
        if result == "CONTINUE":
            if not self.waiting:
                self._proceed()
        elif hook.transition == "launch":
            # A guess: the group does not wait for the other launch hooks.
            self.scale_in()
        elif self.fleet.retains_abandoned:
            # This is from "Manage retained instances" in the user guide. That IMDS's target stays as it is is a guess.
            self._enter(self.state.replace(":Wait", ":Retained"))
        else:
            self.target = self._with_pool_prefix("Terminated")
            self._proceed()

    def _leave(self, state: str) -> None:
        """By "How lifecycle hooks work", the instance is deregistered and drained before the termination hooks open."""
        draining = [balancer for balancer in self.fleet.balancers if self.instance_id in balancer.targets]
        if not draining:
            self._wait_for("terminate", state)
            return

        def when_gone(balancer: Balancer) -> None:
            draining.remove(balancer)
            if not draining and self.state == state:
                self._wait_for("terminate", state)

        self._enter(state)
        for balancer in draining.copy():
            balancer.deregister(self.instance_id, partial(when_gone, balancer))

    def _with_pool_prefix(self, state: str) -> str:
        is_in_pool = self.state.startswith("Warmed:")
        return f"Warmed:{state}" if is_in_pool else state

    def _wait_for(self, transition: str, state: str) -> None:
        hooks = [hook for hook in self.hooks if hook.transition == transition]
        if hooks:
            self._enter(f"{state}:Wait")
            for hook in hooks:
                self._start_timer(hook)
        else:
            self._proceed()

    def _proceed(self) -> None:
        if self.target != "InService":
            # An instance that can still make calls has not reached Terminated.
            self._enter(self.target.replace("Terminated", "Terminating:Proceed"))
        elif self.registers_at_once:
            self.register()
        else:
            self._enter("Pending:Proceed")

    def _enter(self, state: str) -> None:
        for timer in self.waiting.values():
            timer.cancel()
        self.waiting.clear()
        self.state = state
        self.entered = time.monotonic()
        self._timeline.note("group", f"the instance is {state}")

    def _start_timer(self, hook: Hook) -> None:
        def time_out() -> None:
            self._close(hook, hook.default_result, f"{hook.name} timed out, so {hook.default_result}")

        seconds_left = self.entered + hook.global_timeout - time.monotonic()
        self.waiting[hook] = self._timeline.later(min(hook.heartbeat_timeout, seconds_left), time_out)
