"""Gets the metadata for `run --init`, and turns it into the run's plan."""

from __future__ import annotations

import contextlib
import json
import os

from agent.aws.connection import Aws
from agent.cfn.metadata import INIT, parse
from agent.cfn.stack import Access, Stack
from agent.cfn.translate import Translation
from agent.config.loader import Document
from agent.config.plan import Plan
from agent.deadline import Deadline
from agent.errors import AgentError, Missing, Transient
from agent.host.durable import write_file
from agent.host.layout import Layout
from agent.logs import log
from agent.retry import retry
from agent.signals.cloudformation import FIXES
from agent.signals.discovery import Discovery
from agent.state.request import Init
from agent.state.run import Run
from agent.state.warning import warn

LATE_TAG_SECONDS = 60
_IDENTITY_SECONDS = 120
_LONGEST_PAUSE_SECONDS = 4


def as_document(metadata: object, layout: Layout) -> Document:
    """The document is named for its saved copy, where a person can look up the line that an error gives."""
    return Document(str(layout.cfn_metadata), json.dumps(metadata, indent=2) + "\n")


def find_metadata(init: Init, aws: Aws, layout: Layout, deadline: Deadline) -> Document:
    """Read the metadata of the resource that is signalled, unless another is named."""
    stack_name = init.stack
    resource = init.resource
    if not stack_name or not resource:
        own_stack, own_resource = _find_own_resource(aws, deadline)
        stack_name = stack_name or own_stack
        resource = resource or own_resource

    stack = Stack(stack_name, Access(or_role=True), aws)
    metadata = stack.describe(resource, deadline).metadata
    if not isinstance(metadata, dict) or not metadata.get(INIT):
        raise Missing(
            "config_missing",
            f"resource {resource} of stack {stack_name} has no {INIT} in its metadata",
            "name the resource that has it with --init-resource; for a group, that is often its launch template",
        )

    log.info("metadata_read", stack=stack_name, resource=resource)
    return as_document(metadata, layout)


def plan_of(document: Document, init: Init, run: Run) -> Plan:
    # This copy is only for people to read. The run keeps one of its own.
    with contextlib.suppress(OSError):
        write_file(run.machine.layout.cfn_metadata, document.text.encode(), 0o600, sync=False)

    translation = Translation(parse(document))
    plan = translation.plan(init.configsets or ("default",))
    for problem in translation.problems:
        warn(run, "metadata_warning", f"{problem.position}: {problem.message}")

    # The umask is not set earlier, because the run's own directories must stay readable to `status`.
    os.umask(init.umask)
    return plan


def _find_own_resource(aws: Aws, deadline: Deadline) -> tuple[str, str]:
    """Return the stack and the resource that the instance's tags name."""
    # IMDS is waited for first, so that a slow start does not use up the wait for tags.
    aws.instance.identity(deadline.at_most(_IDENTITY_SECONDS))
    discovery = Discovery(aws, None)
    tags_deadline = deadline.at_most(LATE_TAG_SECONDS)

    def attempt() -> tuple[str, str]:
        try:
            stack_and_resource = discovery.stack(tags_deadline)
        except AgentError as error:
            message = f"cannot find the instance's stack: {error.message}"
            # A role's credentials can be late too.
            if isinstance(error, Transient) or error.code == "no_credentials":
                raise Transient(error.code, message, FIXES) from error
            raise AgentError(error.code, message, FIXES) from error

        if not stack_and_resource:
            raise Transient("config_missing", "no tag names the instance's stack", "pass --stack and --resource")
        return stack_and_resource

    return retry(attempt, tags_deadline, longest=_LONGEST_PAUSE_SECONDS)
