"""What a seed makes of an instance: its config, its group and stack, and what is to befall it."""

from agent.state.request import Listening

from .engine import HEALTH_GATE, Step
from .group import LAUNCH, OTHER, TERMINATION
from .userdata import ENDS_WELL, HANGS, Userdata, draw_endings, draw_userdata

# What must befall an instance for it to reach each phase.
ACTS_FOR = {
    "launch": (),
    "on_boot": ("reboot",),
    "on_service": (),
    "on_terminate": ("scale in",),
    "release": ("spot", "scale in"),
    "health": ("sicken",),
}
PASSING_ACTS = ("reboot", "standby", "pool", "spot stop", "blip")
LAST_ACTS = ("scale in", "spot", "sicken", "replace root")
PLAIN = {
    **dict.fromkeys(("has_group", "has_stack", "tags_in_imds"), True),
    **dict.fromkeys(("starts_in_pool", "replaces_root", "standby_opens_hook", "is_invalid", "spot_time_moves"), False),
    **dict.fromkeys(("target_lag", "listing_lag", "tag_lag"), 0),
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
        def chance(share):
            return random.random() < share

        def steps(section, most, failing):
            return [
                Step(f"{section} {n}", random.choice((0.1, 0.1, 2, 9, 35)), chance(failing), chance(0.3), chance(0.4))
                for n in range(random.randint(section == phase, most))
            ]

        may_fail = phase in (None, "launch")
        self.has_group = not may_fail or chance(0.9)
        self.has_stack, self.tags_in_imds = chance(0.8), chance(0.6)
        self.hooks = [name for name, share in ((LAUNCH, 0.85), (TERMINATION, 0.7), (OTHER, 0.15)) if chance(share)]
        self.hook_timeout, self.default_result = (
            random.choice((30, 300, 3600)),
            "ABANDON" if chance(0.7) else "CONTINUE",
        )
        self.other_hook_seconds = random.choice((5, 70))
        self.pool = random.choice(("Stopped", "Running", "Hibernated")) if phase == "on_service" or chance(0.4) else ""
        self.starts_in_pool = self.has_group and bool(self.pool) and (phase == "on_service" or chance(0.4))
        self.replaces_root = not self.starts_in_pool and chance(0.1)
        self.standby_opens_hook = False
        # The group shows in IMDS or in its own listing from the start; the other, and the tags, may be late.
        self.target_lag, self.listing_lag = random.choice(((0, 0), (0, 0), (8, 0), (0, 8)))
        self.tag_lag = random.choice((0, 0, 0, 6))

        self.steps = {
            "steps": steps("steps", 3, 0.12 * may_fail),
            "on_service": steps("on_service", 1, 0.15 * (phase in (None, "launch", "on_service"))),
            "on_boot": steps("on_boot", 1, 0.1),
            "on_terminate": steps("on_terminate", 1, 0.2) or [Step("on_terminate 0", 1)] * (phase == "release"),
        }
        self.health = {"every": 6, "failures": 3} if phase == "health" or chance(0.3) else None
        self.serving = self.steps["on_service"] + [Step(HEALTH_GATE, 0.1, repeatable=True)] * bool(self.health)
        self.is_invalid = may_fail and chance(0.02)
        self.deadline = random.choice((200, 1800))
        self.listening = Listening(
            wait_handle="https://handle" if chance(0.2) else "",
            evidence="s3://logs/" if chance(0.4) else "",
            on_failure=random.choice(("unhealthy",) * 8 + ("keep", "poweroff")),
        )
        if self.health:  # so that there is a watcher, without which a hook that opens after standby goes unseen
            self.standby_opens_hook = chance(0.5)

        if phase:
            self.acts = list(ACTS_FOR[phase])
        else:
            self.acts = [random.choice(PASSING_ACTS) for _ in range(random.choice((0, 0, 1, 1, 2)))]
            self.acts += [random.choice(LAST_ACTS)] * chance(0.6)
        self.spot_time_moves = chance(0.3)
        self.dying_seconds = 2  # from the last hook of a termination until the instance is gone
        self.userdata = Userdata()
        self.visit_after = None  # the seconds after which a person calls `run`, whatever is going on

    def vary_callers(self, random):
        """In place of one plain `run`, any of the ways to call it."""
        self.userdata = draw_userdata(random, self.has_stack)
        if self.userdata.ending == HANGS:
            self.deadline = 200  # the judge does not wait for a longer one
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
        self.dying_seconds = 60  # as while a load balancer drains it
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
        self.acts = [*["wait an hour"] * is_old, "run by hand", *self.acts]

    @property
    def has_second_run(self):
        userdata = self.userdata
        by_hand = self.acts.count("run by hand") + self.acts.count("retell") + (self.visit_after is not None)
        return len(userdata.calls) + userdata.has_image_flag + by_hand > 1

    def phases(self):
        """Those that the life may reach."""
        later = {"reboot": "on_boot", "pool": "on_service", "sicken": "health", "blip": "health"}
        found = ["launch", *(later.get(act, "on_terminate") for act in self.acts)]
        return found + ["on_service"] * self.starts_in_pool + ["on_terminate"] * ("pool" in self.acts)

    def __str__(self):
        return "\n".join(f"  {key}: {value}" for key, value in vars(self).items())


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
