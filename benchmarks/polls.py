"""Runs the watcher's rounds with no pause between them: `polls.py COUNT RESULT_FILE`."""

import json
import os
import re
import sys
import time
from pathlib import Path

from agent.host.machine import this_machine
from agent.logs import start_logging
from agent.run.parts import Parts
from agent.watch.watcher import Watcher


def memory_mb(pid, kind):
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    line = re.search(rf"^{kind}: +(?P<kilobytes>\d+) kB", rollup, re.MULTILINE)
    return int(line["kilobytes"]) * 1024 / 1e6


def main(count, result):
    machine = this_machine()
    layout = machine.layout
    start_logging(layout.agent_log, process="watcher")
    watcher = Watcher(Parts(machine), stays=True)

    def figures_after(polls):
        for _ in range(polls):
            watcher.run_round()
        return {
            "resident": memory_mb("self", "Rss"),
            "files": len(os.listdir("/proc/self/fd")),
            "log": layout.agent_log.stat().st_size,
            "cpu": time.process_time(),
        }

    warmed_up = figures_after(max(10, count // 100))
    at_the_end = figures_after(count)
    Path(result).write_text(json.dumps([warmed_up, at_the_end]))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
