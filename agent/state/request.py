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
# This process's `Request.overridden`. It belongs to the whole process, as the environment does.
_overridden: dict[str, str] = {}


class Listening(NamedTuple):
    """Who was declared, by flag or in the config. What is empty gets found."""

    cloudformation: bool = True
    stack: str = ""
    resource: str = ""
    wait_handle: str = ""
    lifecycle: bool = True
    hooks: tuple[str, ...] = ()
    terminate_hooks: tuple[str, ...] = ()
    codedeploy: bool = False
    marker: str = ""
    on_failure: str = ""  # empty until a config has shown it
    evidence: str = ""
    evidence_files: tuple[str, ...] = ()
    evidence_successes: bool = False

    def under(self, flags: Listening) -> Listening:
        """These settings, with those that flags gave on top."""
        if flags == _NO_FLAGS:
            return self
        given = {key: value for key, value in flags._asdict().items() if value != self._field_defaults[key]}
        both = self._replace(**given)
        return both._replace(
            cloudformation=both.cloudformation or bool(flags.stack or flags.resource),
            lifecycle=both.lifecycle or bool(flags.hooks),
        )


_NO_FLAGS = Listening()


class Init(NamedTuple):
    """The steps come from AWS::CloudFormation::Init, and not from a config. What is empty gets found."""

    configsets: Sequence[str] = ()
    stack: str = ""
    resource: str = ""
    document: Sequence[str] = ()  # the metadata's name and text, if the command has read it already
    umask: int = 0o022

    def over(self, earlier: Init) -> Init:
        return earlier._replace(**{key: value for key, value in self._asdict().items() if value})


class Part(NamedTuple):
    """The steps that a re-run is to do."""

    start: str = ""
    only: Sequence[str] = ()


class Earlier(NamedTuple):
    """What the runs before a re-run left for it."""

    captures: Mapping[str, tuple[Any, bool]] = {}  # each with whether it is a secret
    changes: EarlierChanges | None = None
    follows_rerun: bool = False  # a whole one had succeeded, whose record this has replaced


class Request(NamedTuple):
    source: str = ""
    vars: Mapping[str, str] = {}
    deadline: float | None = None
    flags: Listening = Listening()
    declared: Listening = Listening()
    environment: Mapping[str, str] = {}
    watch: Watch = Watch()
    refusal: Reason | None = None  # the run must fail for this reason, once the config has shown its listeners
    init: Init | None = None
    after_cloud_init: str = ""  # who asked for that, if anyone
    ready: Sequence[str] = ()  # the targets of --ready
    ignore: Sequence[str] = ()  # the units and modules of --ignore
    part: Part | None = None
    earlier: Earlier = Earlier()
    overridden: Mapping[str, str] = {}  # what each variable that the config's `env` set had held; empty if nothing

    @property
    def call(self) -> Call:
        return Call(self.after_cloud_init, self.source or ("--init" if self.init else ""))

    def over(self, earlier: Request) -> Request:
        """With whatever only the earlier one was given on its command line."""
        return self._replace(
            source=self.source or earlier.source,
            init=self.init or earlier.init,
            flags=earlier.flags.under(self.flags),
            deadline=self.deadline or earlier.deadline,
            vars={**earlier.vars, **self.vars},
            ready=_union(earlier.ready, self.ready),
            ignore=_union(earlier.ignore, self.ignore),
        )

    def adds_to(self, earlier: Request) -> bool:
        both = self.over(earlier)
        if len(both.ready) > len(earlier.ready) or len(both.ignore) > len(earlier.ignore):
            return True
        return any(getattr(both, key) != getattr(earlier, key) for key in ("call", "flags", "deadline", "vars"))

    @property
    def listening(self) -> Listening:
        return self.declared.under(self.flags)

    def config_source(self, layout: Layout) -> str:
        return self.source or ("AWS::CloudFormation::Init" if self.init else str(layout.default_config))


def _union(first: Sequence[str], second: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*first, *second]))


def agent_environment(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables that steer the agent itself. A unit starts without them, so they are saved; keys are not."""
    return {
        name: value
        for name, value in variables.items()
        if (name.startswith("AWS_") and name not in KEY_VARIABLES) or name.upper() in _NETWORK_VARIABLES
    }


def restore_environment(request: Request) -> None:
    """Under a moved root, whoever set that variable also chose the rest, and their choice stands."""
    chosen = ROOT_VARIABLE in os.environ
    for name, value in request.environment.items():
        if not (chosen and name.startswith("AWS_") and name in os.environ):
            os.environ[name] = value
    _overridden.update(request.overridden)


def adopt_environment(request: Request, variables: Mapping[str, str]) -> Request:
    """Have the config's variables steer the agent too, and remember what they replace."""
    steering = {name: value for name, value in variables.items() if _names_a_route(name)}
    overridden = {**{name: os.environ.get(name, "") for name in steering}, **request.overridden}
    _overridden.update(overridden)
    os.environ.update(steering)
    return request._replace(environment={**request.environment, **steering}, overridden=overridden)


def _names_a_route(name: str) -> bool:
    return name.startswith(_ROUTE_PREFIXES) or name.upper() in _NETWORK_VARIABLES


def own_environment() -> dict[str, str]:
    """The variables that would steer the agent if the config had no `env`."""
    variables = agent_environment(os.environ)
    for name, value in _overridden.copy().items():
        if value:
            variables[name] = value
        else:
            variables.pop(name, None)
    return variables
