"""Makes the agent's processes run short of something, while the machine itself has plenty.

A shortage lasts as long as a file of its name exists. Each refusal leaves a mark, so that a test can wait for some.
"""

import errno
import os
import sys
import threading


def install():
    folder = os.environ["TEST_SHORTAGES"]

    def is_short(name):
        if not os.path.exists(f"{folder}/{name}"):
            return False
        os.mkdir(f"{folder}/refusal-{os.urandom(8).hex()}")
        return True

    def on_event(event, arguments):
        if event == "subprocess.Popen" and is_short("processes"):
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        if event == "subprocess.Popen" and is_short("pipes"):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if event == "open" and str(arguments[0]).endswith("record.json") and is_short("records"):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE), str(arguments[0]))

    def start(thread, real=threading.Thread.start):
        if is_short("threads"):
            raise RuntimeError("can't start new thread")
        real(thread)

    sys.addaudithook(on_event)
    threading.Thread.start = start  # Not every Python raises an audit event for this.


class Shortages:
    """The test's side. The names are threads, processes, pipes and records."""

    def __init__(self, host):
        self.folder = host.directory / "shortages"
        self.folder.mkdir()
        host.env["TEST_SHORTAGES"] = str(self.folder)

    def begin(self, name):
        (self.folder / name).touch()

    def end(self, *names):
        for name in names:
            (self.folder / name).unlink()

    def refusals(self):
        return len(list(self.folder.glob("refusal-*")))
