"""`cfn-init`, `cfn-signal` and `cfn-get-metadata`, with the flags, output and exit codes of AWS's helpers."""

from __future__ import annotations

import json
import os
import socket

from agent.cfn.announcing import announced
from agent.cfn.launch import as_document
from agent.cfn.logs import logged
from agent.cfn.metadata import value_at
from agent.cfn.stack import Stack, signal_wait_handle
from agent.cli.arguments import require_root
from agent.cli.cfn_flags import HelperParser, access_of
from agent.cli.output import say
from agent.config.sources import read_document
from agent.deadline import Deadline
from agent.durations import LONGEST
from agent.errors import AgentError, Missing
from agent.host import process
from agent.host.layout import Layout
from agent.host.machine import this_machine
from agent.logs import console, log
from agent.promise.record import RUNNING, SUCCEEDED
from agent.run import start
from agent.run.parts import Parts
from agent.state.cfn_signals import Sent
from agent.state.reasons import reason_of
from agent.state.request import Init, Request, agent_environment
from agent.terminal import printable

IMDS_SECONDS = 10  # before cfn-signal takes the host for one that is not on EC2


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
    umask = os.umask(0o022) | 0o022
    parser = cfn_init_parser()
    options, files = parser.parse_args(arguments)
    if len(files) > 1 or (files and (options.stack or options.resource)):
        raise parser.misuse(f'give one FILE, or --stack and --resource; here "{files[-1]}" is read as a FILE')
    if not files and not (options.stack and options.resource):
        raise parser.misuse("give --stack and --resource, or a FILE")
    layout = Layout()
    try:
        require_root(layout, "cfn-init")
    except AgentError as error:
        raise parser.misuse(error.message) from None
    source = f"stack {options.stack}, resource {options.resource}"
    init, refusal = Init(tuple((options.configsets or "default").split(",")), umask=umask), None
    with logged(layout, verbose=options.verbose):
        try:
            if files:
                source = files[0] if files[0] == "-" else os.path.abspath(files[0])
                document = read_document(source, None, Deadline())
            else:
                metadata = Stack(options.stack, access_of(parser, options)).metadata(options.resource, Deadline())
                document = as_document(metadata, layout)
            init = init._replace(document=list(document))
        except AgentError as error:  # it is a run all the same, or `status` would go on showing the last one
            if files and isinstance(error, Missing):
                error.message, error.hint = f"there is no file {source}", "give the path of the Metadata as JSON"
            refusal = reason_of(error)
        request = Request(source, {}, LONGEST, environment=agent_environment(os.environ), refusal=refusal, init=init)
        record = start.run_beside(Parts(this_machine()), request)
    for warning in record.warnings:
        console.write(printable(f"warning: {warning}"))
    if record.state == RUNNING:
        console.write("error: the system is shutting down, and cfn-init has not finished")
    elif record.reason and record.reason.step:
        console.write("its output is in /var/log/cfn-init-cmd.log, and in: bootstrap-agent logs")
    return int(record.state != SUCCEEDED)


def cfn_signal_parser() -> HelperParser:
    parser = HelperParser(
        "cfn-signal",
        "Send SUCCESS or FAILURE to a stack's resource, or to a wait condition handle's URL (plain or in base64). "
        "Exits 0 once it is delivered, whichever it was.",
        "[URL]",
    )
    parser.add("-s", "--success", choices=["true", "false"], default="true", metavar="true|false", help="default: true")
    parser.add("-e", "--exit-code", type="int", default=0, metavar="N", help="anything but 0 means FAILURE")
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
    url = "".join(urls[:1])
    if bool(url) == bool(options.resource) or (options.resource and not options.stack):
        raise parser.misuse("give either a wait handle's URL, or --stack and --resource")
    status = "FAILURE" if options.exit_code or options.success == "false" else "SUCCESS"
    with logged(Layout()):
        access = access_of(parser, options)
        stack = Stack(options.stack, access)
        try:
            # Without a signer the call cannot be made without IMDS, so a late one is waited for.
            patience = Deadline(IMDS_SECONDS if url or access.signer else 12 * IMDS_SECONDS)
            sender = options.id or stack.aws.instance.identity(patience).id
        except AgentError:
            if not (url or access.signer):
                raise
            sender = socket.getfqdn()
        to = options.resource or "a wait handle"
        with announced(Layout(), Sent(to, options.stack or "-", sender, status)) as status:
            if url:
                reason = options.reason or ("Configuration failed." if status == "FAILURE" else "")
                message = {"Status": status, "Reason": reason, "Data": options.data, "UniqueId": sender}
                signal_wait_handle(url, message, access)
                say(f"CloudFormation signaled successfully with {status}.")
            else:
                stack.signal(options.resource, sender, status, Deadline())
        log.info("signal_delivered", status=status, to=to, id=sender)
    return 0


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
    options, _ = parser.parse_args(arguments)
    if not (options.stack and options.resource):
        raise parser.misuse("give --stack and --resource")
    with logged(Layout(), verbose=options.verbose):
        metadata = Stack(options.stack, access_of(parser, options)).metadata(options.resource, Deadline())
        if (value := value_at(metadata, options.key)) is None:
            hint = "leave out --key to see all of it"
            raise Missing("not_found", f'the metadata of {options.resource} has no key "{options.key}"', hint)
    if not say(value if isinstance(value, str) else json.dumps(value, indent=4)):
        raise AgentError("os_error", "cannot write to stdout")
    return 0
