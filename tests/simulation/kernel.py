"""Processes and threads on a clock of our own. One runs at a time, so a seed always plays the same way."""

import heapq
import itertools

import greenlet

TICK = 1e-6
MOST_WAITS = 100_000  # This is for one life. A usual one has a few hundred.


class Dead(greenlet.GreenletExit):
    """Raised in the threads of a process that has died, so that they do nothing more."""


class Spinning(BaseException):
    """The agent must not catch it."""


class Timer:
    """The time of something that can stand still, or begin again: a machine's monotonic clock."""

    def __init__(self, kernel):
        self.kernel = kernel
        self.zero = 0.0

    def now(self):
        return self.kernel.now - self.zero

    def wait(self, condition, seconds):
        self.kernel.waits += 1
        if self.kernel.waits > MOST_WAITS:
            raise Spinning("something waits again and again, and time does not pass")
        if condition():
            return True
        if seconds <= 0:
            return False
        kernel = self.kernel
        thread = kernel.current
        if thread is None or not thread.process.alive:
            raise Dead
        thread.condition = condition
        thread.until = self.now() + seconds + TICK
        if seconds != float("inf"):
            kernel.wake(thread, seconds + 2 * TICK)
        kernel.main.switch()
        return bool(condition())

    def sleep(self, seconds):
        self.wait(never, seconds)


def never():
    return False


class Thread(greenlet.greenlet):
    __slots__ = ("condition", "process", "turn", "until")


class Process:
    def __init__(self, kernel, name, clock):
        self.kernel = kernel
        self.name = name
        self.clock = clock
        self.pid = next(kernel.pids)
        self.alive = True
        self.frozen = 0
        self.returncode = None
        self.threads = []
        self.on_exit = None
        self.writer = None

    def start_thread(self, work, delay=0.0):
        thread = Thread(work, self.kernel.main)
        thread.process = self
        thread.condition = None
        thread.until = 0.0
        thread.turn = 0
        self.threads.append(thread)
        self.kernel.wake(thread, delay)

    def exit(self, code):
        if self.alive:
            self.alive = False
            self.returncode = code
            self.kernel.dying.append(self)
            self.kernel.changed = True
            if self.on_exit:
                self.on_exit(self)

    def thaw(self):
        self.frozen -= 1
        if not self.frozen:
            for thread in self.threads:
                # One that froze in a write goes first: it holds a lock that all greenlets share.
                self.kernel.wake(thread, 0 if thread is self.writer else TICK)


class Kernel:
    def __init__(self):
        self.now = 0.0
        self.current = None
        self.main = greenlet.getcurrent()
        self.pids = itertools.count(100)
        self.processes = []
        self.dying = []
        self.waits = 0
        self.changed = False  # Something has changed that another process may be waiting for.
        self._queue = []
        self._order = itertools.count()

    def spawn(self, name, clock):
        process = Process(self, name, clock)
        self.processes.append(process)
        return process

    def later(self, seconds, action):
        heapq.heappush(self._queue, (self.now + seconds, next(self._order), action, None))

    def wake(self, thread, seconds):
        thread.turn = next(self._order)
        heapq.heappush(self._queue, (self.now + seconds, thread.turn, None, thread))

    def run(self, is_over):
        queue = self._queue
        while queue and not is_over():
            at, order, action, thread = heapq.heappop(queue)
            if thread is None:
                self.now = at
                self.changed = True
                action()
            elif order == thread.turn and thread.process.alive and not thread.process.frozen:
                self.now = at
                self._resume(thread)
            else:
                continue
            if self.dying:
                self._bury()
            changed = self.changed
            self.changed = False
            affected = self.processes if changed else [thread.process]
            for process in affected:
                self._recheck(process, thread)

    def shut_down(self):
        for process in self.processes:
            process.on_exit = None
            process.exit(-9)
        self._bury()

    def _resume(self, thread):
        left = thread.until - thread.process.clock.now()
        if left > TICK and thread.condition and not _holds(thread.condition):
            # The thread was woken early, as by a thaw.
            if left != float("inf"):
                self.wake(thread, left + TICK)
            return
        self.current = thread
        thread.condition = None
        thread.switch()
        self.current = None
        if thread.dead:
            thread.process.threads.remove(thread)

    def _recheck(self, process, just_ran):
        if not process.alive or process.frozen:
            return
        for thread in process.threads:
            is_waiting = thread.condition and thread.condition is not never
            if is_waiting and thread is not just_ran and _holds(thread.condition):
                thread.condition = None
                self.wake(thread, 0.01)

    def _bury(self):
        while self.dying:
            process = self.dying.pop()
            self.processes.remove(process)
            for thread in process.threads:
                if thread:
                    thread.throw(Dead)


def _holds(condition):
    try:
        return condition()
    except OSError:  # The thread will meet the error too.
        return True
