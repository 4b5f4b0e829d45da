"""`cfn-init`, `cfn-signal` and `cfn-get-metadata`, with the flags, output and exit codes of AWS's helpers."""

from __future__ import annotations

import json
import optparse
import os
import socket
from typing import Any

from agent.cfn.announcing import announced
from agent.cfn.launch import as_document
from agent.cfn.logs import logged
from agent.cfn.metadata import value_at
from agent.cfn.stack import Access, Stack, signal_wait_handle
from agent.cli.arguments import require_root
from agent.cli.cfn_flags import HelperParser, access_of
from agent.cli.output import say
from agent.config.loader import Document
from agent.config.sources import read_document
from agent.deadline import Deadline
from agent.durations import LONGEST
from agent.errors import AgentError, Missing
from agent.host import process
from agent.host.layout import Layout
from agent.host.machine import this_machine
from agent.logs import console, log
from agent.promise.record import RUNNING, SUCCEEDED, Record
from agent.run import start
from agent.run.parts import Parts
from agent.state.cfn_signals import Sent
from agent.state.reasons import reason_of
from agent.state.request import Init, Request, agent_environment
from agent.terminal import printable

# If IMDS has not answered after this long, cfn-signal takes the host for one that is not on EC2.
IMDS_SECONDS = 10
# A call that only the instance's identity can sign cannot be made without IMDS, so a late one is waited for.
LATE_IMDS_SECONDS = 120


def cfn_init_parser() -> HelperParser:
    parser = HelperParser(
        "cfn-init",
        "Run AWS::CloudFormation::Init, from a stack's resource, or from its Metadata as JSON in FILE (- for stdin). "
        "It signals nothing; `bootstrap-agent run --init` does both.",
        "[FILE]",
    )
    parser.add("-s", "--stack", help="the stack's name or id")
    parser.add("-r", "--resource", help="the logical id that has the metadata")
    parser.add("-c", "--configsets", metavar="A,B", default="default", help="the config sets to run (default: default)")
    parser.add_verbose()
    parser.add_access("-u")
    return parser


def cfn_init(arguments: list[str]) -> int:
    # Files and commands get the caller's umask, but are never writable by others.
    callers_umask = os.umask(0o022)
    umask = callers_umask | 0o022

    parser = cfn_init_parser()
    options, files = parser.parse_args(arguments)
    layout = Layout()
    _check_init_call(parser, options, files, layout)

    source = _init_source(options, files)
    configsets = (options.configsets or "default").split(",")
    init = Init(tuple(configsets), umask=umask)
    refusal = None

    with logged(layout, verbose=options.verbose):
        try:
            if files:
                document = _read_metadata_file(source)
            else:
                document = as_document(_read_stack_metadata(parser, options), layout)
            init = init._replace(document=list(document))
        except AgentError as error:
            # This is stored as a failed run, or `status` would go on showing the last one.
            refusal = reason_of(error)
        request = Request(source, {}, LONGEST, environment=agent_environment(os.environ), refusal=refusal, init=init)
        record = start.run_beside(Parts(this_machine()), request)

    _show_init_outcome(record)
    return 0 if record.state == SUCCEEDED else 1


def _check_init_call(parser: HelperParser, options: optparse.Values, files: list[str], layout: Layout) -> None:
    if files:
        if len(files) > 1 or options.stack or options.resource:
            raise parser.misuse(f'give one FILE, or --stack and --resource; here "{files[-1]}" is read as a FILE')
    elif not options.stack or not options.resource:
        raise parser.misuse("give --stack and --resource, or a FILE")

    try:
        require_root(layout, "cfn-init")
    except AgentError as error:
        raise parser.misuse(error.message) from None


def _init_source(options: optparse.Values, files: list[str]) -> str:
    if not files:
        return f"stack {options.stack}, resource {options.resource}"
    if files[0] == "-":
        return "-"
    return os.path.abspath(files[0])


def _read_metadata_file(source: str) -> Document:
    try:
        return read_document(source, None, Deadline())
    except Missing as error:
        error.message = f"there is no file {source}"
        error.hint = "give the path of the Metadata as JSON"
        raise


def _read_stack_metadata(parser: HelperParser, options: optparse.Values) -> Any:
    stack = Stack(options.stack, access_of(parser, options))
    return stack.metadata(options.resource, Deadline())


