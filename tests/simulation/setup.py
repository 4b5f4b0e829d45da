"""What a seed makes of an instance: its config, its group and stack, and what is to befall it."""

from agent.state.request import Listening

from .balancer import draw_balancing
from .engine import HEALTH_GATE, Step
from .group import LAUNCH, OTHER, TERMINATION
from .peers import NO_CAPACITY, SHARED_OUTAGE
from .userdata import ENDS_WELL, HANGS, Userdata, draw_endings, draw_userdata

# What must befall an instance for it to reach each phase.
ACTS_FOR = {
    "launch": (),
    "on_boot": ("reboot",),
    "on_service": (),
    "on_terminate": ("scale in",),
    "register": (),
    "release": ("spot", "scale in"),
    "health": ("sicken",),
}
PASSING_ACTS = ("reboot", "standby", "pool", "spot stop", "blip")
LAST_ACTS = ("scale in", "spot", "sicken", "replace root")
PLAIN = {
    "has_group": True,
    "has_stack": True,
    "tags_in_imds": True,
    "starts_in_pool": False,
    "replaces_root": False,
    "standby_opens_hook": False,
    "is_invalid": False,
    "spot_time_moves": False,
    "target_lag": 0,
    "listing_lag": 0,
    "tag_lag": 0,
    "hooks": [LAUNCH],
    "hook_timeout": 300,
    "default_result": "ABANDON",
    "pool": "",
    "health": None,
    "acts": [],
    "deadline": 1800,
}


