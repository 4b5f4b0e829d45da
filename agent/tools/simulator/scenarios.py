"""The faults that a person can ask for by name. Apply them last, once the stack and the group exist."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Callable

from .faults import Fault
from .simulator import SimulatedAws

_OUTAGE_SECONDS = 3
_APIS = ("cloudformation", "autoscaling", "elasticloadbalancing", "ec2", "ssm", "secretsmanager", "wait_handle")


@dataclass(frozen=True)
class Scenario:
    description: str
    apply: Callable[[SimulatedAws], None]


def _injecting(description: str, *faults: Fault) -> Scenario:
    def apply(aws: SimulatedAws) -> None:
        for fault in faults:
            # A fault counts its hits, so each simulator gets a copy.
            aws.inject(replace(fault))

    return Scenario(description, apply)


def _on_every_api(kind: str, times: int | None = None, seconds: float | None = None) -> list[Fault]:
    return [Fault(kind, api, times=times, seconds=seconds) for api in _APIS]


def _imds_dies(aws: SimulatedAws) -> None:
    identity_paths = {"dynamic/instance-identity/document", "dynamic/instance-identity/signature"}

    def identity_was_read() -> bool:
        served = {call.action for call in aws.calls if call.status == 200}
        return identity_paths.issubset(served)

    aws.inject(Fault("reset", "imds", when=lambda _call: identity_was_read()))


def _no_role(aws: SimulatedAws) -> None:
    aws.instance.role = None


def _no_imds_tags(aws: SimulatedAws) -> None:
    aws.instance.tags_in_imds = False


def _stack_not_waiting(aws: SimulatedAws) -> None:
    if aws.stack:
        aws.stack.status = "CREATE_COMPLETE"


def _hook_late(aws: SimulatedAws) -> None:
    if aws.group:
        aws.group.hold()
        aws.timeline.later(_OUTAGE_SECONDS, aws.group.open_hooks)


FAULTS = {
    "imds-late": _injecting(
        f"IMDS drops every connection for {_OUTAGE_SECONDS} s", Fault("reset", "imds", seconds=_OUTAGE_SECONDS)
    ),
    "imds-throttle": _injecting("IMDS throttles the first 4 requests", Fault("throttle", "imds", times=4)),
    "imds-token-expiry": _injecting(
        "IMDS stops accepting a token that had just worked", Fault("unauthorized", "imds", times=1, after=1)
    ),
    "imds-dies": Scenario("IMDS dies for good once the identity has been read", _imds_dies),
    "credentials-late": _injecting(
        f"The role's credentials are missing for {_OUTAGE_SECONDS} s",
        Fault("absent", "imds", "meta-data/iam*", seconds=_OUTAGE_SECONDS),
    ),
    "no-role": Scenario("The instance has no IAM role", _no_role),
    "tags-late": _injecting(
        f"Tags and group membership are missing for {_OUTAGE_SECONDS} s",
        Fault("absent", "imds", "meta-data/tags*", seconds=_OUTAGE_SECONDS),
        Fault("absent", "imds", "meta-data/autoscaling*", seconds=_OUTAGE_SECONDS),
        Fault("absent", "ec2", "DescribeTags", seconds=_OUTAGE_SECONDS),
        Fault("absent", "autoscaling", "DescribeAutoScalingInstances", seconds=_OUTAGE_SECONDS),
    ),
    "no-imds-tags": Scenario("The launch template does not show tags in IMDS", _no_imds_tags),
    "s3-slowdown": _injecting("S3 answers SlowDown 3 times", Fault("throttle", "s3", times=3)),
    "s3-reset": _injecting("S3 resets the first 2 connections", Fault("reset", "s3", times=2)),
    "s3-short-body": _injecting("S3 cuts the first 2 downloads short", Fault("short_body", "s3", "GetObject", times=2)),
    "s3-denied": _injecting("S3 denies every request", Fault("deny", "s3")),
    "api-down": _injecting(
        f"Every API but S3 fails for {_OUTAGE_SECONDS} s",
        *_on_every_api("error", seconds=_OUTAGE_SECONDS),
    ),
    "api-throttle": _injecting(
        "Every API but S3 throttles its first 3 calls",
        *_on_every_api("throttle", times=3),
    ),
    "lost-reply": _injecting(
        "Each listener accepts its signal, and the reply is lost",
        Fault("lose_reply", "cloudformation", "SignalResource", times=1),
        Fault("lose_reply", "autoscaling", "CompleteLifecycleAction", times=1),
        Fault("lose_reply", "wait_handle", times=1),
    ),
    "lifecycle-denied": _injecting(
        "The role may not complete a lifecycle hook or send it heartbeats",
        Fault("deny", "autoscaling", "*LifecycleAction*"),
    ),
    "stack-not-waiting": Scenario("The stack is complete, as on a later scale-out", _stack_not_waiting),
    "hook-late": Scenario(f"The launch hooks open {_OUTAGE_SECONDS} s after the boot begins", _hook_late),
}
