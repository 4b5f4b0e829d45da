"""From a request to what the runner needs: the plan, its listeners and its environment."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any, Callable

from agent.aws.connection import Aws
from agent.config import settings as keys
from agent.config.loader import Document, Loader
from agent.config.plan import Plan
from agent.config.scope import Evaluation, Scope
from agent.config.sources import beside, is_remote, read_document
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.logs import log
from agent.redaction import SECRETS
from agent.run.rehearsed import missing_object_forgiven
from agent.state.ledger import Ledger
from agent.state.record import CFN_INIT, DAMAGE, LAUNCH, RERUN
from agent.state.request import Init, Listening, agent_environment
from agent.state.store import Store, Unreadable
from agent.steps.options import DURATION, LINE, Expression, options_of

_ROOT = ""


def source_of(ledger: Ledger) -> str:
    default = "AWS::CloudFormation::Init" if ledger.request.init else str(ledger.layout.default_config)
    return ledger.request.source or default


def save_local_config(ledger: Ledger) -> None:
    """A detached runner has neither our stdin nor our open files."""
    if not (ledger.request.init or is_remote(source_of(ledger))):
        ledger.save_private("config", {_ROOT: read_document(source_of(ledger), None, Deadline(30))})


class Preparation:
    def __init__(
        self, ledger: Ledger, aws: Aws, scope: Scope, deadline: Deadline, limit: Callable[[float], object]
    ) -> None:
        """`limit` sets the run's deadline."""
        self._limit = limit
        self._ledger, self._aws, self._scope, self._deadline = ledger, aws, scope, deadline
        self.documents: dict[str, Document] = {}
        self._inherited = ledger.request.declared
        self.env: dict[str, str] = {}

    def plan(self) -> Plan:
        """Read the config, or its saved copy. Its listeners are stored even if it proves invalid."""
        if self._ledger.request.init:
            return self._plan_from_metadata(self._ledger.request.init)
        self.documents = self._saved_documents()
        saved = len(self.documents)
        if _ROOT not in self.documents:
            self.documents[_ROOT] = read_document(source_of(self._ledger), self._aws, self._deadline)
        loader = Loader(self._include, self._ledger.request.vars)
        try:
            plan = loader.load(self.documents[_ROOT])
        except AgentError:
            self._adopt(loader.settings, loader.shows_on_failure, strict=False)
            self._deadline.check()
            raise
        if len(self.documents) > saved:
            self._ledger.save_private("config", self.documents)
        for warning in loader.problems:
            log.debug("config_warning", detail=str(warning))
        self._adopt(plan.settings, shows_on_failure=True, strict=True)
        return plan

    def _plan_from_metadata(self, init: Init) -> Plan:
        """Metadata declares no listener and no `on_failure`, so the defaults hold even if it cannot be read."""
        from agent.cfn import launch
        from agent.cfn.logs import keep_logs

        ledger = self._ledger
        if ledger.record.phase not in CFN_INIT:  # that command has begun them itself
            keep_logs(ledger.layout)
        if ledger.request.refusal:
            return Plan({}, {})
        self._adopt({}, shows_on_failure=True, strict=True)
        self.documents = {_ROOT: Document(*init.document)} if init.document else self._saved_documents()
        if _ROOT not in self.documents:
            self.documents[_ROOT] = launch.find_metadata(init, self._aws, ledger.layout, self._deadline)
            ledger.save_private("config", self.documents)
        return launch.plan_of(self.documents[_ROOT], init, ledger)

    def _saved_documents(self) -> dict[str, Document]:
        """A later phase runs the config that the instance launched with, whatever its source holds by now."""
        store = self._ledger.store
        first = Store(store.layout, LAUNCH)
        own_config = store.phase == LAUNCH or (store.phase == RERUN and self._ledger.request.source != "-")
        saved = store.private("config") or (None if own_config else first.private("config"))
        try:
            if not saved and (self._ledger.record.planned or not (own_config or store.phase == RERUN)):
                raise ValueError("it is gone")
            return {key: Document(*fields) for key, fields in (saved or {}).items()}
        except DAMAGE as error:
            raise Unreadable(first.directory / "config.json") from error

    def _include(self, item: Any, parent: Document, settings: Mapping[str, Any]) -> Document:
        key = f"{parent.source}\n{item}"
        if key not in self.documents:
            self._adopt(settings, shows_on_failure=False, strict=False)  # the fetch may need its proxy, or may hang
            source = LINE.convert(Evaluation(self._scope, self._deadline).expand(item)[0])
            source = beside(parent.source, source)
            with missing_object_forgiven(source, self._ledger.layout):
                self.documents[key] = read_document(source, self._aws, self._deadline)
            self.documents.setdefault(key, Document(source, "steps: []"))  # a rehearsal went on without it
        return self.documents[key]

    def _adopt(self, settings: Mapping[str, Any], shows_on_failure: bool, strict: bool) -> None:
        """First what is written out, which cannot fail or wait; then what has to be looked up."""
        self._scope.declared = options_of(keys.Settings)["vars"].type.convert(settings.get("vars"))
        if self._ledger.record.phase == LAUNCH and not self._ledger.request.deadline:
            with contextlib.suppress(KeyError):  # it bounds the includes and the lookups too
                self._limit(DURATION.convert(_without_expressions(settings)["deadline"]))
        env = options_of(keys.Settings)["env"].type.convert(settings.get("env"))
        wanted = {key: settings[key] for key in ("signals", "on_failure", "evidence") if key in settings}
        written = _without_expressions(wanted)
        is_written = _deciding_removal(written) == _deciding_removal(wanted)
        self._apply(_without_expressions(env), written, shows_on_failure and is_written)
        if strict or shows_on_failure:
            with contextlib.suppress(*() if strict else (AgentError,)):
                evaluation = Evaluation(self._scope, self._deadline)
                self._apply(evaluation.values(keys.Settings, {"env": env})[0]["env"], written, None)
                self._apply({}, wanted, shows_on_failure)

    def _apply(self, env: Mapping[str, str], settings: Mapping[str, Any], shows_on_failure: bool | None) -> None:
        self.env.update(env)
        ours = {} if self._ledger.layout.rehearsal else agent_environment(env)
        for value in env.values():
            SECRETS.add_url(value)
        os.environ.update(ours)
        request = self._ledger.request
        changed = request._replace(environment={**request.environment, **ours})
        if shows_on_failure is not None:
            declared = listening_of(settings, shows_on_failure, Evaluation(self._scope, self._deadline))
            # After a reboot, what was looked up before stands until it has been looked up again.
            changed = changed._replace(declared=self._inherited.under(declared))
        if changed != request:
            self._ledger.update_request(declared=changed.declared, environment=changed.environment)


