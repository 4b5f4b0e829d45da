"""The group's load balancer, and the judge of what the stack hears behind one."""

from typing import NamedTuple

TARGET_GROUP = "arn:aws:elasticloadbalancing:region:1:targetgroup/web/1"
CLASSIC = "web"
SERVICES = ("elb", "elbv2")
# These two numbers are the manual's.
UNINSTALLED_SECONDS = 120
NO_ROUTE_SECONDS = 120
LONGEST_POLL = 16
DRAINING = ("draining", "Target.DeregistrationInProgress")
INITIAL = ("initial", "Elb.InitialHealthChecking")
HEALTHY = ("healthy", "")
UNHEALTHY = ("unhealthy", "Target.ResponseCodeMismatch")
NOT_IN_USE = ("unused", "Target.NotInUse")
_CLASSIC_WORDS = {
    DRAINING: ("InService", "Instance deregistration currently in progress."),
    INITIAL: ("OutOfService", "Instance registration is still in progress."),
    HEALTHY: ("InService", "N/A"),
    UNHEALTHY: ("OutOfService", "Instance has failed at least the UnhealthyThreshold number of health checks."),
}


class Balancing(NamedTuple):
    """What a seed makes of the balancer."""

    is_classic: bool = False
    is_in_use: bool = True
    first_check: float = 10  # The first answer comes this long after the registration.
    fails_for: float = 0  # The application fails the check for this long after the registration.
    others: tuple = (HEALTHY, HEALTHY)
    is_stack_waiting: bool = True
    delay: float = 0  # This is the deregistration delay.
    has_route: bool = True  # Without one, no connection to Elastic Load Balancing is ever made.


def draw_balancing(random):
    is_classic = random.random() < 0.2
    mostly_healthy = [(HEALTHY,), (HEALTHY, HEALTHY), (HEALTHY, UNHEALTHY), (HEALTHY, DRAINING, DRAINING, INITIAL)]
    mostly_not = [(), (INITIAL,), (UNHEALTHY, UNHEALTHY, HEALTHY)]
    return Balancing(
        is_classic=is_classic,
        is_in_use=is_classic or random.random() < 0.95,
        first_check=random.choice((1, 10, 30)),
        fails_for=random.choice((0, 0, 0, 50, float("inf"))),
        others=random.choice(mostly_healthy * 2 + mostly_not),
        is_stack_waiting=random.random() < 0.9,
        delay=random.choice((0, 8, 45, 100)),
    )


class Balancer:
    def __init__(self, world, group):
        self._world = world
        self._kernel = world.kernel
        self._group = group
        self._setup = world.setup.balancing
        self.left_at = None  # The agent took the instance out then.
        self._last_said = {}  # This maps each health to the last time that a reply gave it for the instance.

    def listing(self):
        """Return the keys by which the group's description names its balancer."""
        if not self._setup:
            return {}
        if self._setup.is_classic:
            return {"LoadBalancerNames": [CLASSIC]}
        return {"TargetGroupARNs": [TARGET_GROUP]}

    def health(self):
        """Return the instance's state and reason, or None if it is not registered."""
        group = self._group
        if self.left_at is not None:
            return DRAINING if self._kernel.now < self.left_at + self._setup.delay else None
        if group.is_deregistering:
            return DRAINING
        if group.state != "InService":
            return None

        age = self._kernel.now - group.since
        if age < self._setup.first_check:
            return INITIAL
        is_down = self._world.is_sick or self._world.host.state != "on"
        return UNHEALTHY if is_down or age < self._setup.fails_for else HEALTHY

    def describe_target_health(self, TargetGroupArn):
        descriptions = []
        for target, (state, reason) in self._targets().items():
            descriptions.append({"Target": {"Id": target}, "TargetHealth": {"State": state, "Reason": reason}})
        return {"TargetHealthDescriptions": descriptions}

    def describe_instance_health(self, LoadBalancerName):
        states = []
        for target, health in self._targets().items():
            state, description = _CLASSIC_WORDS[health]
            states.append({"InstanceId": target, "State": state, "Description": description})
        return {"InstanceStates": states}

    def describe_target_groups(self, TargetGroupArns):
        return {"TargetGroups": [{"LoadBalancerArns": ["arn:balancer"] if self._setup.is_in_use else []}]}

    def describe_target_group_attributes(self, TargetGroupArn):
        return {"Attributes": [{"Key": "deregistration_delay.timeout_seconds", "Value": str(self._setup.delay)}]}

    def describe_load_balancer_attributes(self, LoadBalancerName):
        return {"LoadBalancerAttributes": {"ConnectionDraining": {"Enabled": True, "Timeout": self._setup.delay}}}

    def deregister_targets(self, **_):
        self._world.note("the agent takes the instance out of the balancer")
        if self._world.spot_action != "terminate":
            self._world.judge.fail(3, "an instance left its balancer, though no Spot notice is to terminate it")
        if self.is_last_healthy() and self._has_said(HEALTHY, since=self._kernel.now - 1):
            self._world.judge.fail(3, "the last healthy target left its balancer")
        if self.left_at is None:
            self.left_at = self._kernel.now

    deregister_instances_from_load_balancer = deregister_targets

    def is_last_healthy(self):
        return self._setup.is_in_use and self.health() == HEALTHY and HEALTHY not in self._setup.others

    def has_others_to_serve(self):
        return bool(self._setup) and self._setup.is_in_use and HEALTHY in self._setup.others

    def seconds_to_let_go(self):
        return self._setup.delay if self._setup and self.health() else 0

    def _targets(self):
        targets = {f"i-other{number}": health for number, health in enumerate(self._setup.others)}
        own = self.health()
        if own:
            targets["i-1"] = own
        if not self._setup.is_in_use:
            return dict.fromkeys(targets, NOT_IN_USE)

        self._last_said[own] = self._kernel.now
        self._world.note("the balancer says", own[0] if own else "not registered")
        return targets

    def why_success_is_early(self, since):
        """Return "" if a stack may hear of a success that was stored at that time. The exceptions are the manual's."""
        setup = self._setup
        if not setup or not setup.is_in_use or self._has_said(HEALTHY, since):
            return ""
        if not setup.is_stack_waiting or self._world.faults.struck("autoscaling denies", "balancer denies"):
            return ""
        if self._has_been_long_uninstalled():
            return ""
        if not setup.has_route and self._kernel.now - since >= NO_ROUTE_SECONDS:
            return ""

        healthy = setup.others.count(HEALTHY)
        are_others_down = healthy == 0 or setup.others.count(UNHEALTHY) > healthy
        if are_others_down and self._has_said(UNHEALTHY, since):
            return ""
        return "the balancer has not called the instance healthy"

    def _has_been_long_uninstalled(self):
        spans = [(start, end) for kind, start, end in self._world.faults.spans if kind == "package away"]
        if not spans:
            return False
        return max(end for _, end in spans) - min(start for start, _ in spans) >= UNINSTALLED_SECONDS

    def _has_said(self, health, since):
        return self._last_said.get(health, -1) >= since

    def has_long_been_healthy(self):
        age = self._kernel.now - self._group.since
        settled_at = max(self._setup.first_check, self._setup.fails_for)
        return self.health() == HEALTHY and age > settled_at + LONGEST_POLL
