"""The AWS around a rehearsal: a group in a stack, which takes the names that the config declares."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from agent.aws.s3_names import Location
from agent.host.layout import Layout
from agent.promise.phases import LAUNCH, RERUN
from agent.promise.record import RUNNING
from agent.signals.discovery import is_codedeploys
from agent.state.request import Listening
from agent.state.store import Store
from agent.tools.rehearsal.settings import Rehearsal
from agent.tools.simulator import FAULTS, Call, Hook, SimulatedAws

# A call is held for this long while the agent reads its config. The agent itself waits longer for a reply.
_CONFIG_SECONDS = 10
_POLL_SECONDS = 0.02
_DEREGISTRATION_SECONDS = 1
# The answers to these calls depend on the names that the config declares.
_CALLS_THAT_NEED_NAMES = ("DescribeLifecycleHooks", "SignalResource", "PutObject")


@dataclass(frozen=True)
class Supplies:
    """What the flags put in AWS."""

    folder: Path | None
    objects: Mapping[Location, Path]
    tags: Mapping[str, str]
    imds: Mapping[str, str]
    parameters: Mapping[str, str]
    secure_parameters: Mapping[str, str]
    secrets: Mapping[str, str]
    metadata: object  # This is the Metadata of whichever resource is asked for.
    facts: Mapping[str, str]
    replies: Mapping[str, object]
    statements: Sequence[object] | None  # These make up the role's policy. None lets the role do anything.


class World:
    def __init__(self, aws: SimulatedAws, layout: Layout, warm_pool: str | None, *, has_later_life: bool) -> None:
        self.aws = aws
        self._layout = layout
        self._has_later_life = has_later_life
        self.stack = aws.add_stack()
        self.group = aws.add_group(warm_pool=warm_pool)
        self._metadata: object = None
        self._fails_check = False
        self._has_declared_names = False
        self._naming_lock = threading.Lock()
        aws.on_call = self._on_call

    def prepare(self, supplies: Supplies, faults: Sequence[str], *, executes: bool, stands_in: bool) -> None:
        self._supply(supplies)

        buckets = [location.bucket for location in supplies.objects]
        if supplies.folder:
            buckets += [path.name for path in supplies.folder.iterdir()]
        rehearsal = Rehearsal(
            executes=executes,
            wait_handle=self.aws.wait_handle(),
            tags=list(self.aws.instance.tags),
            stands_in=stands_in,
            buckets=buckets,
            facts=supplies.facts,
            replies=supplies.replies,
            policy=self.aws.policy or {},
        )
        rehearsal.save(self._layout)

        for name in faults:
            FAULTS[name].apply(self.aws)

    def add_balancer(self, *, fails_check: bool) -> None:
        first_state = "unhealthy" if fails_check else "healthy"
        self.aws.add_balancer(deregistration_delay=_DEREGISTRATION_SECONDS, first_state=first_state)
        self.group.add_peer()
        self._fails_check = fails_check

    def _supply(self, supplies: Supplies) -> None:
        aws = self.aws
        self._metadata = supplies.metadata
        aws.instance.tags.update(supplies.tags)
        aws.instance.metadata.update(supplies.imds)
        # A --tag may have renamed the stack or the group.
        self.stack.name = aws.instance.tags["aws:cloudformation:stack-name"]
        self.stack.resource = aws.instance.tags["aws:cloudformation:logical-id"]
        self.group.name = aws.instance.tags["aws:autoscaling:groupName"]

        for location, path in supplies.objects.items():
            aws.s3.put(location.bucket, location.key, path.read_bytes())
        for name, value in supplies.parameters.items():
            aws.parameters.put(name, value)
        for name, value in supplies.secure_parameters.items():
            aws.parameters.put(name, value, secure=True)
        for name, value in supplies.secrets.items():
            aws.secrets.put(name, value)
        if supplies.statements is not None:
            aws.policy = {"Statement": supplies.statements}

    def listening(self) -> Listening:
        request = Store(self._layout, LAUNCH).request()
        return request.listening if request else Listening()

    def take_declared_names(self) -> None:
        """Give the stack, the hooks and the evidence bucket the names that the config declares, once.

        The names come from what the agent stored, as only it can work out includes, expressions and flags.
        """
        with self._naming_lock, self.aws.timeline.lock:
            if self._has_declared_names:
                return
            self._has_declared_names = True

            declared = self.listening()
            self._name_stack(declared.stack)
            self.stack.resource = declared.resource or self.stack.resource
            if declared.evidence:
                self.aws.s3.create(Location.parse(declared.evidence).bucket)
            self.group.replace_hooks(self._declared_hooks(declared))

    def _declared_hooks(self, declared: Listening) -> list[Hook]:
        # A group gets its hook only once the verdicts count.
        if not declared.lifecycle or declared.report_only:
            return []
        hooks = _hooks_matching(declared.hooks or ["bootstrap-launch"], "launch")
        if self._has_later_life:
            hooks += _hooks_matching(declared.terminate_hooks or ["bootstrap-terminate"], "terminate")
        return hooks

    def save_evidence(self, folder: Path) -> None:
        bucket, prefix = Location.parse(self.listening().evidence).folder()
        folder.mkdir(parents=True, exist_ok=True)
        for key in self.aws.s3.keys(bucket):
            is_ours = key.startswith(prefix) and self.aws.instance.id in key
            leaves_folder = ".." in key.split("/")
            if is_ours and not leaves_folder:
                path = folder / key.removeprefix(prefix).lstrip("/")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self.aws.s3.get(bucket, key))

    def _name_stack(self, name: str) -> None:
        if name.startswith("arn:"):
            self.stack.id = name
        elif name:
            self.stack.name = name

    def _on_call(self, call: Call, moment: str) -> None:
        if moment == "before":
            self._before_answering(call)
            return

        # A group may take its health from the balancer. That spares a rehearsal the wait for the deadline.
        is_seen_to_fail = self._fails_check and call.action == "DescribeTargetHealth"
        if is_seen_to_fail and self.group.state == "InService":
            self.group.scale_in()

    def _before_answering(self, call: Call) -> None:
        if call.action == "DescribeStackResource" and self._metadata is not None:
            self._name_stack(call.params.get("StackName", ""))
            resource = call.params.get("LogicalResourceId", "")
            self.stack.metadata[resource] = self._metadata
        if call.action in _CALLS_THAT_NEED_NAMES:
            self._wait_for_config()
            self.take_declared_names()

    def _wait_for_config(self) -> None:
        give_up_at = time.monotonic() + _CONFIG_SECONDS
        while not self._has_declared_names and not self._config_was_read():
            if time.monotonic() > give_up_at:
                # This drops the call, and the agent makes it again.
                raise ConnectionError
            time.sleep(_POLL_SECONDS)

    def _config_was_read(self) -> bool:
        record = Store(self._layout, LAUNCH).peek() or Store(self._layout, RERUN).peek()
        if not record:
            return False
        return bool(record.planned) or record.state != RUNNING


def _hooks_matching(patterns: Sequence[str], transition: str) -> list[Hook]:
    unique_names = dict.fromkeys(_name_matching(pattern) for pattern in patterns)
    return [Hook(name, transition) for name in unique_names if not is_codedeploys(name)]


def _name_matching(glob: str) -> str:
    """Make up a name that the glob matches: [!abc] becomes _, and [abc] becomes a."""
    name = re.sub(r"\[![^]]+\]", "_", glob)
    name = re.sub(r"\[([^!])[^]]*\]", r"\1", name)
    return name.replace("*", "web").replace("?", "x")
