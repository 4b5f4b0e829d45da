"""One life that a test lays out by hand, and what came of it."""

import random

from . import search
from .faults import Fault
from .setup import plain_setup
from .world import World


def fault(kind, after, seconds=0, phase="launch"):
    return Fault(kind, phase, -1, after, seconds)


class Life:
    def __init__(self, seed, *faults, **given):
        chance = random.Random(seed)
        self.world = World(chance, plain_setup(chance, **given), faults)
        with search.quiet_log() as log:
            log.world = self.world
            self.world.play()

        self.heard = []  # Each is a listener and its news, such as "stack success".
        self.ran = []
        self.sent = []
        self.has_timed_out = False
        for _, event in self.world.timeline:
            self._read_event(*event)

    def _read_event(self, subject, verb=None, *rest):
        if subject == "step":
            self.ran.append(verb)
        elif subject == "timed out":
            self.has_timed_out = True
        elif verb == "tells the" and rest[0] != "marker":
            self.heard.append(" ".join(rest))
        elif verb == "sends":
            self.sent.append(rest[0])
