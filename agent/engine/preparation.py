"""From a request to what the runner needs: the plan, its listeners and its environment."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, TypeVar

from agent.config import settings as keys
from agent.config.loader import NO_CONFIG, Document, Loader
from agent.config.plan import Plan
from agent.config.scope import Evaluation, Scope
from agent.config.sources import beside, is_remote, is_stream, read_document
from agent.deadline import Deadline
from agent.engine.limits import Limits
from agent.errors import AgentError, Missing
from agent.logs import log
from agent.promise.phases import CFN_INIT, LAUNCH, RERUN
from agent.redaction import SECRETS
from agent.state.formats import DAMAGE
from agent.state.request import Init, Listening, Request, adopt_environment, agent_environment
from agent.state.run import Run, is_config_unplanned
from agent.state.store import Store, Unreadable
from agent.steps.options import DURATION, LINE, Expression, options_of

DRAIN_LOOKUP_SECONDS = 10
LOCAL_READ_SECONDS = 30
_ROOT = ""  # Among the documents, the key of the config itself. The others are its includes.

T = TypeVar("T")


def save_local_config(run: Run) -> None:
    """Store a local config for a detached runner, which has neither this process's stdin nor its open files."""
    source = run.request.config_source(run.machine.layout)
    if run.request.init or is_remote(source):
        return
    try:
        document = _read_local(source)
    except Missing:
        if run.request.after_cloud_init:  # cloud-init may yet write it.
            return
        raise
    run.save_private("config", {_ROOT: document})


def saved_plan(store: Store, request: Request) -> Plan:
    """Load a run's saved config, without applying any of its settings."""
    try:
        documents = {key: Document(*fields) for key, fields in store.private("config").items()}
        root = documents[_ROOT]
    except DAMAGE as error:
        raise Unreadable(store.directory / "config.json") from error

    def include(item: Any, parent: Document, _settings: Mapping[str, Any]) -> Document | None:
        return documents.get(_include_key(item, parent))

    return Loader(include, request.vars).load(root)


