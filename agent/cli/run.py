"""`run` and `resume`, and the commands that the agent starts for itself."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import signal
from collections.abc import Collection

from agent.cli.arguments import Parser, may_write, positive_duration, require_root
from agent.cli.verdict_flags import add_verdict_flags
from agent.errors import AgentError
from agent.host import process
from agent.host.cloud_init import CloudInit
from agent.host.machine import Machine, this_machine
from agent.host.sidecar import DISMISSAL
from agent.promise.phases import LAUNCH, LAUNCH_HOOK, PHASES, RERUN, TERMINATION_HOOK
from agent.promise.record import FAILED, RUNNING, Record
from agent.promise.second_run import IMAGE, LINE
from agent.run import start
from agent.run.deadlock import is_called_by_a_step
from agent.run.hold import hold_shutdown
from agent.run.parts import Parts
from agent.state.cfn_signals import note_boot
from agent.state.reasons import reason_of
from agent.state.request import Init, Listening, Part, Request, agent_environment
from agent.state.view import exit_code, status_view
from agent.terminal import wants_colour


def dispatch(arguments: list[str], parts: Parts | None = None) -> int:
    """The machine is chosen here, once. `rehearse` brings its own."""
    own = {"_run": run_queued, "_guard": guard, "_hooks": hooks, "_stand_in": stand_in, "_hold": hold}
    command = {"run": run, "resume": resume, **own}[arguments[0]]
    return command(arguments[1:], parts or Parts(this_machine()))


def _parser() -> Parser:
    parser = Parser(
        "run",
        "Run a config's steps or a script once, store the verdict, and send it to every listener.\n"
        "Exits 0 succeeded, 1 failed, 2 bad usage, 5 succeeded but a waiting listener has not been told yet.",
        "",
        "--after-cloud-init",
        "--after-cloud-init --ready ecs.service",
        "old-userdata.sh",
        "s3://acme-boot/web/9f2c41d7.yaml --var stage=prod",
        "web.yaml --stack web --resource Group",
        "--init --init-resource LaunchTemplate --configsets install,start",
        "--again --from migrate",
    )
    add = parser.add_argument
    add(
        "config",
        metavar="CONFIG",
        nargs="?",
        default="",
        help="or a script with a #! line: a path, -, s3:// or https://; #sha256=HEX pins it "
        "(default: /etc/bootstrap-agent/config.yaml)",
    )
    add("--stack", type=_name, default="", help="the CloudFormation stack to signal (default: from the tags)")
    add("--resource", type=_name, default="", help="the logical id to signal (default: from the tags)")
    add(
        "--wait-handle",
        metavar="URL",
        type=_wait_handle,
        default="",
        help="a wait condition handle to signal",
    )
    add(
        "--lifecycle-hook",
        metavar="NAME",
        type=_name,
        action="append",
        default=[],
        help="a launch hook to answer, or a glob",
    )
    add(
        "--deadline",
        metavar="D",
        type=positive_duration,
        help="for the whole run, over the config's own (default: 30m)",
    )
    parser.add_vars()
    add(
        "--detach",
        action="store_true",
        help="hand the run to a unit of its own, and exit 0 once that has started",
    )
    add(
        "--after-cloud-init",
        action="store_true",
        help="detach, and fail unless all of cloud-init ends well; the config's steps follow, if there is one",
    )
    add_verdict_flags(parser)
    add(
        "--again",
        action="store_true",
        help="run the steps again by hand; signals nothing, and leaves the verdict",
    )
    part = parser.add_mutually_exclusive_group().add_argument
    part("--from", dest="start", metavar="STEP", default="", help="with --again: begin at this step")
    part("--only", metavar="STEP", action="append", default=[], help="with --again: run this step; may be repeated")
    add("--evidence", metavar="URL", type=_evidence, default="", help="where a failure's logs go: s3://BUCKET/PREFIX/")
    add("--init", action="store_true", help="in place of a config, run the resource's AWS::CloudFormation::Init")
    add(
        "--init-resource",
        metavar="ID",
        type=_name,
        default="",
        help="the logical id that has the metadata (default: the one that is signalled)",
    )
    add("--configsets", metavar="A,B", default="", help="the config sets for --init to run (default: default)")
    return parser


def parse_run(arguments: list[str]) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.init and options.config:
        parser.error("--init takes no CONFIG, as its steps are the stack's metadata; a config's step can call cfn-init")
    if (options.start or options.only) and not options.again:
        parser.error("--from and --only go with --again")
    if options.after_cloud_init and options.again:
        parser.error("--after-cloud-init cannot go with --again, as cloud-init never runs userdata twice")
    if options.again and (options.ready or options.ignore or options.on_failure):
        parser.error("--ready, --ignore and --on-failure are for the launch, and cannot go with --again")
    if not options.init and (options.init_resource or options.configsets):
        parser.error("--init-resource and --configsets go with --init")
    return options


def run(arguments: list[str], parts: Parts) -> int:
    layout, misuse = parts.machine.layout, None
    try:
        options = parse_run(arguments)
    except AgentError as error:  # a boot with a bad flag has failed too, and must say so
        options, misuse = _salvage(arguments), error
        if options.again or not may_write(layout):
            raise
    require_root(layout, "run")
    note_boot(layout)
    source = options.config
    if source not in ("", "-") and "://" not in source:
        source = os.path.abspath(source)
    flags = Listening(
        stack=options.stack,
        resource=options.resource,
        wait_handle=options.wait_handle,
        hooks=tuple(options.lifecycle_hook),
        on_failure=options.on_failure or "",
        evidence=options.evidence,
    )
    request = Request(source, dict(options.var), options.deadline, flags, refusal=reason_of(misuse) if misuse else None)
    if options.init and not source:
        configsets = options.configsets.split(",") if options.configsets else ()
        request = request._replace(init=Init(configsets, options.stack, options.init_resource or options.resource))
    if options.again and (options.start or options.only):
        request = request._replace(part=Part(options.start, options.only))
    request = request._replace(environment=agent_environment(os.environ), ready=options.ready, ignore=options.ignore)
    process.hide_secrets_in_argv()
    if options.after_cloud_init:
        return _after_cloud_init(parts, request._replace(after_cloud_init=LINE))
    phase = RERUN if options.again else LAUNCH
    if not options.detach and is_called_by_a_step(parts.machine, parts.store(phase)):
        message = "`run` was called by a step of the run that it would wait for"
        raise AgentError("bad_usage", message, "take the call out of the script: an instance has one launch")
    if options.again and not request.call.config:
        _refuse_to_repeat_userdata(parts)
    record, repeated, detached = start.run(parts, request, phase, detach=options.detach)
    if repeated and request.call.config and (parts.store(LAUNCH).request() or request).after_cloud_init == IMAGE:
        hint = "call `run` from the userdata itself; `run --again` runs it by hand"
        raise AgentError(
            "config_missing", "the image's own launch has had its verdict, so this config was not run", hint
        )
    if misuse and (repeated or record.reason != request.refusal):
        raise misuse
    if detached:
        _closing_words(parts.machine, record, "started; follow it with: bootstrap-agent status --wait")
        return 0
    note = "this instance has run already, so no step was repeated; --again would repeat them" if repeated else ""
    _closing_words(parts.machine, record, note)
    is_misuse = misuse or (request.part and record.reason and record.reason.code == "bad_usage")
    return 2 if is_misuse else exit_code(record)


def _refuse_to_repeat_userdata(parts: Parts) -> None:
    """A launch that only awaited cloud-init has no steps of its own."""
    layout = parts.machine.layout
    launch = parts.store(LAUNCH).request()
    if not launch or not launch.after_cloud_init or launch.call.config or layout.default_config.exists():
        return
    scripts = sorted(path for path in CloudInit(layout).instance_directory.glob("scripts/*") if path.is_file())
    calls = [f"`bootstrap-agent run --again {script}`" for script in scripts]
    hint = f"try a script of the userdata again with {' or '.join(calls)}" if calls else "launch a new instance"
    raise AgentError("config_missing", "the launch had no config, so it has no steps to run again", hint)


def _after_cloud_init(parts: Parts, request: Request) -> int:
    """It exits 0 whatever an earlier launch came to, as the rest of the userdata must not fail for that."""
    misuse = request.refusal
    if not misuse and CloudInit(parts.machine.layout).is_absent():
        from agent.userdata.account import error_of
        from agent.userdata.judge import ABSENT

        request = request._replace(refusal=reason_of(error_of([ABSENT])))
    record, repeated, detached = start.run(parts, request, detach=True)
    parts.machine.hold_shutdowns()  # The script's next line may be `reboot`.
    if misuse and (repeated or record.reason != misuse):
        raise AgentError(misuse.code, misuse.message, misuse.hint)
    first = parts.store(LAUNCH).request() or request
    is_this_boot = not record.began_before(parts.machine.boot_id())
    if request.after_cloud_init == LINE and not first.after_cloud_init and is_this_boot:
        hint = "keep one call, with both the flag and the config"
        raise AgentError("bad_usage", "a plain `run` is this instance's launch, so the flag comes too late", hint)
    if detached or repeated:
        from agent.cli.output import say

        what = "will signal once cloud-init has ended" if detached else "has a launch already, so this does nothing"
        say(f"bootstrap-agent {what}; see: bootstrap-agent status")
        return 0
    _closing_words(parts.machine, record, "")
    return 2 if misuse else exit_code(record)


def stand_in(arguments: list[str], parts: Parts) -> int:
    """For `install --after-cloud-init`: the line that the userdata lacks."""
    from agent.watch.image import should_await_cloud_init

    note_boot(parts.machine.layout)
    try:
        if not should_await_cloud_init(parts.machine):
            return 0
    except AgentError as error:  # off EC2, as on a builder, trying again would never end
        from agent.cli.output import tell

        tell(f"warning: no launch was begun, as this may not be an instance: {error.message}")
        return 0
    return _after_cloud_init(parts, Request(environment=agent_environment(os.environ), after_cloud_init=IMAGE))


def parse_resume(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "resume",
        "Continue or settle an unfinished run, send what is owed, then stay while there is anything to watch.\n"
        "The boot unit runs this. Exits as `run` does, or 0 if the instance never ran.",
        "",
    )
    return parser.parse_args(arguments)


def resume(arguments: list[str], parts: Parts) -> int:
    parse_resume(arguments)
    require_root(parts.machine.layout, "resume")
    note_boot(parts.machine.layout)
    from agent.watch.resume import resume

    signal.signal(DISMISSAL, signal.SIG_DFL)
    record = resume(parts)
    return exit_code(record) if record and record.state != RUNNING else 0


def run_queued(arguments: list[str], parts: Parts) -> int:
    record = start.run_queued(parts, _one_of(arguments, PHASES))
    return exit_code(record) if record else 0


def guard(arguments: list[str], parts: Parts) -> int:
    signal.signal(DISMISSAL, signal.SIG_DFL)
    start.guard(parts, _one_of(arguments, PHASES))
    return 0


def hooks(arguments: list[str], parts: Parts) -> int:
    from agent.watch.hooks import find_open_hook

    return find_open_hook(parts, _one_of(arguments, (LAUNCH_HOOK, TERMINATION_HOOK)))


def hold(arguments: list[str], parts: Parts) -> int:
    hold_shutdown(parts)
    return 0


def _one_of(arguments: list[str], words: Collection[str]) -> str:
    if len(arguments) != 1 or arguments[0] not in words:
        raise AgentError("bad_usage", "this command is the agent's own", "see bootstrap-agent --help")
    return arguments[0]


def _closing_words(machine: Machine, record: Record, note: str) -> None:
    from agent.logs import console
    from agent.state.summary import Summary, runs_of

    summary = Summary(machine.layout, colour=wants_colour(1))
    view = runs_of(status_view(machine, record))[record.phase]
    lines = [note] if note else []
    if record.state != RUNNING:
        lines += [summary.headline(record.phase, view)]
        lines += [summary.error(view["reason"])] if note and view["reason"] else []
        lines += summary.told(view)
    if record.state == FAILED:
        lines.append(summary.next_move(record.phase, view))
    if lines:
        console.write("\n".join(lines), fd=1)


def _salvage(arguments: list[str]) -> argparse.Namespace:
    """What can be understood of a bad command line, so that its listeners still hear."""
    parser = _parser()
    options, index = parser.parse_args([]), 0
    takes_value = {name for name, action in parser._option_string_actions.items() if action.nargs != 0}
    sources = []
    while index < len(arguments):
        word = arguments[index]
        width = 2 if word in takes_value and not "".join(arguments[index + 1 : index + 2]).startswith("--") else 1
        if word == "-" or not word.startswith("-"):
            sources.append(word)
        elif word not in ("-h", "--help"):
            with contextlib.suppress(AgentError):
                parser.parse_args(arguments[index : index + width], options)
        index += width
    # The value of an unknown flag looks like a config too.
    likely = (
        s
        for s in sources
        if s == "-" or re.match("s3://|https://.*[.](ya?ml|json)", s) or os.path.isfile(s.partition("#")[0])
    )
    options.config, options.detach = next(likely, ""), False
    return options


def _name(text: str) -> str:
    if not text.isprintable():
        raise argparse.ArgumentTypeError("it must be one line of text")
    return text.strip()


def _evidence(text: str) -> str:
    if text and not (re.fullmatch(r"s3://[^/\s]+(/.*)?", text) and text.isprintable()):
        raise argparse.ArgumentTypeError("write it as s3://BUCKET/PREFIX/")
    return text


def _wait_handle(text: str) -> str:
    if not text:
        return ""
    from agent.config.settings import WAIT_HANDLE

    try:
        return str(WAIT_HANDLE.convert(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"the URL {error}") from None
