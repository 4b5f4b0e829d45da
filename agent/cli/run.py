"""`run` and `resume`, and the commands that the agent starts for itself.

`run` stores its record and arms its guard before it loads structlog or requests.
So a command imports its own package, and the console is imported once there is an outcome to print.
"""

from __future__ import annotations

import argparse
import os
import signal
from collections.abc import Collection

from agent.cli.arguments import Parser, may_write, require_root
from agent.cli.output import say, say_masked
from agent.cli.run_flags import parse_run, salvage_options
from agent.errors import AgentError, explain
from agent.host import process
from agent.host.cloud_init import CloudInit
from agent.host.machine import Machine, this_machine
from agent.host.sidecar import DISMISSAL
from agent.promise.phases import LAUNCH, LAUNCH_HOOK, PHASES, RERUN, TERMINATION_HOOK
from agent.promise.record import FAILED, RUNNING, Reason, Record
from agent.promise.second_run import IMAGE, LINE
from agent.run import start
from agent.run.deadlock import is_called_by_a_step
from agent.run.hold import hold_shutdown
from agent.run.parts import Parts
from agent.state.advice import advise
from agent.state.cfn_signals import note_boot
from agent.state.image_flags import is_report_only
from agent.state.reasons import reason_of
from agent.state.request import Init, Listening, Part, Request, agent_environment
from agent.state.summary import Summary, runs_of
from agent.state.view import exit_code, status_view
from agent.terminal import STDOUT, wants_colour
from agent.userdata.findings import ABSENT, error_of

_EXIT_BAD_USAGE = 2


def dispatch(arguments: list[str], parts: Parts | None = None) -> int:
    """Run the command that the first argument names. The machine is chosen here, once; `rehearse` brings its own."""
    commands = {
        "run": run,
        "resume": resume,
        "_run": run_queued,
        "_guard": guard,
        "_hooks": hooks,
        "_drain_wait": drain_wait,
        "_stand_in": stand_in,
        "_hold": hold,
    }
    name, *rest = arguments
    if parts is None:
        parts = Parts(this_machine())
    return commands[name](rest, parts)


def run(arguments: list[str], parts: Parts) -> int:
    layout = parts.machine.layout
    usage_error = None
    try:
        options = parse_run(arguments)
    except AgentError as error:
        # A boot with a bad flag has failed too, and its listeners must hear of that.
        usage_error = error
        options = salvage_options(arguments)
        if options.again or not may_write(layout):
            raise

    require_root(layout, "run")
    note_boot(layout)
    request = _request_from(options, usage_error)
    process.hide_secrets_in_argv()

    if options.after_cloud_init:
        return _run_line(parts, request._replace(after_cloud_init=LINE))

    phase = RERUN if options.again else LAUNCH
    if not options.detach:
        _refuse_call_from_step(parts, phase)
    if options.again and not request.call.config:
        _refuse_to_repeat_userdata(parts)

    outcome = start.run(parts, request, phase, detach=options.detach)

    if outcome.repeated and request.call.config:
        _refuse_config_after_image_launch(parts)
    if usage_error and not _has_failed_for(outcome, request.refusal):
        raise usage_error
    return _report(parts.machine, request, outcome, has_bad_flags=usage_error is not None)


def _request_from(options: argparse.Namespace, usage_error: AgentError | None) -> Request:
    source = options.config
    is_path = source not in ("", "-") and "://" not in source
    if is_path:
        source = os.path.abspath(source)

    listening = Listening(
        stack=options.stack,
        resource=options.resource,
        wait_handle=options.wait_handle,
        hooks=tuple(options.lifecycle_hook),
        on_failure=options.on_failure or "",
        evidence=options.evidence,
        report_only=options.report_only,
    )

    init = None
    if options.init and not source:
        configsets = options.configsets.split(",") if options.configsets else ()
        init = Init(configsets, options.stack, options.init_resource or options.resource)

    part = None
    if options.again and (options.start or options.only):
        part = Part(options.start, options.only)

    return Request(
        source,
        dict(options.var),
        options.deadline,
        listening,
        refusal=reason_of(usage_error) if usage_error else None,
        init=init,
        part=part,
        environment=agent_environment(os.environ),
        ready=options.ready,
        ignore=options.ignore,
    )


