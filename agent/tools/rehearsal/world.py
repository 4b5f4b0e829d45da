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

_CONFIG_SECONDS = 10  # shorter than the agent waits for a reply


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
    metadata: object  # of whichever resource is asked for
    facts: Mapping[str, str]
    replies: Mapping[str, object]
    statements: Sequence[object] | None  # of the role's policy; None lets it do anything


class World:
    def __init__(self, aws: SimulatedAws, layout: Layout, warm_pool: str | None, *, has_later_life: bool) -> None:
        self.aws, self._layout, self._has_later_life = aws, layout, has_later_life
        self.stack = aws.add_stack()
        self.group = aws.add_group(warm_pool=warm_pool)
        self._metadata: object = None
        self._fitted = False
        self._fitting = threading.Lock()
        aws.on_call = self._before_answering

    def prepare(self, supplies: Supplies, faults: Sequence[str], *, executes: bool, stands_in: bool) -> None:
        aws, self._metadata = self.aws, supplies.metadata
        aws.instance.tags.update(supplies.tags)
        aws.instance.metadata.update(supplies.imds)
        self.stack.name = aws.instance.tags["aws:cloudformation:stack-name"]
        self.stack.resource = aws.instance.tags["aws:cloudformation:logical-id"]
        self.group.name = aws.instance.tags["aws:autoscaling:groupName"]
        for location, path in supplies.objects.items():
            aws.s3.put(*location, path.read_bytes())
        for values, secure in ((supplies.parameters, False), (supplies.secure_parameters, True)):
            for name, value in values.items():
                aws.parameters.put(name, value, secure)
        for name, value in supplies.secrets.items():
            aws.secrets.put(name, value)
        buckets = [location.bucket for location in supplies.objects]
        buckets += [path.name for path in supplies.folder.iterdir()] if supplies.folder else []
        aws.policy = None if supplies.statements is None else {"Statement": supplies.statements}
        rehearsal = Rehearsal(executes, aws.wait_handle(), list(aws.instance.tags), stands_in, buckets)
        rehearsal._replace(facts=supplies.facts, replies=supplies.replies, policy=aws.policy or {}).save(self._layout)
        for name in faults:
            FAULTS[name].apply(aws)

    def listening(self) -> Listening:
        request = Store(self._layout, LAUNCH).request()
        return request.listening if request else Listening()

    def fit(self) -> None:
        """The names come from what the agent stored, as only it can work out includes, expressions and flags."""
        with self._fitting, self.aws.timeline.lock:
            if self._fitted:
                return
            self._fitted, declared = True, self.listening()
            self._name_stack(declared.stack)
            self.stack.resource = declared.resource or self.stack.resource
            if declared.evidence:
                self.aws.s3.create(Location.parse(declared.evidence).bucket)
            hooks = _hooks(declared.hooks or ["bootstrap-launch"], "launch")
            if self._has_later_life:
                hooks += _hooks(declared.terminate_hooks or ["bootstrap-terminate"], "terminate")
            self.group.replace_hooks(hooks if declared.lifecycle else [])

    def save_evidence(self, folder: Path) -> None:
        bucket, prefix = Location.parse(self.listening().evidence).folder()
        folder.mkdir(parents=True, exist_ok=True)
        for key in self.aws.s3.keys(bucket) if bucket else ():
            if key.startswith(prefix) and self.aws.instance.id in key and ".." not in key.split("/"):
                path = folder / key[len(prefix) :].lstrip("/")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self.aws.s3.get(bucket, key))

    def _name_stack(self, name: str) -> None:
        if name.startswith("arn:"):
            self.stack.id = name
        elif name:
            self.stack.name = name

    def _before_answering(self, call: Call, moment: str) -> None:
        if moment == "before" and call.action == "DescribeStackResource" and self._metadata is not None:
            self._name_stack(call.params.get("StackName", ""))
            self.stack.metadata[call.params.get("LogicalResourceId", "")] = self._metadata
        if moment == "before" and call.action in ("DescribeLifecycleHooks", "SignalResource", "PutObject"):
            patience = time.monotonic() + _CONFIG_SECONDS
            while not (self._fitted or self._config_was_read()):
                if time.monotonic() > patience:
                    raise ConnectionError  # the agent asks again
                time.sleep(0.02)
            self.fit()

    def _config_was_read(self) -> bool:
        record = Store(self._layout, LAUNCH).peek() or Store(self._layout, RERUN).peek()
        return bool(record and (record.planned or record.state != RUNNING))


def _hooks(patterns: Sequence[str], transition: str) -> list[Hook]:
    names = dict.fromkeys(map(_name_matching, patterns))
    return [Hook(name, transition) for name in names if not is_codedeploys(name)]


def _name_matching(glob: str) -> str:
    name = re.sub(r"\[([^!])[^]]*\]", r"\1", re.sub(r"\[![^]]+\]", "_", glob))
    return name.replace("*", "web").replace("?", "x")
