"""`install` and `clean`: the two commands of an image build."""

from __future__ import annotations

import argparse

from agent.cfn.install import install_helpers
from agent.cfn.logs import remove_logs
from agent.cli import CFN_HELPERS
from agent.cli.arguments import Parser, positive_duration, require_root
from agent.cli.output import say
from agent.cli.verdict_flags import add_verdict_flags
from agent.errors import AgentError
from agent.host import files, systemd
from agent.host.durable import make_directories
from agent.host.layout import Layout
from agent.host.machine import Machine, this_machine
from agent.promise.phases import PHASES
from agent.promise.standing import Standing
from agent.provision import mount_points
from agent.run.ownership import remove_state
from agent.state.image_flags import is_report_only, save_image_flags, set_report_only
from agent.state.standing import read_standing
from agent.state.store import Store
from agent.terminal import STDERR, STDOUT
from agent.watch.image import AFTER_CLOUD_INIT, REQUIRE_RUN, set_up_image


def parse_install(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "install",
        "Put in the systemd units and the directories. It can be repeated.",
        "",
        "--after-cloud-init",
        "--after-cloud-init --ready ecs.service",
        "--after-cloud-init --report-only --evidence s3://acme-logs/boot/",
        "--require-run 10m",
    )
    parser.add_switch(
        "--after-cloud-init",
        help="have every instance made from this image signal how cloud-init went, whatever its userdata",
    )
    parser.add_argument(
        "--require-run",
        metavar="DURATION",
        type=positive_duration,
        help="on instances made from this image, signal a failure if no run has begun this long after the boot",
    )
    parser.add_switch(
        "--cfn-helpers",
        help="link cfn-init, cfn-signal, cfn-get-metadata and cfn-hup to this program, and give cfn-hup a unit",
    )
    add_verdict_flags(parser)
    parser.add_switch("--no-report-only", help="undo an earlier --report-only, so that the verdicts count")
    options = parser.parse_args(arguments)
    if options.report_only and options.no_report_only:
        parser.error("give --report-only or --no-report-only, not both")
    return options


def install(arguments: list[str]) -> int:
    options = parse_install(arguments)
    machine = this_machine()
    layout = machine.layout
    require_root(layout, "install")

    for directory in (layout.settings, layout.state, layout.logs):
        make_directories(directory)
    _install_units(layout)
    if options.cfn_helpers:
        _install_cfn_helpers(layout)

    wanted: dict[str, dict[str, float]] = {}
    if options.require_run:
        wanted[REQUIRE_RUN] = {"seconds": options.require_run}
    if options.after_cloud_init:
        wanted[AFTER_CLOUD_INIT] = {}
        if not (layout.root / "etc/cloud/cloud.cfg").exists():
            say("warning: cloud-init is not installed; without it, every instance will signal a failure", fd=STDERR)
    if options.report_only or options.no_report_only:
        set_report_only(layout, options.report_only)
    save_image_flags(
        layout, ready=options.ready, ignore=options.ignore, on_failure=options.on_failure, evidence=options.evidence
    )
    set_up_image(machine, wanted)

    _say_if_report_only(layout)
    say("installed")
    return 0


def _say_if_report_only(layout: Layout) -> None:
    if is_report_only(layout):
        say("every launch from this image only reports, until: bootstrap-agent install --no-report-only")


def _install_units(layout: Layout) -> None:
    if layout.moved:
        say("would install the units, but BOOTSTRAP_AGENT_ROOT is set")
        return

    written = systemd.install_units(replace=True)
    for path in written:
        say(f"wrote {path}")


def _install_cfn_helpers(layout: Layout) -> None:
    for line in install_helpers(layout, CFN_HELPERS):
        say(line, fd=STDERR if line.startswith("warning") else STDOUT)


def parse_clean(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "clean",
        "Remove all state, markers and logs, and unseal the mount points, before an image's snapshot. "
        "The config and the units stay.",
        "",
    )
    return parser.parse_args(arguments)


def clean(arguments: list[str]) -> int:
    parse_clean(arguments)
    machine = this_machine()
    layout = machine.layout
    require_root(layout, "clean")
    if any(_is_in_progress(machine, phase) for phase in PHASES):
        raise AgentError("busy", "a run is in progress", "wait for it: bootstrap-agent status --wait")

    mount_points.unseal(layout)
    remove_state(machine)
    files.remove(layout.cfn_metadata)
    remove_logs(layout)
    for name in ("identity.json", "credentials.json"):
        files.remove(layout.runtime / name)
    set_up_image(machine, {})

    _say_if_report_only(layout)
    say("removed all state")
    return 0


def _is_in_progress(machine: Machine, phase: str) -> bool:
    """A guard that is only retrying may be stopped. A runner that is delivering is still a run."""
    standing, _record = read_standing(machine, Store(machine.layout, phase))
    holder = machine.lock(phase).holder()
    if standing in (Standing.QUEUED, Standing.RUNNING):
        return True
    if holder is None:
        return False
    if standing is Standing.ORPHANED:
        # The holder is about to store a verdict.
        return True
    return holder != machine.guard(phase).lock.holder()
