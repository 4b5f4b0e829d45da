"""The one way to run a command: from an argv, in a session of its own, within a deadline."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import selectors
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Callable, NamedTuple

from agent.deadline import POLL_SECONDS, Deadline
from agent.errors import AgentError
from agent.host.identity import ProcessId, stat_of
from agent.host.process_tree import MARK_VARIABLE, ProcessTree

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
TERM_GRACE_SECONDS = 5
# The last of a command's output is awaited for this long. A success, which may have left a busy daemon, waits less.
LAST_LINES_SECONDS = 5
_LAST_LINES_SECONDS_AFTER_SUCCESS = 0.5
KEPT_BYTES = 8 << 20
_PIPE_BYTES = 1 << 20
_SHORTEST_SELECT_SECONDS = 0.005
_LAST_LINES_POLL_SECONDS = 0.01
_IDLE_POLLS_OF_A_DAEMON = 2
_STOP_POLL_SECONDS = 0.02
_PROTECTED_OOM_SCORE = -900

# A shell exits with this, plus the number of the signal that ended its command.
_SHELL_SIGNAL_BASE = 128
_SIGPIPE_HINT = (
    "141 is SIGPIPE: a command such as `head` closed the pipe early, and pipefail "
    "counts that. If it is harmless, write `{ producer || true; } | head`"
)
_HINTS_BY_SHELL_STATUS = {
    126: "126 means that a file could not be executed: check its mode, and for a noexec mount",
    127: "127 means that a command was not found: check its name and the PATH",
    _SHELL_SIGNAL_BASE + signal.SIGKILL: "KILL usually comes from the out-of-memory killer: look in dmesg",
    _SHELL_SIGNAL_BASE + signal.SIGPIPE: _SIGPIPE_HINT,
}

# systemd means the variables that begin like this for the agent alone, and not for its commands.
SYSTEMD_VARIABLE_PREFIXES = (
    "NOTIFY_SOCKET",
    "JOURNAL_STREAM",
    "INVOCATION_ID",
    "LISTEN_FD",
    "LISTEN_PID",
    "WATCHDOG_",
    "SYSTEMD_EXEC_",
)
# In each pattern, the first group stays and the second is blanked.
_SECRET_ARGUMENTS = (
    rb"(https?://[^?\0]*\?|aHR0c)([^\0]+)",  # A URL's query. aHR0c begins a URL in base64.
    rb"(://[^/:@\0]*:)([^/\0]+)(?=@)",  # A URL's password.
    rb"(\0--secret-key[=\0]|\0--var[=\0][^=\0]*=)([^\0]+)",
)
# The command waits here until it is on record and has lost our OOM protection. If we die first, it never runs.
_GATE = f'read -r {MARK_VARIABLE} && exec "$@" </dev/null'
# These `cat` processes read the pipes that daemons still hold. Each is kept here until it is reaped.
_readers: set[subprocess.Popen[bytes]] = set()

Sink = Callable[[bytes], None]


class Finished(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def error_line(self) -> str:
        """What the command wrote to stderr, as one line."""
        return " ".join(self.stderr.split())


class _Credentials(NamedTuple):
    """Whom a child process runs as. What is None stays as this process has it."""

    uid: int | None = None
    gid: int | None = None
    groups: list[int] | None = None


def run(
    argv: Sequence[str],
    deadline: Deadline,
    output: Sink,
    *,
    stdout: Sink | None = None,
    env: Mapping[str, str] | None = None,
    user: pwd.struct_passwd | None = None,
    cwd: str | None = None,
    register: Path | None = None,
    before_stop: Callable[[ProcessTree], None] = lambda _: None,
) -> int:
    """Return the exit status, negative for a signal. Stdout goes to `output` too, unless it has a sink.

    The command is noted in the `register` directory for as long as it runs. If it is stopped, so is all that it
    started. If it ends by itself, what it started lives on.
    """
    deadline.check()
    if env is None:
        env = environment(user, {"LC_ALL": "C"})
    _check_program(argv[0], env, cwd)

    child = _start_at_gate(argv, env, user, cwd, separate_stderr=stdout is not None)
    sinks: dict[IO[bytes], Sink] = {}
    if child.stdout:
        sinks[child.stdout] = stdout or output
    if child.stderr:
        sinks[child.stderr] = output
    tree = ProcessTree(ProcessId.of(child.pid))

    with _registered(tree.mark, register), selectors.DefaultSelector() as selector:
        try:
            _watch_pipes(sinks, selector, user)
            _open_gate(child, tree.mark)
            _await_exit(child, selector, deadline)
            _await_last_lines(tree, selector, has_failed=child.returncode != 0)
        except BaseException:
            before_stop(tree)
            _stop(child, tree, selector)
            raise
        finally:
            _hand_over_pipes(selector)
            for pipe in sinks:
                pipe.close()
    return child.returncode


def read(
    argv: Sequence[str],
    deadline: Deadline,
    *,
    env: Mapping[str, str] | None = None,
    user: pwd.struct_passwd | None = None,
    cwd: str | None = None,
    register: Path | None = None,
) -> Finished:
    """Run a command for what it prints. Without `env` it speaks the C locale, so that it can be parsed."""
    stdout = _Capture()
    stderr = _Capture()
    status = run(argv, deadline, stderr.write, stdout=stdout.write, env=env, user=user, cwd=cwd, register=register)
    return Finished(status, stdout.text(), stderr.text())


class _Capture:
    """Keeps the first KEPT_BYTES of a stream."""

    def __init__(self) -> None:
        self._data = bytearray()

    def write(self, data: bytes) -> None:
        room = KEPT_BYTES - len(self._data)
        self._data += data[:room]

    def text(self) -> str:
        return self._data.decode("utf-8", "replace")


def start_detached(
    argv: Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    stdin: IO[bytes] | int | None = subprocess.DEVNULL,
    stdout: IO[bytes] | int | None = subprocess.DEVNULL,
    stderr: IO[bytes] | int | None = subprocess.DEVNULL,
) -> subprocess.Popen[bytes]:
    """Start a process that outlives this one."""
    return subprocess.Popen(argv, env=env, stdin=stdin, stdout=stdout, stderr=stderr, cwd="/", start_new_session=True)


def kill_registered(register: Path) -> None:
    """End the commands that a dead runner left, with all that they started."""
    for entry in register.glob("*-*"):
        # A file whose name is not a mark was not made by the agent.
        with contextlib.suppress(ValueError):
            ProcessTree.from_mark(entry.name).kill()
        with contextlib.suppress(OSError):
            entry.unlink()


def describe_exit(status: int) -> tuple[str, str]:
    """Return what an exit status means, and a hint where there is a usual cause."""
    if status >= 0:
        return f"exit {status}", _HINTS_BY_SHELL_STATUS.get(status, "")

    number = -status
    description = f"killed by signal {number} ({signal.strsignal(number)})"
    return description, _HINTS_BY_SHELL_STATUS.get(_SHELL_SIGNAL_BASE + number, "")


def environment(user: pwd.struct_passwd | None, extra: Mapping[str, str]) -> dict[str, str]:
    """Return a command's environment: the agent's own, with what a login would add, as userdata has none of that."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(SYSTEMD_VARIABLE_PREFIXES)}
    variables["PATH"] = _with_system_path(variables.get("PATH", ""))
    variables.setdefault("LANG", "C.UTF-8")
    # After apt, needrestart restarts whatever uses an upgraded library, and so the unit that runs this very command.
    variables.setdefault("NEEDRESTART_SUSPEND", "1")
    # The gate fills in the mark. The shell passes it on only if the variable is in its environment already.
    variables[MARK_VARIABLE] = ""

    for name, value in _login_variables(user).items():
        if user or not variables.get(name):
            variables[name] = value

    variables.update(extra)
    return variables


