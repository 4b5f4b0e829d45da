"""`fleet`: explains failed boots from the evidence that they left."""

from __future__ import annotations

import argparse
import json
import os
import re
import time

from agent.cli.arguments import Parser, positive_duration
from agent.cli.output import say, say_masked
from agent.durations import DAY, show_duration
from agent.errors import AgentError, Missing
from agent.promise.record import FAILED
from agent.state.boot_line import FOLDER, key_from, stamp_of
from agent.terminal import ERASE_LINE, STDERR, STDOUT, printable, wants_colour
from agent.tools.fleet.causes import analyse
from agent.tools.fleet.places import Place, place_of
from agent.tools.fleet.reading import LARGEST_STATUS, MOST_FOLDER_KEYS, Reading, from_line, read_window
from agent.tools.fleet.screen import one_line, screen

# The first release put these lines in a summary too. They were true only while the instance was there.
_OUTDATED_SUMMARY_LINE = r"(?m)^(next: .*|  \w+ +pending *)\n"
_FIRST_PROGRESS_SECONDS = 1
_LIVE_PROGRESS_SECONDS = 0.1
_PLAIN_PROGRESS_SECONDS = 5


def parse_fleet(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "fleet",
        "Show the boots under an evidence prefix, by cause; or one of them, after its instance has gone.\n"
        "It uses your own AWS credentials. Exits 0 whatever it finds, and 1 if it cannot read.",
        "s3://acme-logs/boot/",
        "s3://acme-logs/boot/ --since 2h --group web --json",
        "s3://acme-logs/boot/ i-0123456789abcdef0",
    )
    parser.add_argument("url", metavar="URL", help="the config's `evidence`, or a folder that holds a copy of it")
    parser.add_argument("instance", metavar="INSTANCE_ID", nargs="?", help="show that boot, as `status` would have")
    parser.add_argument(
        "--since", metavar="D", type=positive_duration, default=DAY, help="how far back to look (default: 1d)"
    )
    parser.add_argument("--group", metavar="NAME", help="only this Auto Scaling group's")
    parser.add_switch("--json", help="print JSON, with every cause and instance")
    parser.add_switch("--all-folders", help="list every instance's folder, for failures whose summary was not uploaded")
    options = parser.parse_intermixed_args(arguments)
    if options.instance and not re.fullmatch(r"i-\w+", options.instance):
        parser.error(f'"{options.instance}" is not an instance\'s id')
    return options


def fleet(arguments: list[str]) -> int:
    options = parse_fleet(arguments)
    place = place_of(options.url)
    now = time.time()
    since = max(0, now - options.since)

    if options.instance:
        say(_describe_instance(place, options.url, options.instance, stamp_of(since), as_json=options.json))
    else:
        _show_fleet(place, options, since, now)
    return 0


def _show_fleet(place: Place, options: argparse.Namespace, since: float, now: float) -> None:
    progress = _Progress()
    reading = read_window(place, stamp_of(since), options.all_folders, progress.show)
    progress.erase()

    boots = reading.boots
    if options.group is not None:
        boots = [boot for boot in boots if boot.group_name == options.group]
    analysis = {**analyse(boots), "skipped": reading.skipped}

    if options.json:
        say(json.dumps(analysis, indent=2))
    else:
        failed_at = [boot.ended_at for boot in boots if boot.state == FAILED]
        say(screen(analysis, failed_at, since, now, colour=wants_colour(STDOUT)))
        if analysis["causes"]:
            first_cause = analysis["causes"][0]
            instance_id = one_line(first_cause["instances"][-1])
            say_masked(f"\nnext: bootstrap-agent fleet {options.url} {instance_id}", fd=STDOUT)

    _note_what_was_left_out(reading, options.group)


def _note_what_was_left_out(reading: Reading, group: str | None) -> None:
    if reading.skipped:
        say_masked(f"note: {reading.skipped} objects were skipped, as damaged or not the agent's")

    without_group = [boot for boot in reading.boots if not boot.group_name]
    if group and without_group:
        say_masked(f"note: {len(without_group)} runs name no group, and were left out")

    if not reading.has_all_folders:
        limit = f"{MOST_FOLDER_KEYS:,} keys"
        say_masked(f"note: failures with no summary were looked for in {limit} only; see --all-folders")


def _describe_instance(place: Place, url: str, instance_id: str, since: str, *, as_json: bool) -> str:
    items = list(place.items(f"{instance_id}/"))
    name = "/status.json" if as_json else "/summary.txt"
    summaries = [item for item in items if item.key.endswith(name) and item.size <= LARGEST_STATUS]
    if not summaries:
        return _describe_from_line(place, instance_id, since, as_json=as_json)

    # The latest summary has every phase that there had been by then.
    latest = max(summaries, key=lambda item: item.modified)
    text = place.read(latest).decode("utf-8", "replace")
    if as_json:
        try:
            return json.dumps(json.loads(text), indent=2)
        except (ValueError, RecursionError):
            raise AgentError("state_unreadable", f"the status of {instance_id} is damaged") from None

    text = re.sub(_OUTDATED_SUMMARY_LINE, "", text).rstrip()
    files = ", ".join(item.key.removeprefix(f"{instance_id}/") for item in items)
    return printable(f"{text}\nmore in {url.rstrip('/')}/{instance_id}/: {files}")


def _describe_from_line(place: Place, instance_id: str, since: str, *, as_json: bool) -> str:
    """A good boot leaves no folder of evidence, but only its line."""
    items = [item for item in place.items(FOLDER, key_from(since)) if f"-{instance_id}-" in item.key]
    if not items:
        hint = "a good boot leaves a line only with `successes: true` or --report-only, and is sought as far as --since"
        raise Missing("not_found", f"there is no evidence of {instance_id}", hint)

    boot = from_line(place, items[-1])
    if not boot:
        raise AgentError("state_unreadable", f"the line of {instance_id} is damaged")
    if as_json:
        return json.dumps(boot._asdict(), indent=2)

    lines = [f"{boot.phase} {boot.state} on {instance_id} after {show_duration(boot.seconds)} (ended {boot.ended_at})"]
    if boot.report_only:
        lines[0] += ", report only"
    details = {
        "config": boot.config,
        "fingerprint": boot.fingerprint,
        "agent": boot.agent_version,
        "message": boot.message,
    }
    for label, value in details.items():
        if value:
            lines.append(f"{label}: {value}")
    for step in boot.slowest:
        lines.append(f"  {step['name']}: {show_duration(step['seconds'])}")
    lines = [one_line(line) for line in lines]

    for warning in boot.warnings:
        lines.append("warning: " + printable(warning).replace("\n", " "))
    return "\n".join(lines)


class _Progress:
    """Shows on stderr how many runs have been read, once the reading has taken a while."""

    def __init__(self) -> None:
        self._is_terminal = os.isatty(STDERR)
        self._due_at = time.monotonic() + _FIRST_PROGRESS_SECONDS

    def show(self, count: int) -> None:
        now = time.monotonic()
        if now < self._due_at:
            return

        if self._is_terminal:
            self._due_at = now + _LIVE_PROGRESS_SECONDS
            say(f"\rread {count:,} runs", fd=STDERR, end="")
        else:
            self._due_at = now + _PLAIN_PROGRESS_SECONDS
            say(f"read {count:,} runs", fd=STDERR)

    def erase(self) -> None:
        if self._is_terminal:
            say(ERASE_LINE, fd=STDERR, end="")
