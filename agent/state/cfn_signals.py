"""Reads what a script has told the stack by itself. AWS's cfn-signal and ours both log it first, in the same words.

The log may hold signals that the image's builder sent, and its times have no zone. So the agent notes which signals
the log held as the boot began, and takes the others for this instance's.
"""

from __future__ import annotations

import contextlib
import json
import re
from typing import Callable, NamedTuple

from agent.host.cloud_init import tail
from agent.host.durable import write_file
from agent.host.layout import Layout
from agent.promise.phases import LAUNCH, LAUNCH_HOOK, PHASES
from agent.promise.record import Record
from agent.state.request import Request
from agent.state.run import Run
from agent.state.store import Store

SIGNAL_LOG_LINE = "Signaling resource {} in stack {} with unique ID {} and status {}"
NOT_SENT = "That signal was not sent"
EARLIER_SIGNALS = "earlier-signals"  # This names the note, both under /run for the boot and in a run's own files.
_LOG_BYTES = 1 << 20
_LINE = re.compile(
    r"(?m)^(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}) \[\w+\] "
    + SIGNAL_LOG_LINE.format("(.*)", "(.*)", "(.*)", "(SUCCESS|FAILURE)")
    + rf"$(\n.*{NOT_SENT})?"
)


class Sent(NamedTuple):
    resource: str
    stack: str
    sender: str
    status: str
    was_refused: bool = False  # The stack has not heard it, but it still shows how the script thought it went.

    def is_to(self, stack: str, resource: str) -> bool:
        """Either side may name the stack by its ARN."""
        return resource == self.resource and _stack_name(stack) == _stack_name(self.stack)


def note_boot(layout: Layout) -> list[str]:
    """Return the signals that the log held at the first call in this boot. Each way into the agent calls this."""
    path = layout.runtime / f"{EARLIER_SIGNALS}.json"
    with contextlib.suppress(OSError, ValueError):
        return list(json.loads(path.read_bytes()))

    earlier = list(_read_log(layout))
    with contextlib.suppress(OSError):
        write_file(path, json.dumps(earlier).encode(), sync=False)
    return earlier


def note_run(run: Run) -> None:
    """Keep the note with the run, so that the signals sent during it still count after a reboot."""
    if run.store.private(EARLIER_SIGNALS) is not None:
        return

    layout = run.machine.layout
    if _answers_for_the_boot(run.record, run.request):
        run.save_private(EARLIER_SIGNALS, note_boot(layout))
    else:
        run.save_private(EARLIER_SIGNALS, list(_read_log(layout)))


def sent_during(store: Store, record: Record, request: Request, ask_instance_id: Callable[[], str]) -> list[Sent]:
    """Return the signals that scripts have logged during this run, oldest first."""
    logged = _read_log(store.layout)
    if not logged:
        return []

    earlier = store.private(EARLIER_SIGNALS)
    if earlier is None:
        earlier = note_boot(store.layout)

    # On an image with no boot unit, the userdata may have signalled before the agent could take its note.
    is_launch = record.phase == LAUNCH and _answers_for_the_boot(record, request)
    own_id = None
    if is_launch and earlier:
        own_id = ask_instance_id()

    return [sent for key, sent in logged.items() if key not in earlier or sent.sender == own_id]


def _answers_for_the_boot(record: Record, request: Request) -> bool:
    is_by_hand = bool(record.not_a_launch) and not request.after_cloud_init
    return PHASES[record.phase].hook == LAUNCH_HOOK and not is_by_hand


def _read_log(layout: Layout) -> dict[str, Sent]:
    """Return each logged signal under a key that tells it from any other, even after the log has been rotated."""
    text = tail(layout.cfn_log, _LOG_BYTES).decode("utf-8", "replace")
    signals = {}
    for stamp, resource, stack, sender, status, not_sent in _LINE.findall(text):
        key = f"{stamp} {resource} {sender} {status}"
        signals[key] = Sent(resource, stack, sender, status, was_refused=bool(not_sent))
    return signals


def _stack_name(name_or_arn: str) -> str:
    if "/" in name_or_arn:
        return name_or_arn.split("/")[1]
    return name_or_arn
