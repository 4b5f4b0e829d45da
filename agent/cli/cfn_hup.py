"""`cfn-hup`."""

from __future__ import annotations

import contextlib
import os
import signal
from pathlib import Path

from agent.cfn.hooks import read_settings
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

LOG = "cfn-hup.log"
START_SECONDS = 60


def cfn_hup_parser() -> HelperParser:
    parser = HelperParser("cfn-hup", "Poll a stack, and run each hook's action when what it watches has changed.")
    parser.add("-c", "--config", metavar="DIR", default=str(Layout().root / "etc/cfn"), help="default: /etc/cfn")
    parser.add("--no-daemon", action="store_true", help="poll once, and exit")
    parser.add("--foreground", action="store_true", help="keep polling, without detaching")
    parser.add_verbose()
    return parser


def cfn_hup(arguments: list[str]) -> int:
    layout = Layout()
    parser = cfn_hup_parser()
    options, _ = parser.parse_args(arguments)
    directory, lock = Path(os.path.abspath(options.config)), Lock(layout.runtime / "cfn-hup.lock")
    with logged(layout, LOG):
        settings = read_settings(directory)
        make_directories(layout.state / "runs")  # before the umask, as `status` must be able to look in it
        make_directories(layout.runtime, sync=False)
    # The units that templates write are of the simple type, and would take a daemon that detached for dead.
    is_a_unit = os.getppid() == 1 and systemd.is_running()
    with logged(layout, LOG, verbose=options.verbose or settings.verbose):
        if not (options.no_daemon or options.foreground or is_a_unit):
            _detach(lock, "--config", str(directory), *(["--verbose"] if options.verbose else []))
            return 0
        stopping = Deadline()
        signal.signal(signal.SIGTERM, lambda *_: stopping.cancel(Stopped("terminated", "cfn-hup was stopped")))
        os.umask(settings.umask)
        poller = Poller(layout, settings, stopping)
        if options.no_daemon:
            poller.poll()
            return 0
        while not lock.acquire(1):  # the last one may still be finishing an action
            if stopping.stopped():
                return 0
        pid_file = layout.root / "run/cfn-hup.pid"
        write_file(pid_file, f"{os.getpid()}\n".encode(), sync=False)
        log.info("polling", stack=settings.stack, minutes=settings.minutes)
        poller.keep_polling()
        log.info("stopped")
        with contextlib.suppress(OSError):
            pid_file.unlink()
    return 0


def _detach(lock: Lock, *arguments: str) -> None:
    if running := lock.holder():
        say(f"cfn-hup is running already, as process {running.pid}", fd=2)
        return
    daemon = process.start_detached(this_machine().argv("cfn-hup", "--foreground", *arguments))
    patience = Deadline(START_SECONDS)
    while not lock.holder():
        if daemon.poll() is not None or patience.stopped():
            raise AgentError("detach_failed", "cfn-hup did not start", f"look in /var/log/{LOG}")
        patience.sleep(POLL_SECONDS)
