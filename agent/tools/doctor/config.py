"""Checks that a config is valid, and that this instance can read all of its inputs."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from agent.aws import parameters, s3
from agent.aws.connection import Aws
from agent.aws.s3_names import Object
from agent.config.scope import Scope
from agent.deadline import Deadline
from agent.engine.preparation import listening_of
from agent.errors import AgentError
from agent.host.layout import Layout
from agent.inputs.configs import read_config
from agent.inputs.names import Names
from agent.inputs.snapshot import PARALLEL_READS
from agent.inputs.survey import ABSENT, OBJECT, PARAMETER, PREFIX, SECRET, TAG, Input, Survey
from agent.inputs.versions import is_absent, version_of
from agent.state.request import Request
from agent.tools.doctor.findings import FAILED, OK, SKIPPED, WARNING, Finding

READ_SECONDS = 12
_SERVICES = {OBJECT: "s3", PREFIX: "s3", PARAMETER: "ssm", SECRET: "secretsmanager"}


class ConfigChecks:
    def __init__(self, request: Request, aws: Aws, deadline: Deadline) -> None:
        self.listening = request.listening
        self.has_drain = False
        self.services: set[str] = set()  # The config needs these services, beyond those of the listeners.
        self._request = request
        self._aws = aws
        self._deadline = deadline
        self._inputs: list[Input] = []

    def check_config(self, layout: Layout) -> Iterator[Finding]:
        """Also note the config's listeners, services and inputs, for the checks that follow."""
        source = self._request.source
        if not source and layout.default_config.exists():
            source = str(layout.default_config)
        if not source:
            fix = "name one: bootstrap-agent doctor CONFIG"
            yield Finding(SKIPPED, "none is known, so its inputs are not checked", fix)
            return
        if source.startswith("s3://"):
            self.services.add("s3")

        names = Names(Scope(self._aws, self._request.vars, self._deadline.at_most(READ_SECONDS)))
        config = read_config(source, names)
        signals = {key: value for key, value in config.plan.settings.items() if key in ("signals", "evidence")}
        self.listening = listening_of(signals, names).under(self._request.flags)
        self.has_drain = bool(config.plan.sections["on_terminate"])
        yield Finding(OK, f"{config.documents[''].name} is valid")

        survey = Survey(config, names)
        self._inputs = [item for item in survey.inputs if item.kind != TAG]
        self.services.update(_SERVICES[item.kind] for item in self._inputs if item.kind in _SERVICES)
        if self.listening.evidence:
            self.services.add("s3")
        for where, error in survey.gaps:
            state = SKIPPED if error.code == "input_unknown" else FAILED
            yield Finding(state, f"{where}: {error.message}", error.hint)

    def check_report(self) -> Iterator[Finding]:
        if not self.listening.report_only:
            return
        if self.listening.evidence:
            detail = "--report-only is on, so no listener is told and nothing is removed"
            yield Finding(WARNING, detail, "drop the flag once `fleet` shows no failure that you disagree with")
        else:
            detail = "--report-only is on, and its verdicts are not uploaded"
            yield Finding(WARNING, detail, "add --evidence s3://BUCKET/PREFIX/, for `fleet` to read")

    def check_inputs(self) -> Iterator[Finding]:
        read_deadline = self._deadline.at_most(READ_SECONDS)
        with ThreadPoolExecutor(PARALLEL_READS) as pool:
            yield from pool.map(lambda item: self._check_input(item, read_deadline), self._inputs)
        if self.listening.evidence:
            detail = f"writing to {self.listening.evidence} cannot be tried without doing it"
            yield Finding(SKIPPED, detail, "check that the role has s3:PutObject there")

    def _check_input(self, item: Input, deadline: Deadline) -> Finding:
        try:
            version = self._read_version(item, deadline)
        except AgentError as error:
            if not is_absent(item, error, self._aws, deadline):
                return Finding(FAILED, error.message, error.hint or "check its name, and the role's policy")
            version = ABSENT
        if version != ABSENT:
            return Finding(OK, f"{item.key} can be read")
        if item.optional:
            return Finding(OK, f"{item.key} is absent or hidden, and is optional")
        return Finding(WARNING, f"{item.key} does not exist", "create it, unless a step does or it has a default")

    def _read_version(self, item: Input, deadline: Deadline) -> str:
        """Values and objects are really read, and then dropped, as only that shows that the role may decrypt them."""
        if item.kind == OBJECT:
            return s3.try_reading(self._aws, Object.parse(item.name), deadline)
        if item.kind == PARAMETER:
            return parameters.read_parameter(self._aws, item.name, deadline).version
        if item.kind == SECRET:
            return parameters.read_secret(self._aws, item.name, deadline).version
        return version_of(item, self._aws, deadline)