def _show_init_outcome(record: Record) -> None:
    for warning in record.warnings:
        console.write(printable(f"warning: {warning}"))

    if record.state == RUNNING:
        console.write("error: the system is shutting down, and cfn-init has not finished")
    elif record.reason and record.reason.step:
        console.write("its output is in /var/log/cfn-init-cmd.log, and in: bootstrap-agent logs")


def cfn_signal_parser() -> HelperParser:
    parser = HelperParser(
        "cfn-signal",
        "Send SUCCESS or FAILURE to a stack's resource, or to a wait condition handle's URL (plain or in base64). "
        "Exits 0 once it is delivered, whichever it was.",
        "[URL]",
    )
    parser.add_option(
        "-s", "--success", choices=["true", "false"], default="true", metavar="true|false", help="default: true"
    )
    parser.add_option("-e", "--exit-code", type="int", default=0, metavar="N", help="anything but 0 means FAILURE")
    parser.add("-i", "--id", help="the sender (default: the instance's id, else the host's name)")
    parser.add("-r", "--reason", help="for a wait handle")
    parser.add("-d", "--data", help="for a wait handle")
    parser.add("--stack", help="the stack's name or id")
    parser.add("--resource", help="the logical id to signal")
    parser.add_access()
    return parser


def cfn_signal(arguments: list[str]) -> int:
    parser = cfn_signal_parser()
    options, urls = parser.parse_args(arguments)
    process.hide_secrets_in_argv()

    url = urls[0] if urls else ""
    is_for_handle = url and not options.resource
    is_for_resource = options.stack and options.resource and not url
    if not is_for_handle and not is_for_resource:
        raise parser.misuse("give either a wait handle's URL, or --stack and --resource")

    has_failed = options.exit_code != 0 or options.success == "false"
    wanted_status = "FAILURE" if has_failed else "SUCCESS"
    recipient = options.resource or "a wait handle"

    layout = Layout()
    with logged(layout):
        access = access_of(parser, options)
        stack = Stack(options.stack, access)
        sender = options.id or _default_sender(stack, needs_imds=not url and not access.signer)

        with announced(layout, Sent(recipient, options.stack or "-", sender, wanted_status)) as status:
            if url:
                _signal_handle(url, options, status, sender, access)
            else:
                stack.signal(options.resource, sender, status, Deadline())
        log.info("signal_delivered", status=status, to=recipient, id=sender)
    return 0


def _default_sender(stack: Stack, *, needs_imds: bool) -> str:
    """Return the instance's id, or off EC2 the host's name."""
    seconds = LATE_IMDS_SECONDS if needs_imds else IMDS_SECONDS
    try:
        return stack.aws.instance.identity(Deadline(seconds)).id
    except AgentError:
        if needs_imds:
            raise
        return socket.getfqdn()


def _signal_handle(url: str, options: optparse.Values, status: str, sender: str, access: Access) -> None:
    reason = options.reason
    if not reason and status == "FAILURE":
        reason = "Configuration failed."

    message = {"Status": status, "Reason": reason, "Data": options.data, "UniqueId": sender}
    signal_wait_handle(url, message, access)
    say(f"CloudFormation signaled successfully with {status}.")


def cfn_get_metadata_parser() -> HelperParser:
    parser = HelperParser("cfn-get-metadata", "Print the Metadata of a stack's resource, as JSON.")
    parser.add("-s", "--stack", help="the stack's name or id")
    parser.add("-r", "--resource", help="the logical id that has the metadata")
    parser.add("-k", "--key", help=r"only this part, such as a.b; \. is a dot in a name. Text prints bare")
    parser.add_verbose()
    parser.add_access("-u")
    return parser


def cfn_get_metadata(arguments: list[str]) -> int:
    parser = cfn_get_metadata_parser()
    options, _positionals = parser.parse_args(arguments)
    if not options.stack or not options.resource:
        raise parser.misuse("give --stack and --resource")

    with logged(Layout(), verbose=options.verbose):
        value = value_at(_read_stack_metadata(parser, options), options.key)
        if value is None:
            hint = "leave out --key to see all of it"
            raise Missing("not_found", f'the metadata of {options.resource} has no key "{options.key}"', hint)

    text = value if isinstance(value, str) else json.dumps(value, indent=4)
    is_written = say(text)
    if not is_written:
        raise AgentError("os_error", "cannot write to stdout")
    return 0
