"""`rehearse`: plays a whole boot against a simulated AWS."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from pathlib import Path

from agent.cli.output import say, say_masked
from agent.cli.parsers import parse_call
from agent.cli.rehearse_flags import (
    FAULT_DESCRIPTIONS,
    SCRIPT_FAILS,
    TARGET_UNHEALTHY,
    all_objects,
    rehearse_parser,
    supplies_of,
)
from agent.config.sources import name_of, read_source
from agent.config.text import LARGEST_CONFIG
from agent.deadline import Deadline
from agent.errors import AgentError, Stopped
from agent.state.store import all_records
from agent.terminal import STDERR, STDOUT, printable, wants_colour
from agent.tools.preflight.calls import LINE_FLAG
from agent.tools.preflight.checks import Preflight
from agent.tools.preflight.forms import as_userdata
from agent.tools.rehearsal.launch import Launch
from agent.tools.rehearsal.lives import POOLS, Director, check_order
from agent.tools.rehearsal.narrator import Narrator
from agent.tools.rehearsal.report import report, report_as_json
from agent.tools.rehearsal.sandbox import Sandbox
from agent.tools.rehearsal.userdata import RehearsedUserdata
from agent.tools.rehearsal.world import World
from agent.tools.simulator import FAULTS, SimulatedAws

# As a shell does, the command exits with this plus the number of the signal that stopped it.
_EXIT_SIGNAL_BASE = 128


def rehearse(arguments: list[str]) -> int:
    own_arguments, run_arguments = _split_at_dashes(arguments)
    parser = rehearse_parser()
    options = parser.parse_args(own_arguments)
    if not options.config and options.metadata is None:
        parser.error("name a CONFIG, or give --metadata to rehearse `run --init`")
    check_order(options.life)
    run_arguments += _flags_for_run(options)

    stdin = b""
    if options.config == "-":
        stdin = sys.stdin.buffer.read(LARGEST_CONFIG + 1)
    userdata = _read_userdata(options, stdin)
    if SCRIPT_FAILS in options.fault and not userdata:
        parser.error(f"--fault {SCRIPT_FAILS} is for userdata that calls `run {LINE_FLAG}`")

    interruption = _stopped_by_signals()
    with SimulatedAws(s3_folder=options.s3) as aws, Sandbox(aws.environment(), execute=options.execute) as sandbox:
        world = _make_world(aws, sandbox, options)
        if userdata:
            launch = userdata.launch(sandbox.layout, run_arguments)
        else:
            launch = Launch([[options.config or "--init", *run_arguments]], stdin)

        narrate = _say_nothing if options.json else say
        narrator = Narrator(aws, sandbox.layout, narrate, colour=wants_colour(STDOUT))
        narrate(_introduction(options))
        try:
            code = Director(world, sandbox, narrator, interruption).play(launch, options.life)
        except Stopped as why:
            say(f"The rehearsal was stopped by {why.message}.", fd=STDERR)
            return _EXIT_SIGNAL_BASE + signal.Signals[why.message]

        if options.keep_evidence:
            _keep_evidence(world, options.keep_evidence)
        if options.json:
            say(report_as_json(world, sandbox.layout, launch, narrator.not_supplied, code))
        elif all_records(sandbox.layout):
            say(report(world, sandbox.layout, launch, narrator.not_supplied, colour=wants_colour(STDOUT)))
        else:
            # No run began, so only the agent's own output can say why.
            say(printable(sandbox.console.read_text(errors="replace")), fd=STDERR, end="")

    if sandbox.survivors:
        pids = " ".join(str(pid) for pid in sandbox.survivors)
        say(f"warning: these processes could not be ended: {pids}", fd=STDERR)
    return code


def _keep_evidence(world: World, folder: Path) -> None:
    if world.listening().evidence:
        world.save_evidence(folder)
        return
    say("warning: nothing was kept, as this boot uploads no evidence; give it an `evidence` URL", fd=STDERR)


def _split_at_dashes(arguments: list[str]) -> tuple[list[str], list[str]]:
    if "--" not in arguments:
        return arguments, []
    index = arguments.index("--")
    return arguments[:index], arguments[index + 1 :]


def _flags_for_run(options: argparse.Namespace) -> list[str]:
    # A name with a dot is a fact about the simulated instance, and not a var.
    flags = [f"--var={name}={value}" for name, value in options.var if "." not in name]
    if options.deadline:
        flags.append(f"--deadline={options.deadline:f}")
    if options.report_only:
        flags.append("--report-only")
    return flags


def _read_userdata(options: argparse.Namespace, stdin: bytes) -> RehearsedUserdata | None:
    """Return None for what `run` itself takes: a config, or a script that does not call `run --after-cloud-init`."""
    data = stdin
    # Only a regular file is read here. A pipe can be read only once, and that is left to `run`.
    if options.config and os.path.isfile(options.config):
        data = read_source(options.config, None, Deadline())
    if not data:
        return None

    userdata = as_userdata(name_of(options.config), data)
    if not userdata:
        return None
    preflight = Preflight(userdata, parse_call)
    if userdata.script and not any(call.is_line for call in preflight.calls):
        return None

    if options.execute:
        hint = "leave out --execute, or rehearse the config alone"
        raise AgentError("bad_usage", "a rehearsal never runs userdata, which could do anything to this machine", hint)

    given_vars = [name for name, _value in options.var]
    for problem in preflight.problems(given_vars):
        say_masked(str(problem))
    return RehearsedUserdata(preflight, parse_call, fails=SCRIPT_FAILS in options.fault, is_strict=options.strict)


def _stopped_by_signals() -> Deadline:
    """A signal only cancels this deadline, so that a second Ctrl-C cannot cut the cleaning up short."""
    deadline = Deadline()

    def cancel(number: int, _frame: object) -> None:
        deadline.cancel(Stopped("terminated", signal.Signals(number).name))

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
        signal.signal(number, cancel)

    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    if not is_under_nohup:
        signal.signal(signal.SIGHUP, cancel)
    return deadline


def _make_world(aws: SimulatedAws, sandbox: Sandbox, options: argparse.Namespace) -> World:
    if options.keep_evidence:
        # With an id for each, several rehearsals make a fleet.
        aws.instance.id = f"i-0{os.urandom(8).hex()}"

    pool = POOLS.get(options.life[0]) if options.life else None
    world = World(aws, sandbox.layout, pool, has_later_life=bool(options.life))
    world.prepare(
        supplies_of(options),
        [name for name in options.fault if name in FAULTS],
        executes=options.execute,
        stands_in=not options.execute and not options.strict,
    )
    is_unhealthy = TARGET_UNHEALTHY in options.fault
    if options.load_balancer or is_unhealthy:
        world.add_balancer(fails_check=is_unhealthy)
    _supply_versions(aws, options)
    return world


def _supply_versions(aws: SimulatedAws, options: argparse.Namespace) -> None:
    """A version's id changes with each upload, so an id that no flag names gets the key's newest content."""
    aws.s3.newest_stands_in = True
    for source, path in all_objects(options):
        if source.version_id:
            aws.s3.put_older(source.bucket, source.key, source.version_id, path.read_bytes())


def _introduction(options: argparse.Namespace) -> str:
    treatment = "RUN on this machine" if options.execute else "shown"
    lines = [f"Rehearsing against a simulated AWS. Steps are {treatment}."]
    for name in options.fault:
        lines.append(f"Fault {name}: {FAULT_DESCRIPTIONS[name]}.")
    return "\n".join(lines)


def _say_nothing(_text: str) -> bool:
    return True