def _refuse_call_from_step(parts: Parts, phase: str) -> None:
    if is_called_by_a_step(parts.machine, parts.store(phase)):
        message = "`run` was called by a step of the run that it would wait for"
        raise AgentError("bad_usage", message, "take the call out of the script: an instance has one launch")


def _refuse_to_repeat_userdata(parts: Parts) -> None:
    """A launch that only awaited cloud-init has no steps of its own."""
    layout = parts.machine.layout
    launch = parts.store(LAUNCH).request()
    if not launch or not launch.after_cloud_init:
        return
    if launch.call.config or layout.default_config.exists():
        return

    scripts = sorted(path for path in CloudInit(layout).instance_directory.glob("scripts/*") if path.is_file())
    hint = "launch a new instance"
    if scripts:
        calls = " or ".join(f"`bootstrap-agent run --again {script}`" for script in scripts)
        hint = f"try a script of the userdata again with {calls}"
    raise AgentError("config_missing", "the launch had no config, so it has no steps to run again", hint)


def _refuse_config_after_image_launch(parts: Parts) -> None:
    launch = parts.store(LAUNCH).request()
    if launch and launch.after_cloud_init == IMAGE:
        message = "the image's own launch has had its verdict, so this config was not run"
        hint = "call `run` from the userdata itself; `run --again` runs it by hand"
        raise AgentError("config_missing", message, hint)


def _has_failed_for(outcome: start.Outcome, reason: Reason | None) -> bool:
    """Return whether this call's run failed for that reason, and so has shown it already."""
    return not outcome.repeated and outcome.record.reason == reason


def _report(machine: Machine, request: Request, outcome: start.Outcome, *, has_bad_flags: bool) -> int:
    """Print how a run ended, and return the exit code."""
    record = outcome.record
    if outcome.detached:
        _print_summary(machine, record, "started; follow it with: bootstrap-agent status --wait")
        return 0

    note = ""
    if outcome.repeated:
        note = "this instance has run already, so no step was repeated; --again would repeat them"
    _print_summary(machine, record, note)

    # The steps that --from and --only name can be checked only once the run has read its config.
    names_bad_step = request.part and record.reason and record.reason.code == "bad_usage"
    if has_bad_flags or names_bad_step:
        return _EXIT_BAD_USAGE
    return exit_code(record)


def _run_line(parts: Parts, request: Request) -> int:
    """A line that only reports exits 0 whatever is wrong with it, or `set -e` would end the userdata there."""
    only_reports = request.flags.report_only or is_report_only(parts.machine.layout)
    if not only_reports:
        return _run_after_cloud_init(parts, request)

    try:
        _run_after_cloud_init(parts, request)
    except (AgentError, OSError) as error:
        cause = explain(error, "os_error")
        say_masked(f"error: {cause.message}\nhint: {cause.hint}")
    return 0


def _run_after_cloud_init(parts: Parts, request: Request) -> int:
    """This exits 0 whatever an earlier launch came to, as the rest of the userdata must not fail for that."""
    machine = parts.machine
    bad_flags = request.refusal
    if not bad_flags and CloudInit(machine.layout).is_absent():
        request = request._replace(refusal=reason_of(error_of([ABSENT])))

    outcome = start.run(parts, request, detach=True)
    machine.hold_shutdowns()  # The script's next line may be `reboot`.

    if bad_flags and not _has_failed_for(outcome, bad_flags):
        raise AgentError(bad_flags.code, bad_flags.message, bad_flags.hint)
    if request.after_cloud_init == LINE:
        _refuse_flag_after_plain_run(parts, outcome.record)

    if outcome.detached:
        verb = "only report" if outcome.record.report_only else "signal"
        say(f"bootstrap-agent will {verb} once cloud-init has ended; see: bootstrap-agent status")
        return 0
    if outcome.repeated:
        say("bootstrap-agent has a launch already, so this does nothing; see: bootstrap-agent status")
        return 0

    _print_summary(machine, outcome.record)
    return _EXIT_BAD_USAGE if bad_flags else exit_code(outcome.record)


