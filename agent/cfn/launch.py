"""Where a run gets its metadata, and how that becomes its plan."""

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

LATE_TAG_SECONDS = 60


def as_document(metadata: object, layout: Layout) -> Document:
    """Named for its saved copy, where a person can look up the line that an error gives."""
    return Document(str(layout.cfn_metadata), json.dumps(metadata, indent=2) + "\n")


def find_metadata(init: Init, aws: Aws, layout: Layout, deadline: Deadline) -> Document:
    """That of the resource which is signalled, unless another is named."""
    name, resource = init.stack, init.resource
    if not (name and resource):
        found = _own_resource(aws, deadline)
        name, resource = name or found[0], resource or found[1]
    metadata = Stack(name, Access(or_role=True), aws).describe(resource, deadline).metadata
    if not isinstance(metadata, dict) or not metadata.get(INIT):
        raise Missing(
            "config_missing",
            f"resource {resource} of stack {name} has no {INIT} in its metadata",
            "name the resource that has it with --init-resource; for a group, that is often its launch template",
        )
    log.info("metadata_read", stack=name, resource=resource)
    return as_document(metadata, layout)


def plan_of(document: Document, init: Init, run: Run) -> Plan:
    with contextlib.suppress(OSError):  # it is for people; the run has a copy of its own
        write_file(run.machine.layout.cfn_metadata, document.text.encode(), 0o600, sync=False)
    translation = Translation(parse(document))
    plan = translation.plan(init.configsets or ("default",))
    for warning in (f"{problem.position}: {problem.message}" for problem in translation.problems):
        if run.warn(warning):
            log.warning("metadata_warning", detail=warning)
    # Not before now: the run's own directories must stay readable to `status`.
    os.umask(init.umask)
    return plan


def _own_resource(aws: Aws, deadline: Deadline) -> tuple[str, str]:
    aws.instance.identity(deadline.at_most(2 * LATE_TAG_SECONDS))
    discovery, bound = Discovery(aws, None), deadline.at_most(LATE_TAG_SECONDS)

    def look() -> tuple[str, str]:
        try:
            found = discovery.stack(bound)
        except AgentError as error:
            kind = Transient if isinstance(error, Transient) or error.code == "no_credentials" else AgentError
            raise kind(error.code, f"cannot find the instance's stack: {error.message}", FIXES) from error
        if not found:
            raise Transient("config_missing", "no tag names the instance's stack", "pass --stack and --resource")
        return found

    return retry(look, bound, longest=4)
