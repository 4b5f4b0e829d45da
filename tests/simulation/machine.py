"""The instance: its power, its systemd, and the Machine and Parts that each of the agent's processes is given."""

import errno
import signal

from agent.errors import AgentError
from agent.host.layout import Layout
from agent.host.machine import Machine
from agent.promise.delivery import Answer
from agent.promise.record import DELIVERED, Owner
from agent.promise.second_run import IMAGE
from agent.run import start
from agent.run.hold import hold_shutdown
from agent.run.parts import Parts
from agent.signals.listener import Listener
from agent.signals.listeners import LISTENERS
from agent.signals.wait_handle import WaitHandle
from agent.watch.drain_wait import wait_for_hook
from agent.watch.hooks import find_open_hook
from agent.watch.resume import resume

from .cloud import ModelAws, ModelDiscovery
from .disk import ModelStore
from .engine import ModelEngine
from .kernel import Dead, Timer
from .userdata import Call

LAYOUT = Layout("/proc/no-such-root")  # Nothing can be made there, should the model leave a real file in use.
START_SECONDS = 0.3
COMMANDS = {
    "_run": start.run_queued,
    "_guard": start.guard,
    "resume": resume,
    "_hooks": find_open_hook,
    "_drain_wait": wait_for_hook,
}
IMAGE_UNIT = "bootstrap-agent-cloud-init.service"
HOLD_SECONDS = 150  # This is the hold unit's TimeoutStopSec.


