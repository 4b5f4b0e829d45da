"""`cfn-hup`: polls a stack, and runs hooks when it changes."""

from __future__ import annotations

import contextlib
import os
import signal
from pathlib import Path

from agent.cfn.hooks import Settings, read_settings
from agent.cfn.hup import Poller
from agent.cfn.logs import logged
from agent.cli.cfn_flags import HelperParser
from agent.cli.output import say
from agent.deadline import POLL_SECONDS, Deadline
from agent.errors import AgentError, Stopped
from agent.host import process, systemd
from agent.host.durable import make_directories, write_file
from agent.host.layout import Layout
from agent.host.locks import Lock
from agent.host.machine import this_machine
from agent.logs import log
from agent.terminal import STDERR

LOG = "cfn-hup.log"
START_SECONDS = 60


def cfn_hup_parser() -> HelperParser:
    parser = HelperParser("cfn-hup", "Poll a stack, and run each hook's action when what it watches has changed.")
    parser.add("-c", "--config", metavar="DIR", default=str(Layout().root / "etc/cfn"), help="default: /etc/cfn")
    parser.add_switch("--no-daemon", help="poll once, and exit")
    parser.add_switch("--foreground", help="keep polling, without detaching")
    parser.add_verbose()
    return parser


def cfn_hup(arguments: list[str]) -> int:
    layout = Layout()
    options, _positionals = cfn_hup_parser().parse_args(arguments)
    directory = Path(os.path.abspath(options.config))
    lock = Lock(layout.runtime / "cfn-hup.lock")

    with logged(layout, LOG):
        settings = read_settings(directory)
        # These are made before the settings' umask applies, as `status` must be able to read them.
        make_directories(layout.state / "runs")
        make_directories(layout.runtime, sync=False)

    # The units that templates write are of the simple type, and would take a daemon that detached for dead.
    is_a_unit = os.getppid() == 1 and systemd.is_running()
    stays_attached = options.no_daemon or options.foreground or is_a_unit

    with logged(layout, LOG, verbose=options.verbose or settings.verbose):
        if not stays_attached:
            _start_daemon(lock, directory, verbose=options.verbose)
            return 0

        stopping = _stopped_by_term()
        os.umask(settings.umask)
        poller = Poller(layout, settings, stopping)
        if options.no_daemon:
            poller.poll()
            return 0

        # The daemon before this one may still be finishing an action.
        while not lock.acquire(seconds=1):
            if stopping.stopped():
                return 0
        _poll_until_stopped(poller, settings, layout)
    return 0


def _stopped_by_term() -> Deadline:
    deadline = Deadline()
    why = Stopped("terminated", "cfn-hup was stopped")
    signal.signal(signal.SIGTERM, lambda _number, _frame: deadline.cancel(why))
    return deadline


def _poll_until_stopped(poller: Poller, settings: Settings, layout: Layout) -> None:
    pid_file = layout.root / "run/cfn-hup.pid"
    write_file(pid_file, f"{os.getpid()}\n".encode(), sync=False)

    log.info("polling", stack=settings.stack, minutes=settings.minutes)
    poller.keep_polling()
    log.info("stopped")

    with contextlib.suppress(OSError):
        pid_file.unlink()


def _start_daemon(lock: Lock, directory: Path, *, verbose: bool) -> None:
    running = lock.holder()
    if running:
        say(f"cfn-hup is running already, as process {running.pid}", fd=STDERR)
        return

    argv = this_machine().argv("cfn-hup", "--foreground", "--config", str(directory))
    if verbose:
        argv.append("--verbose")
    daemon = process.start_detached(argv)

    deadline = Deadline(START_SECONDS)
    while not lock.holder():
        has_exited = daemon.poll() is not None
        if has_exited or deadline.stopped():
            raise AgentError("detach_failed", "cfn-hup did not start", f"look in /var/log/{LOG}")
        deadline.sleep(POLL_SECONDS)
