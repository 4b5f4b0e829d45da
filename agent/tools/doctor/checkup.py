"""Runs doctor's checks in rounds. A check that depends on one that failed is skipped, not failed as well."""

from __future__ import annotations

import contextlib
import functools

from agent.aws.connection import Aws
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.host.layout import Layout
from agent.signals.discovery import Discovery
from agent.state.request import Request
from agent.tools.doctor.balancers import BalancerChecks
from agent.tools.doctor.cloud import CloudChecks
from agent.tools.doctor.config import ConfigChecks
from agent.tools.doctor.findings import OK, SKIPPED, Check, Finding, run_checks
from agent.tools.doctor.machine import check_disk, check_units

# The findings are reported in this order. A check's name is one of these topics, or begins with one and a space.
TOPICS = (
    "imds",
    "credentials",
    "clock",
    "endpoints",
    "config",
    "permissions",
    "stack",
    "hooks",
    "balancers",
    "units",
    "disk",
)


def checkup(layout: Layout, request: Request, deadline: Deadline) -> list[tuple[str, Finding]]:
    """Return each finding with its topic."""
    # Without a layout, the connection saves neither the identity nor the credentials.
    aws = Aws(None)
    discovery = Discovery(aws, None)
    cloud = CloudChecks(discovery, deadline)
    config = ConfigChecks(request, aws, deadline)

    checks: dict[str, Check] = {
        "imds": cloud.check_imds,
        "units": lambda: check_units(layout),
        "disk": lambda: check_disk(layout),
    }
    findings = run_checks(checks, deadline)
    if findings["imds"][0].state != OK:
        for topic in TOPICS:
            findings.setdefault(topic, [Finding(SKIPPED, "it needs IMDS")])
        return _by_topic(findings)

    # Clients are loaded between the rounds, or a busy machine would spend a call's few seconds on loading.
    # If one cannot be loaded, the check that uses it will say so.
    with contextlib.suppress(AgentError):
        aws.load_signal_clients(s3=False)
    checks = {"credentials": cloud.check_credentials, "config": lambda: config.check_config(layout)}
    findings.update(run_checks(checks, deadline))

    # The config's clients are loaded first too, because every call waits while any client loads.
    for service in config.services:
        with contextlib.suppress(AgentError):
            aws.endpoint(service, deadline)
    findings.update(run_checks(_service_checks(cloud, config), deadline))

    # This has a round of its own, as it loads a client only if the group has a balancer.
    balancers = BalancerChecks(discovery, deadline)
    findings.update(
        run_checks({"balancers": lambda: balancers.check_balancers(config.listening, config.has_drain)}, deadline)
    )

    # The clock is judged by the times that the endpoints gave.
    findings["clock"] = list(cloud.check_clock())
    return _by_topic(findings)


def _service_checks(cloud: CloudChecks, config: ConfigChecks) -> dict[str, Check]:
    checks: dict[str, Check] = {}
    for service in sorted(config.services.union(cloud.services(config.listening))):
        checks[f"endpoints {service}"] = functools.partial(cloud.check_endpoint, service)
    checks["config of the report"] = config.check_report
    checks["permissions to read"] = config.check_inputs
    checks["permissions in the group"] = cloud.check_group_permissions
    checks["stack"] = lambda: cloud.check_stack(config.listening)
    checks["hooks"] = lambda: cloud.check_hooks(config.listening)
    return checks


def _by_topic(findings: dict[str, list[Finding]]) -> list[tuple[str, Finding]]:
    ordered = []
    for topic in TOPICS:
        for name in findings:
            if name.split()[0] == topic:
                ordered += [(topic, finding) for finding in findings[name]]
    return ordered
