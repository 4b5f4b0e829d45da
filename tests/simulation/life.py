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
        self.world = world = World(chance, plain_setup(chance, **given), faults)
        with search.quiet_log() as log:
            log.world = world
            world.play()
        events = [words for _, words in world.timeline]
        self.heard = [" ".join(words[2:]) for words in events if words[1:2] == ("tells the",) and words[2] != "marker"]
        self.ran = [words[1] for words in events if words[0] == "step"]
        self.sent = [words[2] for words in events if words[1:2] == ("sends",)]
        self.has_timed_out = any(words[0] == "timed out" for words in events)
