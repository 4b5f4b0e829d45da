"""Holds a process at each durable write until the test lets it go on. The product has no hook for this."""

import _socket
import contextlib
import os
import sys


def install():
    address = "\0" + os.environ["TEST_CRASH_POINTS"]

    def reach(what):
        channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        with contextlib.suppress(OSError), contextlib.closing(channel):
            channel.connect(address)
            channel.send(f"{os.getpid()} {what}".encode())
            channel.recv(1)

    def on_event(event, arguments):
        # Between two renames, what is on the disk does not change, but for the journal.
        if event == "os.rename" and "/var/lib/" in str(arguments[1]):
            reach(f"before the rename to {str(arguments[1]).rpartition('/bootstrap-agent/')[2]}")
        elif event == "os.rename" and str(arguments[1]).startswith(os.environ["WORK"]):
            reach("before a step's rename")

    def fsync(fd, real=os.fsync):
        real(fd)
        if os.readlink(f"/proc/self/fd/{fd}").endswith("steps.jsonl"):
            reach("after a line of the journal")

    sys.addaudithook(on_event)
    os.fsync = fsync