def listening_of(settings: Mapping[str, Any], shows_on_failure: bool, evaluation: Evaluation) -> Listening:
    given = evaluation.values(keys.Settings, settings)[0]
    signals = evaluation.build(keys.Signals, given.get("signals") or {})[0]

    def details(block: type, value: Any) -> Any:
        return evaluation.build(block, value if isinstance(value, dict) else {})[0]

    stack, hooks = (
        details(keys.StackSignal, signals.cloudformation),
        details(keys.HookSignal, signals.lifecycle),
    )
    codedeploy = signals.codedeploy is not False
    default = ("keep" if codedeploy else "unhealthy") if shows_on_failure else ""
    SECRETS.add_url(signals.wait_handle)
    return Listening(
        cloudformation=signals.cloudformation is not False,
        stack=stack.stack,
        resource=stack.resource,
        wait_handle=signals.wait_handle,
        lifecycle=signals.lifecycle is not False,
        hooks=hooks.hook,
        terminate_hooks=hooks.terminate_hook,
        codedeploy=codedeploy,
        marker=details(keys.DeploySignal, signals.codedeploy).marker,
        on_failure=given.get("on_failure", default),
        evidence=given.get("evidence", ""),
    )


def _deciding_removal(settings: Mapping[str, Any]) -> tuple[object, bool]:
    return settings.get("on_failure"), "codedeploy" in settings.get("signals", ())


def _without_expressions(values: Mapping[str, Any]) -> dict[str, Any]:
    def is_written(value: Any) -> bool:
        return not any(isinstance(item, Expression) for item in (value if isinstance(value, list) else [value]))

    return {k: _without_expressions(v) if isinstance(v, dict) else v for k, v in values.items() if is_written(v)}
