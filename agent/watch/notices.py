"""Polls IMDS for the watcher, to learn the group's target state and any Spot interruption."""

from __future__ import annotations

from agent.aws.instance import read_notice
from agent.errors import AgentError
from agent.host import systemd
from agent.logs import log
from agent.promise import life
from agent.promise.life import Notice, Records
from agent.run.parts import Parts

_IMDS_SECONDS = 2


class NoticePoller:
    """It logs only changes, so that a watch of months does not fill the log."""

    def __init__(self, parts: Parts) -> None:
        self._machine = parts.machine
        self._imds = parts.imds()
        self._previous: Notice | None = None
        self._spot: str | None = None  # Unlike the previous notice's, this outlasts an outage of IMDS.

    def blank(self) -> Notice:
        """Return a notice that has nothing from IMDS in it."""
        return Notice(self._machine.boot_id(), self._machine.wall_time())

    def poll(self, records: Records, *, with_spot: bool) -> Notice:
        """The notice's target is None if IMDS does not answer."""
        notice = self.blank()
        try:
            target, spot = read_notice(self._imds, self._machine.deadline(_IMDS_SECONDS), with_spot=with_spot)
        except AgentError as error:
            self._report_outage(error)
        else:
            if life.has_notice_lapsed(records, spot, notice.wall):
                spot = ""
            self._spot = life.spot_notice(records, self._spot, spot)
            notice = notice._replace(target=target, spot=self._spot)
            self._report_change(notice)

        self._previous = notice
        return notice

    def _report_outage(self, error: AgentError) -> None:
        is_reported = self._previous is not None and self._previous.target is None
        if not is_reported:
            log.warning("imds_lost", error=str(error))

    def _report_change(self, notice: Notice) -> None:
        previous = self._previous
        if previous and previous.target == notice.target and previous.spot == notice.spot:
            return

        target = notice.target or "none"
        if notice.spot:
            log.info("watching", target=target, spot=notice.spot)
        else:
            log.info("watching", target=target)
        systemd.show_status(f"watching; target state: {target}")