class Host:
    def __init__(self, world):
        self.world = world
        self.kernel = world.kernel
        self.clock = Timer(world.kernel)
        self.boots = 0
        self.booted_at = 0.0
        self.state = "off"
        self.processes = {}
        self.locks = {}
        self.units = {}
        self.commands = {}  # Each phase's runner is waiting for its command here, or was when it died.
        self.has_guarded = False
        self.has_hold = False  # The hold unit has been started in this boot.
        self.shutdown = None  # This is the kind of shutdown that has begun.
        self.shutdown_at = 0.0
        self.is_shutdown_announced = False
        self._hibernated_at = 0.0
        self.woken_at = -99.0

    def boot(self):
        self.boots = self.boots + 1
        self.state = "on"
        self.booted_at = self.kernel.now - 10
        self.clock.zero = self.booted_at
        self.world.note("boot")
        self.start_unit("bootstrap-agent.service")
        self.world.cloud_init.boot()
        userdata = self.world.setup.userdata
        if userdata.has_image_flag:
            self.kernel.later(userdata.image_flag_after, lambda: self.start_unit(IMAGE_UNIT))

    def cut_power(self):
        self.state = "off"
        self.units = {}
        self.has_hold = False
        self.shutdown = None
        self.is_shutdown_announced = False
        self.commands.clear()
        for process in list(self.processes.values()):
            process.exit(-9)
        self.world.disk.cut_power()
        self.world.note("power off")

    def shut_down(self, shutdown, then=None):
        """Shut down in good order. What the hold unit is ordered after is stopped only once `_hold` has ended."""
        self.state = "stopping"
        self.shutdown = shutdown
        self.shutdown_at = self.kernel.now
        self.world.note("shutting down")
        if not self.has_hold:
            self._stop_all(then)
            return
        for process in list(self.processes.values()):
            if not _is_held(process):
                self.signal(process, signal.SIGTERM)
        hold = self.spawn("_hold", hold_shutdown)

        def go_on(_):
            self._ended(hold, None)
            if self.state == "stopping":
                self._stop_all(then)

        hold.on_exit = go_on
        self.kernel.later(HOLD_SECONDS, lambda: hold.exit(-signal.SIGKILL))

    def _stop_all(self, then):
        """Send TERM to all. The power goes a few seconds later."""
        boot = self.boots
        self.world.note("TERM to all")
        for process in list(self.processes.values()):
            self.signal(process, signal.SIGTERM)

        def end():
            if self.boots == boot and self.state == "stopping":
                self.cut_power()
                if then:
                    then()

        self.kernel.later(3, end)

    def hibernate(self):
        self.state = "hibernated"
        self._hibernated_at = self.kernel.now
        self.world.note("hibernated")
        for process in self.processes.values():
            process.frozen += 1

    def wake(self):
        self.state = "on"
        self.clock.zero += self.kernel.now - self._hibernated_at
        self.woken_at = self.kernel.now
        self.world.note("woken")
        for process in list(self.processes.values()):
            process.thaw()

    def new_process(self, name, parent=None, phase=""):
        process = self.kernel.spawn(name, self.clock)
        process.caller = ""  # For a `run`, it is "cloud-init", "image" or "hand".
        process.has_terminal = False
        process.outcome = None  # A `run` that came to its end has one.
        process.phase = phase
        process.handlers = {}
        process.woken = False
        process.stopped_at = None
        process.poll = lambda: process.returncode
        process.wait = process.poll
        process.send_signal = lambda number: self.signal(process, number)
        process.on_exit = lambda _: self._ended(process, parent)
        self.processes[process.pid] = process
        return process

    def spawn(self, name, work, parent=None, phase=""):
        process = self.new_process(name, parent, phase)

        def main():
            if self.world.faults.active.get("package away"):
                return process.exit(1)
            try:
                code = work(ModelParts(ModelMachine(self, process)))
            except (OSError, AgentError, RuntimeError) as error:
                if isinstance(error, RuntimeError) and "thread" not in str(error):
                    raise
                self.world.note("crashed", name, error)
                code = 70
            return process.exit(code if isinstance(code, int) else 0)

        process.start_thread(main, START_SECONDS)
        return process

    def command(self, arguments, parent=None):
        name, *rest = arguments
        phase = rest[0] if name in ("_run", "_guard") else ""
        return self.spawn(name, lambda parts: COMMANDS[name](parts, *rest), parent, phase)

    def run(self, call, caller, has_terminal=False):
        def work(parts):
            outcome = start.run(parts, call.request, detach=call.detach or bool(call.after_cloud_init))
            parts.machine.check_alive()
            if call.after_cloud_init:
                parts.machine.hold_shutdowns()
            process.outcome = outcome
            self.world.judge.returned(outcome.record)

        process = self.spawn("run", work, phase="launch")
        process.caller = caller
        process.has_terminal = has_terminal
        return process

    def start_unit(self, unit):
        if self.state != "on" or unit in self.units:
            return
        phase = unit.partition("@")[2].removesuffix(".service")
        if unit == IMAGE_UNIT:
            process = self.run(Call("", IMAGE), "image")
        elif unit.startswith("bootstrap-agent-run@"):
            process = self.command(["_run", phase])
        elif unit.startswith("bootstrap-agent-guard@"):
            self.has_guarded |= phase == "launch"
            process = self.command(["_guard", phase])
        else:
            process = self.command(["resume"])
        self.units[unit] = process

    def is_running(self, name):
        return any(process.name == name for process in self.processes.values())

    def signal(self, process, number):
        if not process.alive:
            return
        if process.frozen and number != signal.SIGKILL:
            self.kernel.later(1, lambda: self.signal(process, number))
        elif handler := process.handlers.get(number):
            process.woken = True
            self.kernel.changed = True
            if number in (signal.SIGTERM, signal.SIGUSR1) and process.stopped_at is None:
                process.stopped_at = self.kernel.now
            handler(number)
        elif number not in (signal.SIGCHLD, signal.SIGCONT):
            process.exit(-number)

    def _ended(self, process, parent):
        del self.processes[process.pid]
        self.locks = {name: holder for name, holder in self.locks.items() if holder is not process}
        if parent and parent.alive and not parent.frozen:
            self.signal(parent, signal.SIGCHLD)

        unit = self._unit_of(process)
        if not unit:
            return
        if _is_restarted(unit, process.returncode):
            self.kernel.later(2, lambda: self._restart(unit, process))
        else:
            del self.units[unit]

    def _unit_of(self, process):
        for unit, main_process in self.units.items():
            if main_process is process:
                return unit
        return None

    def _restart(self, unit, last):
        if self.state == "hibernated":
            self.kernel.later(2, lambda: self._restart(unit, last))
        elif self.units.get(unit) is last:
            del self.units[unit]
            self.start_unit(unit)


