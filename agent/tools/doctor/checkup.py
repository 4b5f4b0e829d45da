"""The order of the checks. One that cannot work without another that failed is skipped, not failed as well."""

from __future__ import annotations

import contextlib
import functools

from agent.aws.connection import Aws
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.host.layout import Layout
from agent.state.request import Request
from agent.tools.doctor.boot import Boot
from agent.tools.doctor.cloud import Cloud
from agent.tools.doctor.findings import OK, SKIPPED, Check, Finding, examine
from agent.tools.doctor.machine import check_disk, check_units

ORDER = ("imds", "credentials", "clock", "endpoints", "config", "permissions", "stack", "hooks", "units", "disk")


def checkup(layout: Layout, request: Request, deadline: Deadline) -> list[tuple[str, Finding]]:
    aws = Aws(None)  # with nowhere to save the identity or the credentials
    cloud, boot = Cloud(aws, deadline), Boot(request, aws, deadline)
    local: dict[str, Check] = {"units": lambda: check_units(layout), "disk": lambda: check_disk(layout)}
    found = examine({"imds": cloud.check_imds, **local}, deadline)
    if found["imds"][0].state != OK:
        return [(name, f) for name in ORDER for f in found.get(name, [Finding(SKIPPED, "it needs IMDS")])]
    with contextlib.suppress(AgentError):  # the checks will say so
        aws.load_signal_clients(s3=False)  # now, or a busy machine would spend a call's few seconds on loading
    found |= examine({"credentials": cloud.check_credentials, "config": lambda: boot.check_config(layout)}, deadline)
    for service in boot.services:  # likewise: every call waits while one client loads
        with contextlib.suppress(AgentError):
            aws.endpoint(service, deadline)
    services = sorted({*cloud.services(boot.listening), *boot.services})
    checks: dict[str, Check] = {
        **{f"endpoints {service}": functools.partial(cloud.check_endpoint, service) for service in services},
        "permissions to read": boot.check_inputs,
        "permissions in the group": cloud.check_group_permissions,
        "stack": lambda: cloud.check_stack(boot.listening),
        "hooks": lambda: cloud.check_hooks(boot.listening),
    }
    found |= examine(checks, deadline)
    found["clock"] = list(cloud.check_clock())
    return [(name, finding) for name in ORDER for key in found if key.split()[0] == name for finding in found[key]]
