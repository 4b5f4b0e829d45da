"""Stops a runner just before its nth sync or rename on the durable disk. The product has no hook for this."""

import itertools
import json
import os
import signal
import sys


def install():
    plan = json.loads(os.environ["TEST_CRASH_PLAN"])
    with open("/proc/self/cmdline") as file:
        if plan["process"] not in file.read() or os.path.exists(plan["flag"]):
            return
    points = itertools.count()

    def reach(what):
        if next(points) == plan["at"]:
            with open(plan["flag"], "w") as file:
                file.write(f"{os.getpid()} {what}")
            os.kill(os.getpid(), signal.SIGSTOP)

    def on_event(event, arguments):
        # Between two renames, what is on the disk does not change, but for the journal.
        if event == "os.rename" and "/run/bootstrap-agent/" not in str(arguments[1]):
            reach(f"before the rename to {arguments[1]}")

    def fsync(fd, real=os.fsync):
        real(fd)
        if os.readlink(f"/proc/self/fd/{fd}").endswith("steps.jsonl"):
            reach("after a line of the journal")

    sys.addaudithook(on_event)
    os.fsync = fsync
