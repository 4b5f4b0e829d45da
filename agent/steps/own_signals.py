"""Finds a failure that a script has reported with its own cfn-signal.

A script that ends in `cfn-signal -e $?` exits 0 however it went, so only its signal tells.
"""

from __future__ import annotations

from agent.aws import imds
from agent.aws.connection import Aws
from agent.deadline import Deadline
from agent.promise import bounds
from agent.state.cfn_signals import sent_during
from agent.state.run import Run
from agent.userdata.findings import Finding


def own_failure(run: Run, aws: Aws, deadline: Deadline) -> list[Finding]:
    def ask_instance_id() -> str:
        if run.record.instance_id or imds.is_disabled():
            return run.record.instance_id
        return aws.instance.identity(deadline.at_most(bounds.IMDS)).id

    for signal in sent_during(run.store, run.record, run.request, ask_instance_id):
        if signal.status == "FAILURE":
            verb = "tried to send" if signal.was_refused else "sent"
            message = f"its own cfn-signal {verb} FAILURE to {signal.resource}"
            return [Finding(message, "read its output: bootstrap-agent logs", module="scripts_user")]
    return []
