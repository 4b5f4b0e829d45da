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
from typing import Any, Callable, NamedTuple

from agent.deadline import POLL_SECONDS, Deadline
from agent.errors import AgentError
from agent.host.identity import ProcessId, stat_of
from agent.host.process_tree import MARK_VARIABLE, ProcessTree

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
TERM_GRACE_SECONDS = 5
LAST_LINES_SECONDS = 5  # after a failure. A success, which may have left a busy daemon, waits less
KEPT_BYTES = 8 << 20
_PIPE_BYTES = 1 << 20
OURS_ALONE = (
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
# Those that were started for daemons, until they are reaped.
_readers: set[subprocess.Popen[bytes]] = set()

Sink = Callable[[bytes], None]


class Finished(NamedTuple):
    status: int
    stdout: str
    stderr: str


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
    env = environment(user, {"LC_ALL": "C"}) if env is None else env
    _check_program(argv[0], env, cwd)
    child = subprocess.Popen(
        ["/bin/sh", "-c", _GATE, "bootstrap-agent", *argv],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE if stdout else subprocess.STDOUT,
        env=env,
        cwd=cwd or "/",
        bufsize=0,
        start_new_session=True,
        **_become(user),
    )
    pipes = {pipe: sink for pipe, sink in ((child.stdout, stdout or output), (child.stderr, output)) if pipe}
    tree = ProcessTree(ProcessId.of(child.pid))
    with _registered(tree.mark, register), selectors.DefaultSelector() as selector:
        try:
            for pipe, sink in pipes.items():
                os.set_blocking(pipe.fileno(), False)
                selector.register(pipe, selectors.EVENT_READ, sink)
                if user:  # else its own /dev/stdout is closed to it
                    os.fchown(pipe.fileno(), user.pw_uid, -1)
            _open_gate(child, tree.mark)
            with _exit_notice(child.pid, selector):
                while child.poll() is None:
                    deadline.check()
                    _pump(selector, POLL_SECONDS)
            _await_last_lines(tree, selector, LAST_LINES_SECONDS if child.returncode else LAST_LINES_SECONDS / 10)
        except BaseException:
            before_stop(tree)
            _stop(child, tree, selector)
            raise
        finally:
            _hand_over(selector)
            for pipe in pipes:
                pipe.close()
    return child.returncode


def read(argv: Sequence[str], deadline: Deadline, **options: Any) -> Finished:
    """Run a command for what it prints. Without `env` it speaks the C locale, so that it can be parsed."""
    out, err = bytearray(), bytearray()

    def keep(buffer: bytearray) -> Sink:
        return lambda data: buffer.extend(data[: max(0, KEPT_BYTES - len(buffer))])

    status = run(argv, deadline, keep(err), stdout=keep(out), **options)
    return Finished(status, out.decode("utf-8", "replace"), err.decode("utf-8", "replace"))


def start_detached(argv: Sequence[str], **streams: Any) -> subprocess.Popen[bytes]:
    """Start something that outlives us. Streams that are not given go nowhere."""
    nowhere = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return subprocess.Popen(argv, cwd="/", start_new_session=True, **{**nowhere, **streams})


def kill_registered(register: Path) -> None:
    """End the commands that a dead runner left, with all that they started."""
    for entry in register.glob("*-*"):
        with contextlib.suppress(ValueError):  # not a file of ours
            ProcessTree.from_mark(entry.name).kill()
        with contextlib.suppress(OSError):
            entry.unlink()


def describe_exit(status: int) -> tuple[str, str]:
    """What an exit status means, and a hint where there is a usual cause."""
    number = -status if status < 0 else status - 128
    hints = {
        signal.SIGPIPE.value: "141 is SIGPIPE: a command such as `head` closed the pipe early, and pipefail "
        "counts that. If it is harmless, write `{ producer || true; } | head`",
        signal.SIGKILL.value: "KILL usually comes from the out-of-memory killer: look in dmesg",
        127 - 128: "127 means that a command was not found: check its name and the PATH",
        126 - 128: "126 means that a file could not be executed: check its mode, and for a noexec mount",
    }
    what = f"exit {status}" if status >= 0 else f"killed by signal {number} ({signal.strsignal(number)})"
    return what, hints.get(number, "")


def environment(user: pwd.struct_passwd | None, extra: Mapping[str, str]) -> dict[str, str]:
    """Ours, without what systemd meant for us alone, and with what a login would add: userdata has none of that."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(OURS_ALONE)}
    folders = [*variables.get("PATH", "").split(":"), *SYSTEM_PATH.split(":")]
    variables["PATH"] = ":".join(dict.fromkeys(filter(None, folders)))
    variables.setdefault("LANG", "C.UTF-8")
    # After apt, needrestart restarts whatever uses an upgraded library, and so the unit that runs this very command.
    variables.setdefault("NEEDRESTART_SUSPEND", "1")
    variables[MARK_VARIABLE] = ""  # the gate fills it in, and adds nothing to an environment that lacks it
    with contextlib.suppress(KeyError):  # a container may run us under a number with no name
        account = user or pwd.getpwuid(os.geteuid())
        for name, value in (
            ("HOME", account.pw_dir),
            ("USER", account.pw_name),
            ("LOGNAME", account.pw_name),
        ):
            if user or not variables.get(name):
                variables[name] = value
    return {**variables, **extra}


def hide_secrets_in_argv() -> None:
    """Blank out what may be secret in our own arguments, as every user can read the process list."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        line = Path("/proc/self/cmdline").read_bytes()
        hidden = line
        for pattern in _SECRET_ARGUMENTS:
            hidden = re.sub(pattern, lambda found: found[1] + b"*" * len(found[2]), hidden)
        if hidden != line and (stat := stat_of(os.getpid())):
            with open("/proc/self/mem", "r+b", buffering=0) as memory:
                os.pwrite(memory.fileno(), hidden, stat.argv_address)


def protect_from_oom() -> None:
    with contextlib.suppress(OSError):  # needs CAP_SYS_RESOURCE
        Path("/proc/self/oom_score_adj").write_text("-900")


def _check_program(program: str, env: Mapping[str, str], cwd: str | None) -> None:
    if cwd and not os.path.isdir(cwd):
        raise AgentError("step_failed", f"cwd {cwd} is not a directory", "make it in an earlier step")
    path = os.path.join(cwd or "/", program) if "/" in program else program
    if not shutil.which(path, path=env.get("PATH", SYSTEM_PATH)):
        if os.path.isfile(path):
            raise AgentError("step_failed", f"{program} is not executable", 'give it mode: "0755"')
        raise AgentError("step_failed", f"{program}: command not found", "install it, or give its whole path")


def _become(user: pwd.struct_passwd | None) -> dict[str, Any]:
    if user is None or user.pw_uid == os.geteuid():
        return {}
    if os.geteuid() != 0:
        raise AgentError("step_failed", f'only root can run a command as "{user.pw_name}"', "run as root")
    groups = os.getgrouplist(user.pw_name, user.pw_gid)
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": groups}


def _open_gate(child: subprocess.Popen[bytes], mark: str) -> None:
    with contextlib.suppress(OSError):
        score = Path(f"/proc/{child.pid}/oom_score_adj")
        if int(score.read_text()) < 0:
            score.write_text("0")
    assert child.stdin
    with contextlib.suppress(BrokenPipeError), child.stdin:
        child.stdin.write(f"{mark}\n".encode())


@contextlib.contextmanager
def _registered(mark: str, register: Path | None) -> Iterator[None]:
    entry = register and register / mark
    with contextlib.suppress(OSError):
        if entry:
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.touch()
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if entry:
                entry.unlink()


@contextlib.contextmanager
def _exit_notice(pid: int, selector: selectors.BaseSelector) -> Iterator[None]:
    """Wake the selector as soon as the process exits. Before Linux 5.3, polling notices."""
    try:
        notice = os.pidfd_open(pid)
    except (OSError, AttributeError):
        notice = None
    if notice is not None:
        selector.register(notice, selectors.EVENT_READ, None)
    try:
        yield
    finally:
        if notice is not None:
            selector.unregister(notice)
            os.close(notice)


def _pump(selector: selectors.BaseSelector, seconds: float) -> None:
    for key, _ in selector.select(seconds if selector.get_map() else min(seconds, 0.005)):
        if key.data:
            with contextlib.suppress(BlockingIOError):
                if data := os.read(key.fd, _PIPE_BYTES):
                    key.data(data)
                else:
                    selector.unregister(key.fileobj)


def _await_last_lines(tree: ProcessTree, selector: selectors.BaseSelector, seconds: float) -> None:
    """After `exec > >(tee FILE)` they are still with tee. That has work until it ends, while a daemon soon sleeps."""
    _pump(selector, 0)
    _pump(selector, 0)
    until, idle_looks = time.monotonic() + seconds, 0
    while selector.get_map() and idle_looks < 2 and time.monotonic() < until:
        _pump(selector, 0.01)
        idle_looks = 0 if tree.is_busy() else idle_looks + 1


def _hand_over(selector: selectors.BaseSelector) -> None:
    """Take what the command wrote. A daemon that still holds a pipe gets a reader, or SIGPIPE would end it."""
    _pump(selector, 0)  # one read empties a pipe
    _pump(selector, 0)  # and the next finds its end, if no one holds it
    _readers.difference_update([reader for reader in _readers.copy() if reader.poll() is not None])
    for key in selector.get_map().values():
        with contextlib.suppress(OSError):  # at the limit of processes, which does not undo what the command did
            os.set_blocking(key.fd, True)
            _readers.add(start_detached(["cat"], stdin=key.fd, env={"PATH": SYSTEM_PATH}))


def _stop(child: subprocess.Popen[bytes], tree: ProcessTree, selector: selectors.BaseSelector) -> None:
    tree.terminate()
    until = time.monotonic() + TERM_GRACE_SECONDS
    while time.monotonic() < until and (child.poll() is None or tree.is_running()):
        with contextlib.suppress(AgentError):  # a sink that has had enough
            _pump(selector, 0.02)
    tree.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the kernel, as on a dead NFS mount
        child.wait(1)
