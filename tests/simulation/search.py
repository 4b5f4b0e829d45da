"""Plays lives by name.

`17` is a seed, for an instance whose userdata is one plain `run`. `callers-17` is one with any way of calling `run`.
`endings-17` is one whose userdata reboots, powers off, or runs again on the way out of a warm pool.
`balanced-17` is one behind a load balancer, with any of those kinds of userdata.
`on_service:3:12:0` is a phase, two kinds of fault and a seed; `callers:3:12:0` has those faults around the calls,
and `endings:3:12:0` around the userdata's end.
"""

import contextlib
import itertools
import random
import sys
import traceback
from typing import NamedTuple

from agent import logs
from agent.run import guard, register, runner  # noqa: F401  (They load now, so that their log is replaced too.)

from .faults import BALANCER_SPELLS, KINDS, SECOND_RUN, SERVING, USERDATA_END, Fault, draw, draw_for_moment
from .judge import Broken
from .kernel import Spinning
from .setup import ACTS_FOR, Setup
from .world import World

PAIR_SEEDS = 2
CALLERS = "callers"
ENDINGS = "endings"
BALANCED = "balanced"
FAMILIES = ("", f"{CALLERS}-", f"{ENDINGS}-", f"{BALANCED}-")
LONG_DENIAL = 4000  # The agent gives up after an hour.


class Finding(NamedTuple):
    name: str
    invariant: int  # It is 0 for an error in the agent's code.
    report: str


class _Log:
    """Takes the place of the agent's log, which would cost more than all the rest."""

    world = None

    def _note(self, event, **fields):
        if event.endswith("_error") and fields.get("exc_info"):
            error = sys.exc_info()[1]
            if not isinstance(error, (OSError, RuntimeError)) and not hasattr(error, "code"):
                raise Bug from error
        self.world.timeline.append((self.world.kernel.now, ("  log:", event, fields)))

    debug = info = warning = error = _note


class Bug(BaseException):
    """The agent caught an error of its own making. It must not catch this too."""


def pairs(seeds=PAIR_SEEDS):
    """Every pair of faults, in every phase, with that many seeds."""
    kinds = itertools.combinations_with_replacement(range(len(KINDS)), 2)
    phases = (*ACTS_FOR, CALLERS, ENDINGS)
    return [f"{phase}:{a}:{b}:{seed}" for a, b in kinds for phase in phases for seed in range(seeds)]


def lives(first, count):
    return [f"{FAMILIES[seed % len(FAMILIES)]}{seed}" for seed in range(first, first + count)]


def world_of(name):
    world = _lone_world_of(name)
    # These draws have a source of their own, so that they change no other part of a life.
    world.add_peers(random.Random(f"the peers of {name}"))
    return world


def _lone_world_of(name):
    chance = random.Random(name)
    pair = [KINDS[int(number)] for number in name.split(":")[1:3]]
    if name.startswith(ENDINGS):
        if pair:
            return _endings_life(chance, pair)
        count = chance.choice((0, 0, 1, 1, 2, 3, 4))
        return _endings_life(chance, chance.choices(KINDS, k=count))
    if name.startswith(f"{CALLERS}:"):
        return _callers_pair(chance, pair)
    if name.startswith(CALLERS):
        return _callers_life(chance)
    if name.startswith(BALANCED):
        return _balanced_life(chance)
    if ":" in name:
        phase = name.partition(":")[0]
        setup = Setup(chance, phase)
        if phase == "register":
            setup.has_stack = True
            setup.add_balancer(chance)
        return World(chance, setup, [draw(chance, kind, phase) for kind in pair])
    setup = Setup(chance)
    phases = [chance.choice(setup.phases()) for _ in range(2)]  # There are few, so that faults meet.
    count = chance.choice((0, 1, 2, 2, 3, 3, 4, 6))
    return World(chance, setup, [draw(chance, chance.choice(KINDS), chance.choice(phases)) for _ in range(count)])


def _callers_pair(chance, kinds):
    setup = Setup(chance, "launch")
    setup.vary_callers(chance)
    return World(chance, setup, [_draw_around_calls(chance, setup, kind, "launch") for kind in kinds])


def _callers_life(chance):
    setup = Setup(chance)
    faults = []
    plot = chance.random()
    if plot < 0.1:
        setup.leave_to_hand(chance)
    else:
        setup.vary_callers(chance)
    if plot > 0.97:
        faults.append(Fault("cloudformation denies", "launch", 1, 0, LONG_DENIAL))
        setup.acts.insert(0, "send again")
        setup.starts_in_pool = False  # A second `run` sends the launch's verdict again, not that of `on_service`.
    elif plot > 0.87:
        faults.append(draw_for_moment(chance, "scale-in", SERVING))
        if plot > 0.94:
            setup.serve_unwatched()
    later_phase = chance.choice(setup.phases())
    for _ in range(chance.choice((0, 1, 2, 2, 3, 3, 4, 5))):
        phase = chance.choice(("launch", "launch", later_phase))
        faults.append(_draw_around_calls(chance, setup, chance.choice(KINDS), phase))
    return World(chance, setup, faults)


def _endings_life(chance, kinds):
    setup = Setup(chance)
    setup.vary_endings(chance)
    faults = []
    for kind in kinds:
        if chance.random() < 0.5:
            faults.append(draw_for_moment(chance, kind, USERDATA_END))
        else:
            faults.append(draw(chance, kind, chance.choice(setup.phases())))
    return World(chance, setup, faults)


def _balanced_life(chance):
    setup = Setup(chance)
    plot = chance.random()
    if plot < 0.2:
        setup.vary_callers(chance)
    elif plot < 0.3:
        setup.vary_endings(chance)
    setup.add_balancer(chance)

    count = chance.choice((0, 1, 2, 2, 3, 3, 4, 6))
    kinds = chance.choices((*KINDS, *BALANCER_SPELLS), k=count)
    return World(chance, setup, [draw(chance, kind, chance.choice(setup.phases())) for kind in kinds])


def _draw_around_calls(chance, setup, kind, phase):
    if setup.has_second_run and chance.random() < 0.5:
        return draw_for_moment(chance, kind, SECOND_RUN)
    return draw(chance, kind, phase)


@contextlib.contextmanager
def quiet_log():
    log = _Log()
    modules = [module for name, module in sys.modules.items() if name.startswith("agent.")]
    users = [module for module in modules if vars(module).get("log") is logs.log and module is not logs]
    for module in users:
        module.log = log
    try:
        yield log
    finally:
        for module in users:
            module.log = logs.log


def play(names, show=None):
    """Return what went wrong, and how many of these lives met all the faults that were planned for them."""
    findings = []
    complete = 0
    with quiet_log() as log:
        for name in names:
            world = world_of(name)
            log.world = world
            try:
                world.play()
            except Broken as broken:
                findings.append(Finding(name, broken.invariant, report(name, world, str(broken))))
            except (Exception, Bug, Spinning):
                findings.append(Finding(name, 0, report(name, world, traceback.format_exc())))
            if show:
                show(world)
            if not world.faults.waiting:
                complete += 1
    return findings, complete


def timeline(world, *, with_log):
    lines = [f"{at:8.2f}  {' '.join(map(str, event))}" for at, event in world.timeline]
    return lines if with_log else [line for line in lines if "  log: " not in line]


def report(name, world, what):
    lines = timeline(world, with_log=False)
    return "\n".join([f"life {name} broke {what}", *lines[-30:], f"To replay it: make simulate REPLAY={name}"])
