"""Gathers the judge's findings for a run, and keeps their warnings in its record."""

from __future__ import annotations

from collections.abc import Sequence

from agent.host.cloud_init import CloudInit
from agent.promise import bounds
from agent.promise.record import Record
from agent.state.request import Request
from agent.state.run import Run
from agent.state.warning import warn
from agent.userdata.findings import Finding
from agent.userdata.judge import judge_so_far, with_ignored
from agent.userdata.records import Records, read_records
from agent.userdata.secrets import hide_written_secrets


def records_for(launch: Record, cloud_init: CloudInit) -> Records:
    """An instance's earlier life is no part of its launch, as when the line is added to an old instance's userdata."""
    hide_written_secrets(cloud_init)
    return read_records(cloud_init, since=launch.started_at - bounds.LAUNCH_AGE)


def findings_so_far(launch: Record, request: Request, cloud_init: CloudInit) -> list[Finding]:
    """A `run` by hand on a live host is not answerable for its userdata."""
    findings = with_ignored(judge_so_far(records_for(launch, cloud_init)), request.ignore)
    if launch.not_a_launch:
        return [finding._replace(is_failure=False) for finding in findings]
    return findings


def keep_warnings(run: Run, findings: Sequence[Finding]) -> None:
    for finding in findings:
        if not finding.is_failure:
            warn(run, "host_warning", finding.text)
