"""From a request to what the runner needs: the plan, its listeners and its environment."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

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
from agent.state.request import Init, Listening, adopt_environment, agent_environment
from agent.state.run import Run, is_config_unplanned
from agent.state.store import Store, Unreadable
from agent.steps.options import DURATION, LINE, Expression, options_of

_ROOT = ""
DRAIN_LOOKUP_SECONDS = 10


def save_local_config(run: Run) -> None:
    """A detached runner has neither our stdin nor our open files."""
    source = run.request.config_source(run.machine.layout)
    may_come_later = (Missing,) if run.request.after_cloud_init else ()
    if not (run.request.init or is_remote(source)):
        with contextlib.suppress(*may_come_later):
            run.save_private("config", {_ROOT: read_document(source, None, Deadline(30))})


class Preparation:
    """`rehearse` overrides `read_include` and `own_environment`, to stay within its simulated AWS."""

    def __init__(self, run: Run, scope: Scope, limits: Limits) -> None:
        self._run, self._aws, self._scope, self._limits = run, scope.aws, scope, limits
        self._layout, self._deadline = run.machine.layout, limits.deadline
        self._inherited = run.request.declared
        self.documents: dict[str, Document] = {}
        self.env: dict[str, str] = {}
        self.missing_env: dict[str, AgentError] = {}  # what a drain goes on without

    @property
    def has_config(self) -> bool:
        return self.documents.get(_ROOT) != NO_CONFIG

    def lookups(self) -> Deadline:
        """The time for a setting's lookups. A drain cannot wait out an outage."""
        return self._deadline.at_most(DRAIN_LOOKUP_SECONDS) if self._run.phase.best_effort else self._deadline

    def plan(self) -> Plan:
        """Read the config, or its saved copy. Its listeners are stored even if it proves invalid."""
        if self._run.request.init:
            return self._plan_from_metadata(self._run.request.init)
        self.documents = self._saved_documents()
        saved = dict(self.documents)
        self._read_again()
        if _ROOT not in self.documents:
            self.documents[_ROOT] = read_document(
                self._run.request.config_source(self._layout), self._aws, self._deadline
            )
        loader = Loader(self._include, self._run.request.vars)
        try:
            plan = loader.load(self.documents[_ROOT])
        except AgentError:
            self._adopt_despite_errors(loader.settings)
            self._deadline.check()
            raise
        if self.documents != saved:
            self._run.save_private("config", self.documents)
        for warning in loader.problems:
            log.debug("config_warning", detail=str(warning))
        self._adopt(plan.settings)
        return plan

    def _read_again(self) -> None:
        """cloud-init may write a local config at any time. The one that counts is there when it has ended."""
        run = self._run
        source = run.request.config_source(self._layout)
        if run.record.phase != LAUNCH or not run.request.after_cloud_init or is_remote(source) or is_stream(source):
            return
        if self._has_planned_config():
            return
        try:
            document = read_document(source, None, Deadline(30))
        except Missing:
            if not run.request.source:
                self.documents.setdefault(_ROOT, NO_CONFIG)
            return
        if document != self.documents.get(_ROOT):
            self._inherited = Listening()
        self.documents = {_ROOT: document}

    def _plan_from_metadata(self, init: Init) -> Plan:
        from agent.cfn import launch
        from agent.cfn.logs import keep_logs

        run = self._run
        if run.record.phase not in CFN_INIT:  # that command has begun them itself
            keep_logs(self._layout)
        if run.request.refusal:
            return Plan({}, {})
        self.documents = {_ROOT: Document(*init.document)} if init.document else self._saved_documents()
        if _ROOT not in self.documents:
            self.documents[_ROOT] = launch.find_metadata(init, self._aws, self._layout, self._deadline)
            run.save_private("config", self.documents)
        return launch.plan_of(self.documents[_ROOT], init, run)

    def _saved_documents(self) -> dict[str, Document]:
        """A later phase runs the config that the instance launched with, whatever its source holds by now."""
        store = self._run.store
        first = Store(store.layout, LAUNCH)
        own_config = self._run.phase.own_config and not (store.phase == RERUN and self._run.request.source == "-")
        saved = store.private("config") or (None if own_config else first.private("config"))
        try:
            if not saved and (self._has_planned_config() or not (own_config or store.phase == RERUN)):
                raise ValueError("it is gone")
            return {key: Document(*fields) for key, fields in (saved or {}).items()}
        except DAMAGE as error:
            raise Unreadable(first.directory / "config.json") from error

    def _has_planned_config(self) -> bool:
        record = self._run.record
        return record.planned and not is_config_unplanned(self._run.store.known_steps(record))

    def _include(self, item: Any, parent: Document, settings: Mapping[str, Any]) -> Document:
        key = f"{parent.source}\n{item}"
        if key not in self.documents:
            self._adopt_written(settings)  # the fetch may need its proxy, or may hang
            source = LINE.convert(Evaluation(self._scope, self._deadline).expand(item)[0])
            source = beside(parent.source, source)
            self.documents[key] = self.read_include(source)
        return self.documents[key]

    def read_include(self, source: str) -> Document:
        return read_document(source, self._aws, self._deadline)

    def own_environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """Those of the config's variables that apply to the agent itself."""
        return agent_environment(env)

    def _adopt(self, settings: Mapping[str, Any]) -> None:
        """First what is written out, which cannot fail or wait; then what has to be looked up."""
        self._adopt_written(settings)
        env = _env_of(settings)
        if self._run.phase.best_effort:  # its listeners are the launch's, which are stored
            self._look_up_each(env)
            return
        try:
            self._look_up_env(env, Evaluation(self._scope, self._deadline))
        except AgentError:
            # The run has failed, and the config may still say who is to hear that, or that the instance is to be kept.
            with contextlib.suppress(AgentError):
                self._declare(_about_listeners(settings))
            raise
        self._declare(_about_listeners(settings))

    def _adopt_despite_errors(self, settings: Mapping[str, Any]) -> None:
        with contextlib.suppress(AgentError):
            self._adopt(settings)

    def _adopt_written(self, settings: Mapping[str, Any]) -> None:
        self._scope.declared = options_of(keys.Settings)["vars"].type.convert(settings.get("vars"))
        if self._run.record.phase == LAUNCH and not self._run.request.deadline:
            with contextlib.suppress(KeyError):  # it bounds the includes and the lookups too
                self._limits.allow(DURATION.convert(_without_expressions(settings)["deadline"]))
        self._set_env(_without_expressions(_env_of(settings)))
        self._declare(_without_expressions(_about_listeners(settings)))

    def _look_up_each(self, env: Mapping[str, Any]) -> None:
        evaluation = Evaluation(self._scope, self.lookups())
        for name in [name for name, value in env.items() if isinstance(value, Expression)]:
            try:
                self._look_up_env({name: env[name]}, evaluation)
            except AgentError as error:
                self.missing_env[name] = AgentError(error.code, f"env {name}: {error.message}", error.hint)

    def _look_up_env(self, env: Mapping[str, Any], evaluation: Evaluation) -> None:
        values, _ = evaluation.values(keys.Settings, {"env": evaluation.expand_variables(env)})
        self._set_env(values["env"])

    def _set_env(self, env: Mapping[str, str]) -> None:
        self.env.update(env)
        ours = self.own_environment(env)
        for value in env.values():
            SECRETS.add_url(value)
        request = adopt_environment(self._run.request, ours)
        if request != self._run.request:
            self._run.amend(environment=request.environment, overridden=request.overridden)

    def _declare(self, settings: Mapping[str, Any]) -> None:
        listening = listening_of(settings, Evaluation(self._scope, self._deadline))
        # After a reboot, what was looked up before stands until it has been looked up again.
        declared = self._inherited.under(listening)
        if declared != self._run.request.declared:
            self._run.amend(declared=declared)