def _is_held(process):
    """This follows the hold unit's After=."""
    if process.name == "_guard":
        return process.phase in ("launch", "on_service")
    return process.caller not in ("image", "hand")


def _is_restarted(unit, code):
    """This follows the units in systemd/."""
    if unit.startswith("bootstrap-agent-run@"):
        return False
    if unit == IMAGE_UNIT:
        return code not in (0, 1, -signal.SIGINT, -signal.SIGTERM)
    return code not in (0, -signal.SIGINT)


class ModelLock:
    def __init__(self, machine, name):
        self._machine = machine
        self._host = machine.host
        self._name = name
        self._held = False

    def acquire(self, seconds=0):
        return self._host.clock.wait(self.keep, seconds)

    def keep(self):
        process = self._machine.process
        host = self._host
        holder = host.locks.get(self._name)
        if holder is process and self._held:
            return True
        if holder or not process.alive:
            return False
        host.locks[self._name] = process
        self._held = True
        host.kernel.changed = True
        return True

    def release(self):
        if self._held and self._host.locks.get(self._name) is self._machine.process:
            del self._host.locks[self._name]
        self._held = False

    def holder(self):
        process = self._host.locks.get(self._name)
        return Owner(process.pid, "") if process else None


class ModelMachine(Machine):
    layout = LAYOUT
    firmware_id = "i-1"

    def __init__(self, host, process):
        self.host = host
        self.process = process
        self.world = host.world
        self.clock = host.clock
        self._sidecars = {}
        self._boot = str(host.boots)
        self.jitter = host.world.random.random
        self.acting_since = 0.0
        self.trying_since = 0.0

    def check_alive(self):
        if not self.process.alive:
            raise Dead

    def point(self):
        """Mark a moment at which a fault may strike: before each durable write, and around each call."""
        self.check_alive()
        self.acting_since = self.host.kernel.now
        self.world.faults.reach(self.process.phase)
        self.check_alive()
        if self.process.frozen:
            self.process.writer = self.host.kernel.current
            self.clock.sleep(0.001)

    def wall_time(self):
        return self.world.wall_time()

    def uptime(self):
        return self.host.kernel.now - self.host.booted_at

    def boot_id(self):
        return self._boot

    def has_terminal(self):
        return self.process.has_terminal

    def has_cloud_init_finished(self):
        return self.world.cloud_init.has_finished

    def is_started_by_cloud_init(self):
        return self.process.caller == "cloud-init"

    def repair(self):
        self.check_alive()
        self.world.has_runtime = True

    def lock(self, name):
        return ModelLock(self, name)

    def me(self):
        return Owner(self.process.pid, "")

    def is_alive(self, process):
        return process.pid in self.host.processes

    def wait_for_exit(self, process, seconds):
        if not self.is_alive(process):
            raise ProcessLookupError
        return self.clock.wait(lambda: not self.is_alive(process), seconds)

    def signal(self, process, number):
        self.check_alive()
        target = self.host.processes.get(process.pid)
        if target and target is not self.process:
            self.host.signal(target, number)

    def quit(self):
        self.world.note(self.process.name, "quits")
        self.process.exit(1)
        raise Dead

    def on_signal(self, number, handler):
        self.process.handlers[number] = handler

    def nap(self, seconds):
        self.clock.wait(lambda: self.process.woken, seconds)
        self.process.woken = False

    def wake(self):
        self.process.woken = True

    def in_background(self, work):
        self.check_alive()
        if self.world.faults.active.get("process limit"):
            raise RuntimeError("can't start new thread")
        self.process.start_thread(work)

    def kill_commands(self, register):
        self.check_alive()
        self.host.commands.pop(register, None)

    def is_installed(self):
        return not self.world.faults.active.get("package away")

    def has_units(self):
        return True

    def is_unit(self):
        return self.process in self.host.units.values()

    def install_units(self):
        pass

    def start(self, *arguments, share_output=False):
        self.check_alive()
        if self.world.faults.active.get("process limit"):
            raise OSError(errno.EAGAIN, "Resource temporarily unavailable")
        return self.host.command(arguments, self.process)

    def start_unit(self, unit, seconds=5):
        self.check_alive()
        if self.world.faults.active.get("process limit"):
            return "Resource temporarily unavailable"
        if self.is_stopping():
            return "Transaction is destructive"
        self.host.start_unit(unit)
        return ""

    def write_marker(self, path, code):
        self.point()
        if self.world.faults.active.get("read-only disk"):
            raise OSError(errno.EROFS, "Read-only file system")
        self.world.disk.marker = code
        if code is not None:
            self.world.judge.heard(self, "marker", code == 0)

    def is_stopping(self):
        return self.host.state == "stopping"

    def hold_shutdowns(self):
        self.check_alive()
        if self.host.state == "on" and not self.world.faults.active.get("process limit"):
            self.host.has_hold = True

    def announce_shutdown(self):
        self.check_alive()
        self.host.is_shutdown_announced = True
        self.host.kernel.changed = True
        return self.host.shutdown

    def change_power(self, action):
        self.point()
        self.world.judge.removal(self, "poweroff")
        self.world.end("it powered off")