class Preparation:
    """`rehearse` overrides `read_include` and `own_environment`, to stay within its simulated AWS."""

    def __init__(self, run: Run, scope: Scope, limits: Limits) -> None:
        self.documents: dict[str, Document] = {}
        self.env: dict[str, str] = {}
        self.missing_env: dict[str, AgentError] = {}  # The variables that a drain goes on without.

        self._run = run
        self._aws = scope.aws
        self._scope = scope
        self._limits = limits
        self._layout = run.machine.layout
        self._deadline = limits.deadline
        # These were stored in an earlier boot, or by the launch that this one has replaced.
        self._earlier_listeners = Listening()

    @property
    def has_config(self) -> bool:
        return self.documents.get(_ROOT) != NO_CONFIG

    def lookup_deadline(self) -> Deadline:
        """The time for a setting's lookups."""
        if self._run.phase.best_effort:  # A drain cannot wait out an outage.
            return self._deadline.at_most(DRAIN_LOOKUP_SECONDS)
        return self._deadline

    def plan(self) -> Plan:
        """Read the config, or its saved copy. Its listeners are stored even if it proves invalid."""
        request = self._run.request
        self._earlier_listeners = request.declared
        if request.init:
            return self._plan_from_metadata(request.init)

        saved = self._saved_documents()
        self.documents = dict(saved)
        source = request.config_source(self._layout)
        if self._may_be_rewritten(source):
            self._read_again(source)
        if _ROOT not in self.documents:
            self.documents[_ROOT] = read_document(source, self._aws, self._deadline)

        loader = Loader(self._include, request.vars)
        try:
            plan = loader.load(self.documents[_ROOT])
        except AgentError:
            with contextlib.suppress(AgentError):
                self._adopt(loader.settings, is_whole=False)
            self._deadline.check()
            raise

        if self.documents != saved:
            self._run.save_private("config", self.documents)
        for warning in loader.problems:
            log.debug("config_warning", detail=str(warning))
        self._adopt(plan.settings, is_whole=True)
        return plan

    def read_include(self, source: str) -> Document:
        return read_document(source, self._aws, self._deadline)

    def own_environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """Those of the config's variables that apply to the agent itself."""
        return agent_environment(env)

    def _may_be_rewritten(self, source: str) -> bool:
        """cloud-init may write a local config at any time. The one that counts is there when it has ended."""
        if self._run.record.phase != LAUNCH or not self._run.request.after_cloud_init:
            return False
        if is_remote(source) or is_stream(source):
            return False
        return not self._has_planned_config()

    def _read_again(self, source: str) -> None:
        try:
            document = _read_local(source)
        except Missing:
            if not self._run.request.source:  # No config was named, so none is needed.
                self.documents.setdefault(_ROOT, NO_CONFIG)
            return
        if document != self.documents.get(_ROOT):
            self._earlier_listeners = Listening()
        self.documents = {_ROOT: document}

    def _plan_from_metadata(self, init: Init) -> Plan:
        # These are imported late, as they bring in the step kinds of AWS::CloudFormation::Init.
        from agent.cfn import launch
        from agent.cfn.logs import keep_logs

        run = self._run
        if run.record.phase not in CFN_INIT:  # The cfn-init command has opened those logs itself.
            keep_logs(self._layout)
        if run.request.refusal:
            return Plan({}, {})

        if init.document:
            self.documents = {_ROOT: Document(*init.document)}
        else:
            self.documents = self._saved_documents()
        if _ROOT not in self.documents:
            self.documents[_ROOT] = launch.find_metadata(init, self._aws, self._layout, self._deadline)
            run.save_private("config", self.documents)
        self._store_listeners({}, is_whole=True)  # Metadata has no settings.
        return launch.plan_of(self.documents[_ROOT], init, run)

    def _saved_documents(self) -> dict[str, Document]:
        """A later phase runs the config that the instance launched with, whatever its source holds by now."""
        store = self._run.store
        launch_store = Store(store.layout, LAUNCH)
        # The stdin that the launch read is gone, so `run --again` takes the launch's copy of it.
        repeats_stdin = store.phase == RERUN and self._run.request.source == "-"
        has_own_config = self._run.phase.own_config and not repeats_stdin
        may_read_source = has_own_config or store.phase == RERUN

        saved = store.private("config")
        if not saved and not has_own_config:
            saved = launch_store.private("config")
        try:
            if saved:
                return {key: Document(*fields) for key, fields in saved.items()}
            if self._has_planned_config() or not may_read_source:
                raise ValueError("it is gone")
            return {}
        except DAMAGE as error:
            raise Unreadable(launch_store.directory / "config.json") from error

    def _has_planned_config(self) -> bool:
        record = self._run.record
        return record.planned and not is_config_unplanned(self._run.store.known_steps(record))

    def _include(self, item: Any, parent: Document, settings: Mapping[str, Any]) -> Document:
        key = _include_key(item, parent)
        if key not in self.documents:
            self._adopt_literals(settings)  # The fetch may need the config's proxy, or may hang.
            expanded, _ = Evaluation(self._scope, self._deadline).expand(item)
            source = beside(parent.source, LINE.convert(expanded))
            self.documents[key] = self.read_include(source)
        return self.documents[key]

    def _adopt(self, settings: Mapping[str, Any], *, is_whole: bool) -> None:
        """Apply the settings: first those that are written out, which cannot fail or wait, and then the lookups."""
        self._adopt_literals(settings)
        env = env_of(settings)
        if self._run.phase.best_effort:  # A drain's listeners are the launch's, which are stored.
            self._look_up_each_variable(env)
            return

        try:
            self._look_up_env(env, Evaluation(self._scope, self._deadline))
        except AgentError:
            # The run has failed, and the config may still say who is to hear that, or that the instance is to be kept.
            with contextlib.suppress(AgentError):
                self._store_listeners(_listener_settings(settings))
            raise
        self._store_listeners(_listener_settings(settings), is_whole=is_whole)

    def _adopt_literals(self, settings: Mapping[str, Any]) -> None:
        """Apply the settings that hold no expression."""
        self._scope.declared = vars_of(settings)

        # The deadline is set this early because it bounds the includes and the lookups too.
        literals = _without_expressions(settings)
        takes_config_deadline = self._run.record.phase == LAUNCH and not self._run.request.deadline
        if takes_config_deadline and "deadline" in literals:
            self._limits.allow(DURATION.convert(literals["deadline"]))

        self._set_env(_without_expressions(env_of(settings)))
        self._store_listeners(_listener_settings(literals))

    def _look_up_each_variable(self, env: Mapping[str, Any]) -> None:
        """Look the variables up one by one, so that a drain goes without only those that fail."""
        evaluation = Evaluation(self._scope, self.lookup_deadline())
        for name, value in env.items():
            if not isinstance(value, Expression):
                continue
            try:
                self._look_up_env({name: value}, evaluation)
            except AgentError as error:
                self.missing_env[name] = AgentError(error.code, f"env {name}: {error.message}", error.hint)

    def _look_up_env(self, env: Mapping[str, Any], evaluation: Evaluation) -> None:
        values, _ = evaluation.values(keys.Settings, {"env": evaluation.expand_variables(env)})
        self._set_env(values["env"])

    def _set_env(self, env: Mapping[str, str]) -> None:
        self.env.update(env)
        agent_variables = self.own_environment(env)
        for value in env.values():
            SECRETS.add_url(value)

        request = adopt_environment(self._run.request, agent_variables)
        if request != self._run.request:
            self._run.amend(environment=request.environment, overridden=request.overridden)

    def _store_listeners(self, settings: Mapping[str, Any], *, is_whole: bool = False) -> None:
        """The earlier listeners stand until the whole of this config's settings are known."""
        declared = listening_of(settings, Evaluation(self._scope, self._deadline))
        if not is_whole:
            declared = self._earlier_listeners.under(declared)
        if declared != self._run.request.declared:
            self._run.amend(declared=declared)