def listening_of(settings: Mapping[str, Any], evaluation: Evaluation) -> Listening:
    given = evaluation.values(keys.Settings, settings)[0]
    signals = evaluation.build(keys.Signals, given.get("signals") or {})[0]

    def details(block: type, value: Any) -> Any:
        return evaluation.build(block, value if isinstance(value, dict) else {})[0]

    stack, hooks = (
        details(keys.StackSignal, signals.cloudformation),
        details(keys.HookSignal, signals.lifecycle),
    )
    written = given.get("evidence", "")
    evidence = details(keys.EvidenceSettings, written) if isinstance(written, dict) else keys.EvidenceSettings(written)
    SECRETS.add_url(signals.wait_handle)
    return Listening(
        cloudformation=signals.cloudformation is not False,
        stack=stack.stack,
        resource=stack.resource,
        wait_handle=signals.wait_handle,
        lifecycle=signals.lifecycle is not False,
        hooks=hooks.hook,
        terminate_hooks=hooks.terminate_hook,
        codedeploy=signals.codedeploy is not False,
        marker=details(keys.DeploySignal, signals.codedeploy).marker,
        on_failure=given.get("on_failure", ""),
        evidence=evidence.to,
        evidence_files=evidence.files,
        evidence_successes=evidence.successes,
    )


def _env_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    return dict(options_of(keys.Settings)["env"].type.convert(settings.get("env")))


def _about_listeners(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: settings[key] for key in ("signals", "on_failure", "evidence") if key in settings}


def _without_expressions(values: Mapping[str, Any]) -> dict[str, Any]:
    def is_written(value: Any) -> bool:
        return not any(isinstance(item, Expression) for item in (value if isinstance(value, list) else [value]))

    return {k: _without_expressions(v) if isinstance(v, dict) else v for k, v in values.items() if is_written(v)}
