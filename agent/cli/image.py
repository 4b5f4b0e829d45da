"""`install` and `clean`: the two commands of an image build."""

from __future__ import annotations

from agent.cli.arguments import Parser, positive_duration, require_root
from agent.cli.output import say
from agent.errors import AgentError
from agent.host import files, systemd
from agent.host.durable import make_directories
from agent.host.layout import Layout
from agent.host.locks import Lock
from agent.run.background import guard_of
from agent.run.ownership import remove_state
from agent.state.record import PHASES, RUNNING
from agent.state.store import Store
from agent.watch.required import require_run


def install(arguments: list[str]) -> int:
    parser = Parser(
        "install",
        "Put in the systemd units and the directories. It can be repeated.",
        "",
        "--require-run 10m",
    )
    parser.add_argument(
        "--require-run",
        metavar="DURATION",
        type=positive_duration,
        help="on instances made from this image, signal a failure if no run has begun this long after the boot",
    )
    parser.add_argument(
        "--cfn-helpers",
        action="store_true",
        help="link cfn-init, cfn-signal, cfn-get-metadata and cfn-hup to this program, and give cfn-hup a unit",
    )
    options = parser.parse_args(arguments)
    layout = Layout()
    require_root(layout, "install")
    for directory in (layout.settings, layout.state, layout.logs):
        make_directories(directory)
    if layout.moved:
        say("would install the units, but BOOTSTRAP_AGENT_ROOT is set")
    else:
        for path in systemd.install_units(replace=True):
            say(f"wrote {path}")
    if options.cfn_helpers:
        from agent.cfn.install import install_helpers
        from agent.cli.main import CFN_HELPERS

        for line in install_helpers(layout, CFN_HELPERS):
            say(line, fd=2 if line.startswith("warning") else 1)
    require_run(layout, options.require_run)
    say("installed")
    return 0


def clean(arguments: list[str]) -> int:
    Parser(
        "clean",
        "Remove all state, markers and logs, before an image's snapshot. The config and the units stay.",
        "",
    ).parse_args(arguments)
    layout = Layout()
    require_root(layout, "clean")
    for store in (Store(layout, phase) for phase in PHASES):
        record, holder = store.peek(), Lock(store.lock_path).holder()
        if holder and (not record or record.state == RUNNING or _is_runner(store)):
            raise AgentError("busy", "a run is in progress", "wait for it: bootstrap-agent status --wait")
    remove_state(layout)
    files.remove(layout.cfn_metadata)
    for name in ("identity.json", "credentials.json", "health.json"):
        files.remove(layout.runtime / name)
    require_run(layout)
    say("removed all state")
    return 0


def _is_runner(store: Store) -> bool:
    """A guard that is only retrying may be stopped. A runner that is delivering is still a run."""
    return Lock(store.lock_path).holder() != guard_of(store.layout, store.phase).lock.holder()
