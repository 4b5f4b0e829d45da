"""The group's other instances. They stand in for agents, and use the shipped rules for taking turns."""

import math
from functools import partial

from agent.promise import turns
from agent.promise.group import state_of
from agent.promise.group_description import GroupDescription, Member

from .group import LAUNCH

OWN_ID = "i-1"
# What is wrong beyond this instance, when that falls sick.
SHARED_OUTAGE = "a shared dependency is down"
NO_CAPACITY = "a third of the group is gone, and cannot be replaced"
LAUNCH_SECONDS = 45  # A replacement that can start is in service after this.
FAILING_LAUNCH_SECONDS = 200
MOST_LAG = 3  # A description may show a mark this late.


class Peer:
    def __init__(self, name, state):
        self.id = name
        self.state = state
        self.shown_unhealthy_at = math.inf
        self.trials = None


class Peers:
    def __init__(self, world):
        self._world = world
        self._kernel = world.kernel
        self._setup = world.setup
        self._random = world.random
        self._own = Peer(OWN_ID, "InService")
        self._launched = 0
        self.desired_capacity = world.setup.peers + 1
        self.others = [self._new_peer("InService") for _ in range(world.setup.peers)]
        self.trouble = ""
        self.marked = []  # These are the ids of the instances that a health check has removed.

    def describe(self):
        """Return each instance's id, lifecycle state and health, as the group would list them now."""
        self._own.state = self._world.group.state
        now = self._kernel.now
        return [(peer.id, peer.state, now < peer.shown_unhealthy_at) for peer in (self._own, *self.others)]

    @property
    def missing(self):
        """The capacity that the group knows to be lost. This instance is lost only once it is marked."""
        counted = [peer for peer in self.others if peer.state == "InService" and peer.id not in self.marked]
        return self._setup.peers - len(counted) + (OWN_ID in self.marked)

    def begin_trouble(self):
        self.trouble = self._setup.fleet_trouble
        if not self.trouble:
            return
        self._world.note("in the group,", self.trouble)
        self._world.faults.expect_until(self._kernel.now + self._setup.fleet_trouble_seconds)
        self._kernel.later(self._setup.fleet_trouble_seconds, self._end_trouble)

        if self.trouble == NO_CAPACITY:
            for peer in self.others[: math.ceil(self.desired_capacity / 3)]:
                self._replace(peer)
            return
        health = self._setup.health
        for peer in self.others:
            seconds_to_report = health["every"] * (health["failures"] - self._random.random())
            self._kernel.later(seconds_to_report, partial(self._look, peer))

    def mark_own(self):
        self._note_mark(self._own)

    def _end_trouble(self):
        self._world.note("the group's trouble is over")
        self.trouble = ""

    def _look(self, peer):
        if self.trouble != SHARED_OUTAGE:
            return
        members = [Member(name, state_of(state), is_healthy) for name, state, is_healthy in self.describe()]
        group = GroupDescription(desired_capacity=self.desired_capacity, members=tuple(members))

        on_trial = []
        if LAUNCH not in self._setup.hooks:
            now = self._kernel.now
            peer.trials = turns.trial_ends(peer.trials, group, now + FAILING_LAUNCH_SECONDS + 1)
            on_trial = turns.still_on_trial(peer.trials, now)

        if turns.hold_of(group, peer.id, self._world.wall_time(), on_trial):
            self._kernel.later(self._random.uniform(2, 20), partial(self._look, peer))
        else:
            self._kernel.later(self._random.choice((0.1, 1, 9)), partial(self._mark, peer))

    def _mark(self, peer):
        self._world.note(peer.id, "marks itself")
        self._note_mark(peer)
        self._kernel.later(5, partial(self._replace, peer))

    def _note_mark(self, peer):
        if peer.id in self.marked:
            return
        self._world.judge.marked(peer.id, self.missing, self.desired_capacity)
        self.marked.append(peer.id)
        peer.shown_unhealthy_at = self._kernel.now
        if self.others:
            peer.shown_unhealthy_at += self._random.choice((0, MOST_LAG))

    def _replace(self, peer):
        self.others.remove(peer)
        replacement = self._new_peer("Pending:Wait" if LAUNCH in self._setup.hooks else "Pending")
        self.others.append(replacement)
        self._kernel.later(LAUNCH_SECONDS, partial(self._end_launch, replacement))

    def _end_launch(self, peer):
        if not self.trouble:
            peer.state = "InService"
            return
        # With no hook to hold it, the instance is in service while its launch waits in vain for the check to pass.
        if peer.state == "Pending" and self.trouble == SHARED_OUTAGE:
            peer.state = "InService"
        self._kernel.later(FAILING_LAUNCH_SECONDS - LAUNCH_SECONDS, partial(self._replace, peer))

    def _new_peer(self, state):
        self._launched += 1
        return Peer(f"i-peer{self._launched}", state)
