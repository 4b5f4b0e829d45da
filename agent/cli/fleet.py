"""`fleet`."""

from __future__ import annotations

import argparse
import json
import os
import re
import time
from typing import Callable

from agent.cli.arguments import Parser, positive_duration
from agent.cli.output import say, tell
from agent.durations import show_duration
from agent.errors import AgentError, Missing
from agent.promise.record import FAILED
from agent.state.boot_line import FOLDER, key_from, stamp_of
from agent.terminal import printable, wants_colour
from agent.tools.fleet.causes import analyse
from agent.tools.fleet.places import Place, place_of
from agent.tools.fleet.reading import LARGEST_STATUS, MOST_FOLDER_KEYS, from_line, read_window
from agent.tools.fleet.screen import one_line, screen

DAY = 86400


def parse_fleet(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "fleet",
        "Show the boots under an evidence prefix, by cause; or one of them, after its instance has gone.\n"
        "It uses your own AWS credentials. Exits 0 whatever it finds, and 1 if it cannot read.",
        "s3://acme-logs/boot/",
        "s3://acme-logs/boot/ --since 2h --group web --json",
        "s3://acme-logs/boot/ i-0123456789abcdef0",
    )
    add = parser.add_argument
    add("url", metavar="URL", help="the config's `evidence`, or a folder that holds a copy of it")
    add("instance", metavar="INSTANCE_ID", nargs="?", help="show that boot, as `status` would have")
    add("--since", metavar="D", type=positive_duration, default=DAY, help="how far back to look (default: 1d)")
    add("--group", metavar="NAME", help="only this Auto Scaling group's")
    add("--json", action="store_true", help="print JSON, with every cause and instance")
    add("--all-folders", action="store_true", help="list every instance's folder, for failures that left no line")
    options = parser.parse_intermixed_args(arguments)
    if options.instance and not re.fullmatch(r"i-\w+", options.instance):
        parser.error(f'"{options.instance}" is not an instance\'s id')
    return options


def fleet(arguments: list[str]) -> int:
    options = parse_fleet(arguments)
    place, now = place_of(options.url), time.time()
    since = max(0, now - options.since)
    if options.instance:
        say(_one_boot(place, options.url, options.instance, stamp_of(since), as_json=options.json))
        return 0
    reading = read_window(place, stamp_of(since), options.all_folders, _progress())
    say("\r\x1b[K" if os.isatty(2) else "", fd=2, end="")
    boots = [boot for boot in reading.boots if options.group in (None, boot.group_name)]
    found = {**analyse(boots), "skipped": reading.skipped}
    if options.json:
        say(json.dumps(found, indent=2))
    else:
        failed_at = [boot.ended_at for boot in boots if boot.state == FAILED]
        say(screen(found, failed_at, since, now, colour=wants_colour(1)))
        if found["causes"]:
            tell(f"\nnext: bootstrap-agent fleet {options.url} {one_line(found['causes'][0]['instances'][-1])}", fd=1)
    if reading.skipped:
        tell(f"note: {reading.skipped} objects were skipped, as damaged or not the agent's")
    if options.group and (nameless := sum(not boot.group_name for boot in reading.boots)):
        tell(f"note: {nameless} runs name no group, and were left out")
    if not reading.has_all_folders:
        tell(f"note: failures that left no line were looked for in {MOST_FOLDER_KEYS:,} keys only; see --all-folders")
    return 0


def _one_boot(place: Place, url: str, instance_id: str, since: str, *, as_json: bool) -> str:
    """The latest summary has every phase that there had been by then."""
    items = list(place.items(f"{instance_id}/"))
    name = "/status.json" if as_json else "/summary.txt"
    if not (shown := [item for item in items if item.key.endswith(name) and item.size <= LARGEST_STATUS]):
        return _good_boot(place, instance_id, since, as_json=as_json)
    text = place.read(max(shown, key=lambda item: item.modified)).decode("utf-8", "replace")
    if as_json:
        try:
            return json.dumps(json.loads(text), indent=2)
        except (ValueError, RecursionError):
            raise AgentError("state_unreadable", f"the status of {instance_id} is damaged") from None
    # The first release wrote these too. They were true only while the instance was there.
    text = re.sub(r"(?m)^(next: .*|  \w+ +pending *)\n", "", text).rstrip()
    files = ", ".join(item.key.partition("/")[2] for item in items)
    return printable(f"{text}\nmore in {url.rstrip('/')}/{instance_id}/: {files}")


def _good_boot(place: Place, instance_id: str, since: str, *, as_json: bool) -> str:
    if not (items := [item for item in place.items(FOLDER, key_from(since)) if f"-{instance_id}-" in item.key]):
        hint = "a good boot leaves a line only with `successes: true`, and it is looked for only as far as --since"
        raise Missing("not_found", f"there is no evidence of {instance_id}", hint)
    if not (boot := from_line(place, items[-1])):
        raise AgentError("state_unreadable", f"the line of {instance_id} is damaged")
    if as_json:
        return json.dumps(boot._asdict(), indent=2)
    lines = [f"{boot.phase} {boot.state} on {instance_id} after {show_duration(boot.seconds)} (ended {boot.ended_at})"]
    lines += [f"{key}: {value}" for key in ("config", "fingerprint", "message") if (value := getattr(boot, key))]
    lines += [f"  {step['name']}: {show_duration(step['seconds'])}" for step in boot.slowest]
    return "\n".join(map(one_line, lines))


def _progress() -> Callable[[int], None]:
    is_live, due = os.isatty(2), time.monotonic() + 1

    def show(count: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + (0.1 if is_live else 5)
            say(f"\rread {count:,} runs" if is_live else f"read {count:,} runs\n", fd=2, end="")

    return show
