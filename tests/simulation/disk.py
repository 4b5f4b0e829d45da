"""The disk and /run, behind the interface of the agent's Store."""

import copy
import errno

from agent.state.store import Unreadable

DAMAGED = object()


class Files:
    """The files of one phase, either on the disk or in /run."""

    def __init__(self):
        self.record = None
        self.request = None
        self.steps = None
        self.synced = None  # These are the steps that would outlast a power cut.
        self.witness = None
        self.reserve = False
        self.notes = {}
        self.private = {}


class Disk:
    def __init__(self):
        self.durable = {}
        self.runtime = {}
        self.marker = None

    def cut_power(self):
        self.runtime = {}
        for files in self.durable.values():
            files.steps = None if files.synced is None else list(files.synced)

    def record(self, phase):
        for place in (self.runtime, self.durable):
            files = place.get(phase)
            if files and files.record:
                return files.record
        return None


class Directory(str):
    def __truediv__(self, name):
        return f"{self}/{name}"


class ModelStore:
    def __init__(self, machine, phase):
        self.layout = machine.layout
        self.machine = machine
        self.phase = phase
        self._world = machine.world
        self._disk = machine.world.disk
        self.directory = Directory(phase)
        self.journal_path = self.directory
        self.commands = phase  # This is all that `kill_commands` needs, to know whose they are.

    def load(self):
        if self._world.faults.active.get("no file descriptors"):
            raise OSError(errno.EMFILE, "Too many open files")
        record = self._disk.record(self.phase)
        if record is DAMAGED:
            raise Unreadable(self.directory)
        return record

    def peek(self):
        try:
            return self.load()
        except Unreadable:
            return None

    def request(self):
        for place in (self._disk.runtime, self._disk.durable):
            files = place.get(self.phase)
            if files and files.request:
                return files.request
        return None

    def private(self, name):
        return copy.deepcopy(self._durable().private.get(name))

    def save_private(self, name, value):
        self._write().private[name] = copy.deepcopy(value)

    def steps(self):
        steps = self._durable().steps
        if steps is None:
            raise Unreadable(self.journal_path)
        return list(steps)

    def known_steps(self, record):
        if not record.planned:
            return []
        return list(self._durable().steps or ())

    def succeeded_on(self):
        return self._durable().witness

    def is_report_only(self):
        request = self._durable().request
        return bool(request and request.flags.report_only)

    def has_reserve(self):
        return self._durable().reserve

    def is_erased(self):
        return self.phase not in self._disk.durable and not self._world.has_runtime

    def is_outdated(self, record):
        return False

    def note_boot(self, record):
        pass

    def hold(self):
        pass

    def save(self, record):
        try:
            self._write().record = record
            self._runtime().record = None
        except OSError:
            self._runtime().record = record
            self._world.judge.stored(self.machine, record, durably=False)
            raise
        self._world.judge.stored(self.machine, record, durably=True)

    def save_verdict(self, record):
        files = self._write(with_reserve=True)
        files.record = record
        files.reserve = False
        self._runtime().record = None
        self._world.judge.stored(self.machine, record, durably=True)

    def save_witness(self, instance_id):
        self.machine.point()
        if not self._world.faults.active.get("read-only disk"):
            self._made(self._disk.durable).witness = instance_id

    def save_request(self, request):
        try:
            self._write().request = request
        finally:
            self.machine.check_alive()
            self._runtime().request = request

    def reserve(self):
        self._write().reserve = True

    def start_journal(self, steps):
        files = self._write()
        files.steps = list(steps)
        files.synced = list(steps)

    def mend_journal(self):
        self._write()

    def append_step(self, index, step, *, sync):
        files = self._write()
        if files.steps is None:
            raise OSError(errno.ENOENT, "No such file or directory")
        files.steps[index] = step
        if sync:
            files.synced = list(files.steps)

    def restore(self):
        files = self._durable()
        return not (files.record and files.steps is not None)

    def erase(self):
        self.set_aside()
        self._disk.runtime.pop(self.phase, None)

    def set_aside(self):
        self.machine.point()
        self._world.judge.end_if_unfenced(self.machine, self.phase)
        if not self._world.faults.active.get("read-only disk"):
            self._disk.durable.pop(self.phase, None)

    def recall(self, name):
        files = self._disk.runtime.get(self.phase)
        return files.notes.get(name) if files else None

    def remember(self, name, value, mode=0o600):
        self.machine.check_alive()
        self._runtime().notes[name] = value

    def _durable(self):
        return self._disk.durable.get(self.phase) or _NOTHING

    def _runtime(self):
        return self._made(self._disk.runtime)

    def _made(self, place):
        if self.phase not in place:
            place[self.phase] = Files()
        return place[self.phase]

    def _write(self, with_reserve=False):
        self.machine.point()
        active = self._world.faults.active
        self._world.kernel.changed = True
        if active.get("read-only disk"):
            raise OSError(errno.EROFS, "Read-only file system")
        uses_reserve = with_reserve and self._durable().reserve
        if active.get("full disk") and not uses_reserve:
            raise OSError(errno.ENOSPC, "No space left on device")
        return self._made(self._disk.durable)


_NOTHING = Files()