def _refuse_flag_after_plain_run(parts: Parts, record: Record) -> None:
    launch = parts.store(LAUNCH).request()
    if not launch or launch.after_cloud_init:
        return
    if record.began_before(parts.machine.boot_id()):
        return

    hint = "keep one call, with both the flag and the config"
    raise AgentError("bad_usage", "a plain `run` is this instance's launch, so the flag comes too late", hint)


def stand_in(arguments: list[str], parts: Parts) -> int:
    """On an image made with `install --after-cloud-init`, make the call of `run` that the userdata lacks."""
    from agent.watch.image import should_await_cloud_init

    note_boot(parts.machine.layout)
    try:
        is_needed = should_await_cloud_init(parts.machine)
    except AgentError as error:
        # A failure would restart the unit. Off EC2, as on an image builder, that would never end.
        say_masked(f"warning: no launch was begun, as this may not be an instance: {error.message}")
        return 0
    if not is_needed:
        return 0

    request = Request(environment=agent_environment(os.environ), after_cloud_init=IMAGE)
    return _run_after_cloud_init(parts, request)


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

    from agent.watch.resume import resume as resume_and_watch

    _exit_when_dismissed()
    record = resume_and_watch(parts)
    if not record or record.state == RUNNING:
        return 0
    return exit_code(record)


def run_queued(arguments: list[str], parts: Parts) -> int:
    phase = _only_argument(arguments, PHASES)
    record = start.run_queued(parts, phase)
    return exit_code(record) if record else 0


def guard(arguments: list[str], parts: Parts) -> int:
    _exit_when_dismissed()
    phase = _only_argument(arguments, PHASES)
    start.guard(parts, phase)
    return 0


def hooks(arguments: list[str], parts: Parts) -> int:
    from agent.watch.hooks import find_open_hook

    kind = _only_argument(arguments, (LAUNCH_HOOK, TERMINATION_HOOK))
    return find_open_hook(parts, kind)


def drain_wait(arguments: list[str], parts: Parts) -> int:
    from agent.watch.drain_wait import wait_for_hook

    wait_for_hook(parts)
    return 0


def hold(arguments: list[str], parts: Parts) -> int:
    hold_shutdown(parts)
    return 0


def _exit_when_dismissed() -> None:
    """Python would turn the signal into KeyboardInterrupt. The process must die of it, or systemd restarts it."""
    signal.signal(DISMISSAL, signal.SIG_DFL)


def _only_argument(arguments: list[str], choices: Collection[str]) -> str:
    if len(arguments) != 1 or arguments[0] not in choices:
        raise AgentError("bad_usage", "this command is the agent's own", "see bootstrap-agent --help")
    return arguments[0]


def _print_summary(machine: Machine, record: Record, note: str = "") -> None:
    from agent.logs import console

    summary = Summary(machine.layout, colour=wants_colour(STDOUT))
    view = runs_of(status_view(machine, record))[record.phase]

    lines = []
    if note:
        lines.append(note)
    if record.state != RUNNING:
        lines.append(summary.headline(record.phase, view))
        # Without a note the run was this process's own, and it has shown its error already.
        if note and view["reason"]:
            lines.append(summary.error(view["reason"]))
        lines += summary.signal_lines(view)
    if record.state == FAILED:
        lines.append(advise(record.phase, view))

    if lines:
        console.write("\n".join(lines), fd=STDOUT)
