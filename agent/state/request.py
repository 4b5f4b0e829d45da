"""What a run was asked to do. It can hold a presigned URL or a proxy's password, so only root reads it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from agent.host.layout import ROOT_VARIABLE, Layout
from agent.promise.changes import EarlierChanges
from agent.promise.life import Watch
from agent.promise.record import Reason
from agent.promise.second_run import Call

KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_NETWORK_VARIABLES = (
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
)
# Of a config's AWS_* variables, only these steer the agent. The rest are for the steps' own tools, and could silence
# every signal: AWS_EC2_METADATA_DISABLED, say, or a value that botocore refuses.
_ROUTE_PREFIXES = (
    "AWS_CA_BUNDLE",
    "AWS_DEFAULT_REGION",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE",
    "AWS_ENDPOINT_URL",
    "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
    "AWS_REGION",
    "AWS_S3_",
    "AWS_USE_",
)
# This mirrors `Request.overridden`. It belongs to the whole process, as the environment does.
_overridden: dict[str, str] = {}


class Listening(NamedTuple):
    """The listeners that were declared, by flag or in the config. The agent looks up whatever is left empty."""

    cloudformation: bool = True
    stack: str = ""
    resource: str = ""
    wait_handle: str = ""
    lifecycle: bool = True
    hooks: tuple[str, ...] = ()
    terminate_hooks: tuple[str, ...] = ()
    load_balancer: bool = True
    codedeploy: bool = False
    marker: str = ""
    on_failure: str = ""  # This stays empty unless a flag or the config sets it.
    evidence: str = ""
    evidence_files: tuple[str, ...] = ()
    evidence_successes: bool = False
    report_only: bool = False  # Only a flag sets this, so it is known whatever becomes of the config.

    def hook_patterns(self, is_launch: bool) -> tuple[str, ...]:
        return self.hooks if is_launch else self.terminate_hooks

    def under(self, flags: Listening) -> Listening:
        """Return these settings, overridden by those that flags gave."""
        if flags == _NO_FLAGS:
            return self

        given = {key: value for key, value in flags._asdict().items() if value != self._field_defaults[key]}
        merged = self._replace(**given)

        # A flag that names a listener turns it on, even if the config turned it off.
        if flags.stack or flags.resource:
            merged = merged._replace(cloudformation=True)
        if flags.hooks:
            merged = merged._replace(lifecycle=True)
        return merged


_NO_FLAGS = Listening()


class Init(NamedTuple):
    """Asks for the steps of AWS::CloudFormation::Init in place of a config. The agent looks up what is left empty."""

    configsets: Sequence[str] = ()
    stack: str = ""
    resource: str = ""
    document: Sequence[str] = ()  # It holds the metadata's name and text, if the command has read it already.
    umask: int = 0o022

    def over(self, earlier: Init) -> Init:
        """Return these settings, with the earlier ones in place of any that are empty."""
        return Init(
            configsets=self.configsets or earlier.configsets,
            stack=self.stack or earlier.stack,
            resource=self.resource or earlier.resource,
            document=self.document or earlier.document,
            umask=self.umask or earlier.umask,
        )


class Part(NamedTuple):
    """The steps that a re-run is to do."""

    start: str = ""
    only: Sequence[str] = ()


class Earlier(NamedTuple):
    """What the runs before a re-run left for it."""

    captures: Mapping[str, tuple[Any, bool]] = {}  # Each value comes with whether it is a secret.
    changes: EarlierChanges | None = None
    follows_rerun: bool = False  # A re-run of the whole config had succeeded, and its record has been replaced.


class Request(NamedTuple):
    source: str = ""
    vars: Mapping[str, str] = {}
    deadline: float | None = None
    flags: Listening = Listening()
    declared: Listening = Listening()
    environment: Mapping[str, str] = {}
    watch: Watch = Watch()
    refusal: Reason | None = None  # The run must fail for this reason, once the config has shown its listeners.
    init: Init | None = None
    after_cloud_init: str = ""  # It says who asked the run to await cloud-init, if anyone did.
    ready: Sequence[str] = ()  # These are the targets of --ready.
    ignore: Sequence[str] = ()  # These are the units and modules of --ignore.
    balancers: Sequence[str] = ()  # These are the load balancers that a `register` run awaits.
    part: Part | None = None
    earlier: Earlier = Earlier()
    # This has the former value of each variable that the config's `env` set, or "" for one that was not set before.
    overridden: Mapping[str, str] = {}

    @property
    def call(self) -> Call:
        if self.init and not self.source:
            return Call(self.after_cloud_init, "--init")
        return Call(self.after_cloud_init, self.source)

    def over(self, earlier: Request) -> Request:
        """Return this request, plus whatever only the earlier one was given on its command line."""
        return self._replace(
            source=self.source or earlier.source,
            init=self.init or earlier.init,
            flags=earlier.flags.under(self.flags),
            deadline=self.deadline or earlier.deadline,
            vars={**earlier.vars, **self.vars},
            ready=_union(earlier.ready, self.ready),
            ignore=_union(earlier.ignore, self.ignore),
        )

    def as_report(self) -> Request:
        """Return this request, with `--report-only`."""
        return self._replace(flags=self.flags._replace(report_only=True))

    def adds_to(self, earlier: Request) -> bool:
        """Tell whether this request asks for anything that the earlier one did not."""
        merged = self.over(earlier)
        return (
            len(merged.ready) > len(earlier.ready)
            or len(merged.ignore) > len(earlier.ignore)
            or merged.call != earlier.call
            or merged.flags != earlier.flags
            or merged.deadline != earlier.deadline
            or merged.vars != earlier.vars
        )

    @property
    def listening(self) -> Listening:
        return self.declared.under(self.flags)

    def config_source(self, layout: Layout) -> str:
        if self.source:
            return self.source
        if self.init:
            return "AWS::CloudFormation::Init"
        return str(layout.default_config)


def _union(first: Sequence[str], second: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*first, *second]))


def agent_environment(variables: Mapping[str, str]) -> dict[str, str]:
    """Pick the variables that steer the agent itself. They are saved, as a unit starts without them; keys are not."""
    return {name: value for name, value in variables.items() if _steers_the_agent(name)}


def restore_environment(request: Request) -> None:
    """Give this process the variables that the run was started with."""
    is_root_moved = ROOT_VARIABLE in os.environ
    for name, value in request.environment.items():
        # Whoever moved the root also chose this process's AWS settings, and their choice stands.
        is_chosen = is_root_moved and name.startswith("AWS_") and name in os.environ
        if not is_chosen:
            os.environ[name] = value
    _overridden.update(request.overridden)


def adopt_environment(request: Request, variables: Mapping[str, str]) -> Request:
    """Have the config's variables steer the agent too, and remember what they replace."""
    steering = {name: value for name, value in variables.items() if _names_a_route(name)}

    # A value that the request already holds is the older one, and so the one to keep.
    overridden = {name: os.environ.get(name, "") for name in steering}
    overridden.update(request.overridden)

    _overridden.update(overridden)
    os.environ.update(steering)
    return request._replace(environment={**request.environment, **steering}, overridden=overridden)


def own_environment() -> dict[str, str]:
    """Return the variables that would steer the agent if the config had no `env`."""
    variables = agent_environment(os.environ)
    for name, value in _overridden.copy().items():
        if value:
            variables[name] = value
        else:
            variables.pop(name, None)
    return variables


def _steers_the_agent(name: str) -> bool:
    if name in KEY_VARIABLES:
        return False
    return name.startswith("AWS_") or name.upper() in _NETWORK_VARIABLES


def _names_a_route(name: str) -> bool:
    return name.startswith(_ROUTE_PREFIXES) or name.upper() in _NETWORK_VARIABLES