def _with_system_path(path: str) -> str:
    directories = []
    for directory in f"{path}:{SYSTEM_PATH}".split(":"):
        if directory and directory not in directories:
            directories.append(directory)
    return ":".join(directories)


def _login_variables(user: pwd.struct_passwd | None) -> dict[str, str]:
    try:
        account = user or pwd.getpwuid(os.geteuid())
    except KeyError:
        # A container may run the agent under a number that has no name.
        return {}
    return {"HOME": account.pw_dir, "USER": account.pw_name, "LOGNAME": account.pw_name}


def hide_secrets_in_argv() -> None:
    """Blank out what may be secret in this process's arguments, as every user can read the process list."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        command_line = Path("/proc/self/cmdline").read_bytes()
        blanked = command_line
        for pattern in _SECRET_ARGUMENTS:
            blanked = re.sub(pattern, _blank_second_group, blanked)
        if blanked == command_line:
            return

        stat = stat_of(os.getpid())
        if stat:
            with open("/proc/self/mem", "r+b", buffering=0) as memory:
                os.pwrite(memory.fileno(), blanked, stat.argv_address)


def _blank_second_group(match: re.Match[bytes]) -> bytes:
    return match[1] + b"*" * len(match[2])


def protect_from_oom() -> None:
    # This fails without CAP_SYS_RESOURCE.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(str(_PROTECTED_OOM_SCORE))


def _check_program(program: str, env: Mapping[str, str], cwd: str | None) -> None:
    if cwd and not os.path.isdir(cwd):
        raise AgentError("step_failed", f"cwd {cwd} is not a directory", "make it in an earlier step")

    path = program
    if "/" in program:
        path = os.path.join(cwd or "/", program)
    if shutil.which(path, path=env.get("PATH", SYSTEM_PATH)):
        return

    if os.path.isfile(path):
        raise AgentError("step_failed", f"{program} is not executable", 'give it mode: "0755"')
    raise AgentError("step_failed", f"{program}: command not found", "install it, or give its whole path")


def _credentials_of(user: pwd.struct_passwd | None) -> _Credentials:
    if user is None or user.pw_uid == os.geteuid():
        return _Credentials()
    if os.geteuid() != 0:
        raise AgentError("step_failed", f'only root can run a command as "{user.pw_name}"', "run as root")
    return _Credentials(user.pw_uid, user.pw_gid, os.getgrouplist(user.pw_name, user.pw_gid))


def _start_at_gate(
    argv: Sequence[str],
    env: Mapping[str, str],
    user: pwd.struct_passwd | None,
    cwd: str | None,
    *,
    separate_stderr: bool,
) -> subprocess.Popen[bytes]:
    """Start a shell that becomes the command once `_open_gate` lets it."""
    credentials = _credentials_of(user)
    return subprocess.Popen(
        ["/bin/sh", "-c", _GATE, "bootstrap-agent", *argv],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE if separate_stderr else subprocess.STDOUT,
        env=env,
        cwd=cwd or "/",
        bufsize=0,
        start_new_session=True,
        user=credentials.uid,
        group=credentials.gid,
        extra_groups=credentials.groups,
    )


def _open_gate(child: subprocess.Popen[bytes], mark: str) -> None:
    # The child has inherited the agent's protection from the out-of-memory killer, which a command must not have.
    with contextlib.suppress(OSError):
        score = Path(f"/proc/{child.pid}/oom_score_adj")
        if int(score.read_text()) < 0:
            score.write_text("0")

    assert child.stdin
    with contextlib.suppress(BrokenPipeError), child.stdin:
        child.stdin.write(f"{mark}\n".encode())


@contextlib.contextmanager
def _registered(mark: str, register: Path | None) -> Iterator[None]:
    """Note a command in the register, from which the guard can end it if this process dies."""
    if register is None:
        yield
        return

    entry = register / mark
    with contextlib.suppress(OSError):
        register.mkdir(parents=True, exist_ok=True)
        entry.touch()
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            entry.unlink()


def _watch_pipes(
    sinks: Mapping[IO[bytes], Sink], selector: selectors.BaseSelector, user: pwd.struct_passwd | None
) -> None:
    for pipe, sink in sinks.items():
        os.set_blocking(pipe.fileno(), False)
        selector.register(pipe, selectors.EVENT_READ, sink)
        if user:
            # Unless the user owns the pipe, the command cannot open its own /dev/stdout.
            os.fchown(pipe.fileno(), user.pw_uid, -1)


def _await_exit(child: subprocess.Popen[bytes], selector: selectors.BaseSelector, deadline: Deadline) -> None:
    with _woken_by_exit(child.pid, selector):
        while child.poll() is None:
            deadline.check()
            _read_pipes(selector, POLL_SECONDS)


@contextlib.contextmanager
def _woken_by_exit(pid: int, selector: selectors.BaseSelector) -> Iterator[None]:
    """Wake the selector as soon as the process exits."""
    pidfd = _open_pidfd(pid)
    if pidfd is None:
        yield
        return

    selector.register(pidfd, selectors.EVENT_READ, None)
    try:
        yield
    finally:
        selector.unregister(pidfd)
        os.close(pidfd)


def _open_pidfd(pid: int) -> int | None:
    """Return None before Linux 5.3, where only polling notices an exit."""
    try:
        return os.pidfd_open(pid)
    except (OSError, AttributeError):
        return None


def _read_pipes(selector: selectors.BaseSelector, seconds: float) -> None:
    """Wait for output for at most that long, and give it to its sink. A pipe that has ended is dropped."""
    if not selector.get_map():
        # Nothing is left that could end the wait early.
        seconds = min(seconds, _SHORTEST_SELECT_SECONDS)

    for key, _ in selector.select(seconds):
        sink = key.data
        if sink is None:
            continue  # This is the pidfd, which only ends the wait.
        with contextlib.suppress(BlockingIOError):
            data = os.read(key.fd, _PIPE_BYTES)
            if data:
                sink(data)
            else:
                selector.unregister(key.fileobj)


def _drain_pipes(selector: selectors.BaseSelector) -> None:
    """One read empties a pipe, and the next finds its end if no process holds it."""
    _read_pipes(selector, 0)
    _read_pipes(selector, 0)


def _await_last_lines(tree: ProcessTree, selector: selectors.BaseSelector, *, has_failed: bool) -> None:
    """Wait for output that is still on its way, as with tee after `exec > >(tee FILE)`.

    A daemon may hold the pipe too. It is told from tee by soon going to sleep, whereas tee has work until it ends.
    """
    _drain_pipes(selector)

    seconds = LAST_LINES_SECONDS if has_failed else _LAST_LINES_SECONDS_AFTER_SUCCESS
    until = time.monotonic() + seconds
    idle_polls = 0
    while selector.get_map() and idle_polls < _IDLE_POLLS_OF_A_DAEMON and time.monotonic() < until:
        _read_pipes(selector, _LAST_LINES_POLL_SECONDS)
        if tree.is_busy():
            idle_polls = 0
        else:
            idle_polls += 1


def _hand_over_pipes(selector: selectors.BaseSelector) -> None:
    """Take what the command wrote. A daemon that still holds a pipe gets a reader, or SIGPIPE would end it."""
    _drain_pipes(selector)
    _reap_readers()

    for key in selector.get_map().values():
        # This fails at the limit of processes, which does not undo what the command did.
        with contextlib.suppress(OSError):
            os.set_blocking(key.fd, True)
            reader = start_detached(["cat"], stdin=key.fd, env={"PATH": SYSTEM_PATH})
            _readers.add(reader)


def _reap_readers() -> None:
    for reader in _readers.copy():
        status = reader.poll()
        if status is not None:
            _readers.discard(reader)


def _stop(child: subprocess.Popen[bytes], tree: ProcessTree, selector: selectors.BaseSelector) -> None:
    tree.terminate()
    until = time.monotonic() + TERM_GRACE_SECONDS
    while time.monotonic() < until:
        status = child.poll()
        if status is not None and not tree.is_running():
            break
        # A sink raises once it has had too much output.
        with contextlib.suppress(AgentError):
            _read_pipes(selector, _STOP_POLL_SECONDS)

    tree.kill()
    # The command may be stuck in the kernel, as on a dead NFS mount.
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(timeout=1)
