"""Beside the first steps, the runner saves who we are, loads what a signal needs, and finds the listeners."""

from __future__ import annotations

import contextlib
import threading
from typing import Callable

from agent.aws import imds
from agent.aws.connection import Aws
from agent.config.scope import IMDS_SECONDS
from agent.deadline import Deadline
from agent.errors import AgentError, Stopped
from agent.host.identity import boot_id
from agent.logs import log
from agent.promise import life
from agent.retry import retry
from agent.run.aftercare import Aftercare
from agent.run.background import LOAD_SECONDS, Companion
from agent.signals.discovery import Discovery
from agent.signals.lifecycle import send_heartbeats
from agent.state.ledger import Ledger
from agent.state.record import CFN_INIT, HEALTH, LAUNCH, LIFE, ON_BOOT, ON_SERVICE
from agent.state.store import all_records


def in_background(work: Callable[[], None]) -> None:
    def guarded() -> None:
        try:
            work()
        except Exception:  # these only prepare: whoever needs the result tries again, and reports
            log.debug("background_error", exc_info=True)

    threading.Thread(target=guarded, daemon=True).start()


class Contact:
    def __init__(self, ledger: Ledger, guard: Companion) -> None:
        self._ledger, self._guard = ledger, guard
        self.aws = Aws(ledger.layout.runtime)
        self.discovery = Discovery(self.aws, ledger.store.runtime / "found.json")
        self.aftercare = Aftercare(ledger, self.discovery)
        self.configured = threading.Event()  # the config has said who listens, or never will
        self._identified, self._loaded = threading.Event(), threading.Event()
        self._heartbeats = Deadline()
        self._imds_error: AgentError | None = None
        self._guard_has_loaded = False

    def begin(self) -> None:
        in_background(self._meet_aws)
        in_background(self._load_clients)

    def end(self) -> None:
        self._heartbeats.cancel(Stopped("stopped", "the run is over"))

    def identity_error(self, deadline: Deadline) -> AgentError | None:
        """Wait for IMDS to say who we are. Returns what went wrong, if it does not."""
        while not self._identified.wait(0.05):
            if deadline.stopped():
                return AgentError("imds_unreachable", "IMDS did not answer before the run had to end")
        return self._imds_error

    def comes_from_pool_unseen(self, deadline: Deadline) -> bool:
        """Whether this boot leaves a warm pool that the watcher never saw the instance enter."""
        layout, brief = self._ledger.layout, deadline.at_most(60)
        records = all_records(layout)
        may_be = LAUNCH in records and life.may_have_missed_pool(life.latest(records), boot_id(layout))
        if may_be and self._ledger.request.watch.group:
            with contextlib.suppress(AgentError):
                self.aws.await_role(brief)
                state = retry(lambda: self.discovery.state(brief), brief)
                return state in ("Pending", "Pending:Wait") or state.startswith("Warmed:")
        return False

    def before_command(self) -> None:
        """Wait until neither we nor the guard need anything more that a command could break."""
        if not self._guard_has_loaded:
            self._loaded.wait(LOAD_SECONDS)
            if not self._guard.wait_until_there(loaded=True):
                warning = "the guard did not start, so a kill of the runner would not be signalled"
                self._ledger.warn(warning)
                log.warning("unguarded", detail=warning)
            self._guard_has_loaded = True

    def _meet_aws(self) -> None:
        ledger, aws = self._ledger, self.aws
        try:
            if not imds.is_disabled() and ledger.record.phase not in CFN_INIT:  # that works off EC2 too
                instance_id = aws.instance.identity(Deadline(IMDS_SECONDS), fresh=True).id
                if instance_id != ledger.record.instance_id:
                    ledger.update(instance_id=instance_id)
        except AgentError as error:
            self._imds_error = error
        finally:
            self._identified.set()
        # On the way out of a warm pool, the launch hook's timer is already running during `on_boot`.
        may_be_held = ledger.record.phase in LIFE or (ledger.record.phase == ON_BOOT and ledger.request.watch.group)
        if self._imds_error or imds.is_disabled() or not may_be_held:
            return
        with contextlib.suppress(AgentError):
            aws.instance.keys(Deadline(3))
        self.discovery.target(Deadline(2))
        if ledger.record.phase in (LAUNCH, ON_SERVICE):
            in_background(self._find_stack)
        self.configured.wait(5)  # a config that is slow to come must not let the hook time out
        send_heartbeats(ledger, self.discovery, self._heartbeats, self.configured, self.aftercare.ask_group)

    def _find_stack(self) -> None:
        self.configured.wait(1)
        listening = self._ledger.request.listening
        if listening.cloudformation and not (listening.stack and listening.resource):
            with contextlib.suppress(AgentError):
                self.discovery.stack(Deadline(10))

    def _load_clients(self) -> None:
        try:
            if self._ledger.record.phase in (*LIFE, HEALTH):
                self._identified.wait(0.2)  # clients made for the right region need not be made again
                self.aws.load_signal_clients(s3=False)
                self.configured.wait()
                self.aws.load_signal_clients(s3=bool(self._ledger.request.listening.evidence))
        finally:
            self._loaded.set()