class _Console(Listener):
    def send(self, deadline):
        return Answer(DELIVERED)


class _Evidence(Listener):
    def send(self, deadline):
        self.aws.call("s3", "put_object", deadline)
        return Answer(DELIVERED)


class _WaitHandle(WaitHandle):
    def put(self, message, deadline):
        self.aws.call("handle", "put_signal", deadline, Status=message["Status"])
        return True


def _timed(kind):
    class Timed(kind):
        def send(self, deadline):
            self.machine.trying_since = self.machine.host.kernel.now
            return super().send(deadline)

    return Timed


_STAND_INS = {"console": _Console, "evidence": _Evidence, "wait_handle": _WaitHandle}
_LISTENERS = {target: _timed(kind) for target, kind in {**LISTENERS, **_STAND_INS}.items()}


class ModelParts(Parts):
    def __init__(self, machine):
        self.machine = machine
        self._world = machine.world
        self._stores = {}

    def store(self, phase):
        if phase not in self._stores:
            self._stores[phase] = ModelStore(self.machine, phase)
        return self._stores[phase]

    def set_up(self, request, **context):
        pass

    def drop_foreign_state(self):
        pass

    def save_local_config(self, run):
        self.machine.point()

    def imds(self):
        return ModelAws(self.machine)

    def discovery(self, store):
        return ModelDiscovery(ModelAws(self.machine), store, self.machine.jitter)

    def engine(self, run, aws, limits, before_command):
        return ModelEngine(run, limits, before_command, self)

    def listener(self, target):
        return _LISTENERS.get(target)

    def check_health(self, settings):
        self.machine.clock.sleep(self._world.setup.failing_check_seconds if self._world.is_sick else 0.2)
        active = self._world.faults.active
        if active.get("process limit") or active.get("no file descriptors"):
            return None
        is_up = not (self._world.is_sick or active.get("outage"))
        self._world.judge.checked(is_up)
        return "" if is_up else "Connection refused"

    def renew_health_values(self, request, aws, deadline):
        pass

    def announce(self, record):
        pass

    def publish(self, own=None):
        pass
