"""Plays the parts of Auto Scaling, Elastic Load Balancing and CloudFormation, with HAProxy carrying the requests.

Whatever takes time on AWS ends here on a condition, and not after a guessed time:

- A new server is slow to warm up. It stays cold until its agent is seen to wait, or else until the update is over.
- An instance that leaves has a slow request open, which lasts until its agent is seen to wait or stops the server.
- The deregistration delay ends when the last open request does.
"""

import json

from agent.tools.simulator import Hook, SimulatedAws
from agent.tools.simulator.balancer import Health
from harness import until
from harness.balanced.haproxy import Haproxy
from harness.balanced.instance import Instance
from harness.balanced.load import Load

SIZE = 3
HOOKS = [Hook("bootstrap-launch", "launch", 3600), Hook("bootstrap-drain", "terminate", 3600)]
PATIENCE_SECONDS = 300
# This many requests go round the servers several times.
SEVERAL_ROUNDS = 20


class Fleet:
    def __init__(self, directory, cleanup):
        self.instances = []
        self._directory = directory
        self._cleanup = cleanup
        self._by_id = {}

        # This holds what the instances share, and is none of them.
        self._account = cleanup.enter_context(SimulatedAws())
        self._account.add_stack()
        self._account.add_group(hooks=HOOKS).fleet.members.clear()
        self._account.group.fleet.desired_capacity = SIZE
        self._balancer = self._account.add_balancer(deregistration_delay=3600)
        self._balancer.on_change = self._tell_proxy

        self._proxy = cleanup.enter_context(Haproxy())
        self.load = Load(self._proxy.port)
        cleanup.callback(self.load.stop)

    def create(self, config):
        """Launch the first instances, in the role that `policy` prints, and put them under load."""
        first = [self._new_instance() for _ in range(SIZE)]
        printed = first[0].host.agent("policy", first[0].host.config(config), "--spot-balancer", "web")
        assert printed.code == 0, printed.output
        self._account.policy = json.loads(printed.stdout)

        for instance in first:
            self._launch(instance, config)
        self._wait(lambda: all(instance.signals and self._is_healthy(instance) for instance in first))
        self._account.stack.status = "UPDATE_IN_PROGRESS"
        self.load.start()

    def roll(self, config):
        """Replace the instances one by one, as AutoScalingRollingUpdate does with MinInstancesInService at the size.

        Return the new instance that failed, which the rollback has removed, or None.
        """
        for old in self.instances.copy():
            new = self._launch_and_hear(config)
            if new.signals != ["SUCCESS"]:
                self._roll_back(new)
                return new
            self.scale_in(old)

        for instance in self.instances:
            instance.cold.unlink(missing_ok=True)
        self._wait(lambda: all(map(self._is_healthy, self.instances)))
        return None

    def scale_in(self, instance):
        self._open_slow_request(instance)
        has_waited = instance.expect_calls("DescribeAutoScalingInstances", 2)
        instance.aws.group.scale_in()
        self._end_slow_request(instance, has_waited)
        self._wait(lambda: instance.aws.group.state == "Terminating:Proceed")
        self._terminate(instance)

    def interrupt(self, instance):
        """Give a Spot notice. The group does nothing about it, and EC2 takes the instance however things stand."""
        self._open_slow_request(instance)
        # The agent asks once before it leaves the balancer.
        has_waited = instance.expect_calls("DescribeTargetHealth", 3)
        instance.aws.instance.spot_notice()
        self._end_slow_request(instance, has_waited)
        self._wait(instance.has_drained)
        self._terminate(instance)

    def serving(self):
        """Return who answers the clients now, as "INSTANCE RELEASE", once all that are in the group have."""
        start = len(self.load.answers)

        def heard():
            return {answer.text for answer in self.load.answers[start:] if answer.status == 200}

        self._wait_for_requests()
        self._wait(lambda: len(heard()) >= len(self.instances))
        return heard()

    def _new_instance(self):
        instance_id = f"i-{len(self._by_id) + 1:017x}"
        instance = Instance(instance_id, self._directory / instance_id, self._cleanup)
        self._by_id[instance_id] = instance
        return instance

    def _launch(self, instance, config):
        instance.aws.join(self._account, instance.id)
        instance.host.start(config)
        self.instances.append(instance)

    def _launch_and_hear(self, config):
        new = self._new_instance()
        new.cold.touch()
        has_waited = new.expect_calls("DescribeTargetHealth", 2)
        self._launch(new, config)

        self._wait(lambda: new.signals or has_waited())
        if not new.signals:
            new.cold.unlink()
        self._wait(lambda: new.signals)
        return new

    def _roll_back(self, failed):
        failed.aws.stack.status = "UPDATE_ROLLBACK_IN_PROGRESS"
        # If the launch itself failed, the group is already terminating the instance.
        self._wait(lambda: failed.aws.group.results)
        if failed.aws.group.state == "InService":
            failed.aws.group.scale_in()
        self._wait(lambda: failed.id not in self._balancer.targets)
        self._terminate(failed)

    def _open_slow_request(self, instance):
        instance.hold.touch()
        self._wait(instance.holding.exists)

    def _end_slow_request(self, instance, has_waited):
        instance.host.nudge_watcher()
        self._wait(lambda: has_waited() or instance.stopped.exists())
        self._wait_for_requests()
        instance.hold.unlink()

    def _terminate(self, instance):
        instance.host.kill_everything()
        self.instances.remove(instance)
        with self._account.timeline.lock:
            instance.aws.group.fleet.members.remove(instance.aws.group)
        # If the proxy still sends to the instance, this shows it.
        self._wait_for_requests()

    def _is_healthy(self, instance):
        return self._balancer.health_of(instance.id).state == "healthy"

    def _wait_for_requests(self):
        enough = len(self.load.answers) + SEVERAL_ROUNDS
        self._wait(lambda: len(self.load.answers) >= enough)

    def _wait(self, condition):
        def follow_proxy_and_test():
            self._follow_proxy()
            return condition()

        until(follow_proxy_and_test, PATIENCE_SECONDS)

    def _tell_proxy(self, target):
        health = self._balancer.targets.get(target)
        if health is None:
            self._proxy.remove(target)
        elif health.state == "initial":
            self._proxy.add(target, self._by_id[target].port)
        elif health.state == "draining":
            self._proxy.drain(target)

    def _follow_proxy(self):
        """Have the simulated balancer report what HAProxy sees."""
        with self._account.timeline.lock:
            servers = self._proxy.servers()
            for target, health in self._balancer.targets.copy().items():
                server = servers[target]
                if health.state == "draining":
                    if server["scur"] == "0":
                        self._balancer.finish_draining(target)
                    continue
                seen = _health_of(server)
                if seen and seen != health:
                    self._balancer.set_health(target, seen.state, seen.reason)


def _health_of(server):
    """Translate HAProxy's statistics. There is no answer while the first checks are under way."""
    last_check = server["check_status"].removeprefix("* ")
    if server["status"].startswith("UP"):
        return Health.of("healthy")
    if last_check == "L7STS":
        return Health.of("unhealthy", "Target.ResponseCodeMismatch")
    if last_check == "L4CON":
        return Health.of("unhealthy", "Target.FailedHealthChecks")
    return None