class Setup:
    """With `phase`, the life is one that reaches that phase unless a fault prevents it."""

    def __init__(self, random, phase=None):
        # The order of the draws is fixed: a change would turn each seed into another life.
        may_fail = phase in (None, "launch")
        self._draw_group(random, phase, may_fail)
        self._draw_steps(random, phase, may_fail)
        self._draw_settings(random, may_fail)
        self.acts = list(ACTS_FOR[phase]) if phase else _draw_acts(random)
        self.spot_time_moves = _chance(random, 0.3)
        self.dying_seconds = 2  # This long passes from the last hook of a termination until the instance is gone.
        self.userdata = Userdata()
        self.balancing = None
        self.retains = False  # The group's lifecycle policy retains an instance whose termination hook is abandoned.
        self.failing_check_seconds = 0.2
        self.peers = 0  # The group has this many other instances.
        self.fleet_trouble = ""
        self.fleet_trouble_seconds = 0
        self.visit_after = None  # After this many seconds a person calls `run`, whatever is going on.

    def _draw_group(self, random, phase, may_fail):
        self.has_group = not may_fail or _chance(random, 0.9)
        self.has_stack = _chance(random, 0.8)
        self.tags_in_imds = _chance(random, 0.6)

        self.hooks = []
        for name, share in ((LAUNCH, 0.85), (TERMINATION, 0.7), (OTHER, 0.15)):
            if _chance(random, share):
                self.hooks.append(name)
        self.hook_timeout = random.choice((30, 300, 3600))
        self.default_result = "ABANDON" if _chance(random, 0.7) else "CONTINUE"
        self.other_hook_seconds = random.choice((5, 70))

        needs_pool = phase == "on_service"
        self.pool = ""
        if needs_pool or _chance(random, 0.4):
            self.pool = random.choice(("Stopped", "Running", "Hibernated"))
        self.starts_in_pool = False
        if self.has_group and self.pool:
            self.starts_in_pool = needs_pool or _chance(random, 0.4)
        self.replaces_root = not self.starts_in_pool and _chance(random, 0.1)
        self.standby_opens_hook = False

        # The group shows in IMDS or in its own listing from the start; the other, and the tags, may be late.
        self.target_lag, self.listing_lag = random.choice(((0, 0), (0, 0), (8, 0), (0, 8)))
        self.tag_lag = random.choice((0, 0, 0, 6))

    def _draw_steps(self, random, phase, may_fail):
        may_fail_to_serve = may_fail or phase == "on_service"
        self.steps = {
            "steps": _draw_section(random, "steps", phase, most=3, failing=0.12 if may_fail else 0),
            "on_service": _draw_section(random, "on_service", phase, most=1, failing=0.15 if may_fail_to_serve else 0),
            "on_boot": _draw_section(random, "on_boot", phase, most=1, failing=0.1),
            "on_terminate": _draw_section(random, "on_terminate", phase, most=1, failing=0.2),
        }
        if phase == "release" and not self.steps["on_terminate"]:
            self.steps["on_terminate"] = [Step("on_terminate 0", 1)]

        self.health = None
        self.serving = list(self.steps["on_service"])
        if phase == "health" or _chance(random, 0.3):
            self.health = {"every": 6, "failures": 3, "deadline": 200}
            self.serving.append(Step(HEALTH_GATE, 0.1, repeatable=True))

    def _draw_settings(self, random, may_fail):
        self.is_invalid = may_fail and _chance(random, 0.02)
        self.deadline = random.choice((200, 1800))
        self.listening = Listening(
            wait_handle="https://handle" if _chance(random, 0.2) else "",
            evidence="s3://logs/" if _chance(random, 0.4) else "",
            on_failure=random.choice(("unhealthy",) * 8 + ("keep", "poweroff")),
        )
        # A health check brings a watcher, without which a hook that opens after standby goes unseen.
        if self.health:
            self.standby_opens_hook = _chance(random, 0.5)

    def vary_callers(self, random):
        """In place of one plain `run`, any of the ways to call it."""
        self.userdata = draw_userdata(random, self.has_stack)
        if self.userdata.ending == HANGS:
            self.deadline = 200  # The judge does not wait for a longer one.
        if random.random() < 0.15:
            self.visit_after = random.choice((5, 15, 60)) * random.random()
        if random.random() < 0.15:
            self.acts.insert(random.randint(0, len(self.acts)), "run by hand")

    def vary_endings(self, random):
        """Userdata that the launch awaits, and that takes the host down or runs again after a stay in the pool."""
        while not self.userdata.is_awaited or self.userdata.contradicts_itself:
            self.userdata = draw_userdata(random, self.has_stack)
        self.userdata = draw_endings(random, self.userdata)
        if self.userdata.ending_after_pool == HANGS:
            self.deadline = 200
        if self.userdata.runs_at_every_boot and self.has_group:
            self.pool = "Stopped"
            self.replaces_root = False
            self.starts_in_pool = random.random() < 0.7
            if not self.starts_in_pool:
                self.acts.insert(0, "pool")
        elif random.random() < 0.3:
            self._make_batch_job()

    def add_balancer(self, random):
        if not self.has_group:
            return
        self.balancing = draw_balancing(random)
        self.retains = _chance(random, 0.3)
        if self.balancing.fails_for > self.deadline:
            self.deadline = 200  # The judge does not wait for a longer one.

    def add_peers(self, random):
        """Other instances, and what may be wrong with them when this one falls sick."""
        if not self.health or not self.has_group:
            return
        self.peers = random.choice((0, 1, 2, 2, 3, 5, 8))
        if self.peers:
            self.fleet_trouble = random.choice(("", SHARED_OUTAGE, SHARED_OUTAGE, NO_CAPACITY))
            self.fleet_trouble_seconds = random.choice((40, 150))

    def _make_batch_job(self):
        self.has_group = False
        self.starts_in_pool = False
        self.steps = {section: [] for section in self.steps}
        self.serving = []
        self.health = None

    def serve_unwatched(self):
        """A long `on_service`, and no need of a watcher. So only the runner can see a scale-in that comes meanwhile."""
        self.hooks = [hook for hook in self.hooks if hook != TERMINATION]
        self.pool = ""
        self.starts_in_pool = False
        self.standby_opens_hook = False
        self.health = None
        self.dying_seconds = 60  # It takes this long while a load balancer drains it.
        self.steps["steps"] = []
        self.steps["on_terminate"] = []
        self.steps["on_service"] = [Step("on_service 0", 35)]
        self.serving = self.steps["on_service"]

    def leave_to_hand(self, random):
        """The instance enters service without the agent. Later, someone tries a config on it that may well fail."""
        is_old = random.random() < 0.3
        self.userdata = Userdata(calls=(), ending=HANGS if is_old else ENDS_WELL)
        self.hooks = [hook for hook in self.hooks if hook != LAUNCH]
        self.starts_in_pool = False
        self.steps["steps"].append(Step("by hand", 2, fails=random.random() < 0.6))
        self.acts.insert(0, "run by hand")
        if is_old:
            self.acts.insert(0, "wait an hour")

    @property
    def has_second_run(self):
        userdata = self.userdata
        by_hand = self.acts.count("run by hand") + self.acts.count("send again") + (self.visit_after is not None)
        return len(userdata.calls) + userdata.has_image_flag + by_hand > 1

    def phases(self):
        """List the phases that the life may reach."""
        phase_of_act = {"reboot": "on_boot", "pool": "on_service", "sicken": "health", "blip": "health"}
        phases = ["launch"]
        phases += [phase_of_act.get(act, "on_terminate") for act in self.acts]
        if self.balancing:
            phases += ["register"] * 2
        if self.starts_in_pool:
            phases.append("on_service")
        if "pool" in self.acts:
            phases.append("on_terminate")
        return phases

    def __str__(self):
        return "\n".join(f"  {key}: {value}" for key, value in vars(self).items())


def _chance(random, share):
    return random.random() < share


def _draw_section(random, section, phase, most, failing):
    """The section that the life is aimed at has at least one step. `failing` is the share of steps that fail."""
    least = 1 if section == phase else 0
    steps = []
    for number in range(random.randint(least, most)):
        step = Step(
            name=f"{section} {number}",
            seconds=random.choice((0.1, 0.1, 2, 9, 35)),
            fails=_chance(random, failing),
            repeatable=_chance(random, 0.3),
            retries=1 if _chance(random, 0.4) else 0,
        )
        steps.append(step)
    return steps


def _draw_acts(random):
    count = random.choice((0, 0, 1, 1, 2))
    acts = [random.choice(PASSING_ACTS) for _ in range(count)]
    last_act = random.choice(LAST_ACTS)
    if _chance(random, 0.6):
        acts.append(last_act)
    return acts


def plain_setup(chance, steps=(), on_service=(), on_boot=(), on_terminate=(), on_failure="unhealthy", **given):
    """A group with a launch hook, in a stack, and nothing else but what is given."""
    setup = Setup(chance)
    vars(setup).update({**PLAIN, **given})
    setup.steps = {
        "steps": [*steps],
        "on_service": [*on_service],
        "on_terminate": [*on_terminate],
        "on_boot": [*on_boot],
    }
    setup.serving = [*on_service]
    setup.listening = setup.listening._replace(wait_handle="", evidence="", on_failure=on_failure)
    return setup