def listening_of(settings: Mapping[str, Any], evaluation: Evaluation) -> Listening:
    """Who listens, as far as those settings say."""

    def build(block: type[T], value: Any) -> T:
        """A listener that is only turned on or off has the defaults of its block."""
        options = value if isinstance(value, dict) else {}
        built, _ = evaluation.build(block, options)
        return built

    given, _ = evaluation.values(keys.Settings, settings)
    signals, _ = evaluation.build(keys.Signals, given.get("signals") or {})
    stack = build(keys.StackSignal, signals.cloudformation)
    hooks = build(keys.HookSignal, signals.lifecycle)

    given_evidence = given.get("evidence", "")
    if isinstance(given_evidence, dict):
        evidence = build(keys.EvidenceSettings, given_evidence)
    else:
        evidence = keys.EvidenceSettings(given_evidence)

    SECRETS.add_url(signals.wait_handle)
    deploy = build(keys.DeploySignal, signals.codedeploy)
    return Listening(
        cloudformation=signals.cloudformation is not False,
        stack=stack.stack,
        resource=stack.resource,
        wait_handle=signals.wait_handle,
        lifecycle=signals.lifecycle is not False,
        hooks=hooks.hook,
        terminate_hooks=hooks.terminate_hook,
        load_balancer=signals.load_balancer,
        codedeploy=signals.codedeploy is not False,
        marker=deploy.marker,
        on_failure=given.get("on_failure", ""),
        evidence=evidence.to,
        evidence_files=evidence.files,
        evidence_successes=evidence.successes,
    )


def _read_local(source: str) -> Document:
    return read_document(source, None, Deadline(LOCAL_READ_SECONDS))


def _include_key(item: Any, parent: Document) -> str:
    return f"{parent.source}\n{item}"


def vars_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    return dict(options_of(keys.Settings)["vars"].type.convert(settings.get("vars")))


def env_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    return dict(options_of(keys.Settings)["env"].type.convert(settings.get("env")))


def _listener_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: settings[key] for key in ("signals", "on_failure", "evidence") if key in settings}


def _without_expressions(values: Mapping[str, Any]) -> dict[str, Any]:
    literals = {}
    for key, value in values.items():
        if isinstance(value, dict):
            literals[key] = _without_expressions(value)
        elif not _has_expression(value):
            literals[key] = value
    return literals


def _has_expression(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, Expression) for item in value)
    return isinstance(value, Expression)
