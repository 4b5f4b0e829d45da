"""The agent's own dealings with systemd: its units, notices, and the machine's power."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import time
from pathlib import Path

from agent.deadline import Deadline
from agent.errors import AgentError, Transient
from agent.host import process, selinux
from agent.host.durable import make_directories, sync_path, write_file

BOOT_UNIT = "bootstrap-agent.service"
HOLD_UNIT = "bootstrap-agent-hold.service"
UNIT_DIRECTORY = Path("/etc/systemd/system")
_STATE_SECONDS = 5
_HOLD_START_SECONDS = 10
_POWER_SECONDS = 60
_LONGEST_STATUS = 200
# While systemd hands a shutdown over to its last stage, neither of the two shows it. So it is asked twice.
_PAUSES_AFTER_NO_ANSWER = (0.5, 0)
_SHIPPED_UNITS = Path(__file__).parent / "units"
_EXEC_FAILED = 203  # The exit status with which systemd says that it could not start a program.
_SHIPPED_PYTHON = "/opt/bootstrap-agent/bin/python"
_NEEDRESTART_FILE = Path("/etc/needrestart/conf.d/bootstrap-agent.conf")
_NEEDRESTART_RULE = b"""\
# From bootstrap-agent. These units may hold a run, which a restart would fail.
$nrconf{override_rc}{qr(^(bootstrap-agent|cloud-final|cloud-init-main)[-.])} = 0;
"""


def is_running() -> bool:
    return os.path.isdir("/run/systemd/system")


def systemctl(*arguments: str, seconds: float = 30) -> process.Finished:
    """Run systemctl. A systemd that is absent or does not answer reads as a failed command."""
    try:
        return process.read(["systemctl", *arguments], Deadline(seconds))
    except (AgentError, OSError) as error:
        return process.Finished(1, "", str(error))


def is_stopping() -> bool:
    if not is_running():
        return False

    for pause in _PAUSES_AFTER_NO_ANSWER:
        # Only "running" exits 0, so the word is what counts.
        state = systemctl("is-system-running", seconds=_STATE_SECONDS).stdout.strip()
        if state == "stopping" or _is_last_stage_of_shutdown():
            return True
        if state not in ("", "unknown", "offline"):
            break
        time.sleep(pause)
    return False


def _is_last_stage_of_shutdown() -> bool:
    """cloud-final leaves its children running, so their first TERM comes when systemctl has no one to ask."""
    try:
        name_of_init = Path("/proc/1/comm").read_text()
    except OSError:
        return False
    # The kernel cuts the name systemd-shutdown to 15 characters.
    return name_of_init.startswith("systemd-shutdow")


def start_hold_unit() -> None:
    """From now on, a shutdown stops the hold unit first, and so waits for `bootstrap-agent _hold`."""
    # The unit is ordered after cloud-init so that it is stopped before it. Its start must not wait for that.
    systemctl("start", "--job-mode=ignore-dependencies", HOLD_UNIT, seconds=_HOLD_START_SECONDS)


def wanted_units() -> dict[Path, bytes]:
    shipped = sorted(_SHIPPED_UNITS.glob("bootstrap-agent*.service"))
    return {UNIT_DIRECTORY / unit.name: shipped_unit(unit.name) for unit in shipped}


def install_units(*, replace: bool) -> list[Path]:
    """Put in the units, enable the one for boot, and return the paths that were written.

    This needs no running systemd, so it works in an image's chroot.
    """
    _refuse_python_that_systemd_cannot_start()

    written = []
    for path, text in wanted_units().items():
        if _needs_writing(path, text, replace):
            write_file(path, text)
            written.append(path)

    link = UNIT_DIRECTORY / "multi-user.target.wants" / BOOT_UNIT
    if not os.path.lexists(link):
        make_directories(link.parent)
        link.symlink_to(UNIT_DIRECTORY / BOOT_UNIT)
        sync_path(link.parent)
        written.append(link)

    if written and is_running():
        systemctl("daemon-reload")

    # The rule goes wherever apt is, as a step may install needrestart later.
    # NEEDRESTART_SUSPEND is not enough, as unattended-upgrades does not have the agent's environment.
    has_apt = os.path.isdir("/etc/apt")
    if has_apt and _needs_writing(_NEEDRESTART_FILE, _NEEDRESTART_RULE, replace):
        write_file(_NEEDRESTART_FILE, _NEEDRESTART_RULE)
        written.append(_NEEDRESTART_FILE)
    return written


def _refuse_python_that_systemd_cannot_start() -> None:
    """Red Hat's policy forbids one in a home directory or /tmp, and Debian's allows it. So systemd is made to try."""
    kind = selinux.type_of(Path(sys.executable))
    is_suspect = kind.endswith(("_home_t", "_home_dir_t", "tmp_t"))
    if not (is_suspect and selinux.is_enforcing() and is_running()):
        return
    trial = ["systemd-run", "--wait", "--collect", "--property=DefaultDependencies=no", sys.executable, "-V"]
    try:
        status = process.read(trial, Deadline(30)).status
    except (AgentError, OSError):
        return  # Without an answer, the units may well work.
    if status == _EXEC_FAILED:
        raise AgentError(
            "os_error",
            f"SELinux does not let systemd start {sys.executable}, which is labelled {kind}",
            "make the virtual environment in /opt/bootstrap-agent",
        )


def _needs_writing(path: Path, text: bytes, replace: bool) -> bool:
    if not os.path.lexists(path):
        return True
    return replace and path.read_bytes() != text


def shipped_unit(name: str) -> bytes:
    """Return one of the agent's unit files, made to start the Python that is running."""
    text = (_SHIPPED_UNITS / name).read_text()
    return text.replace(_SHIPPED_PYTHON, _quoted(sys.executable)).encode()


def resumes_at_boot() -> bool:
    if not is_running():
        return False
    return systemctl("is-enabled", BOOT_UNIT).stdout.strip() == "enabled"


def notify(message: str) -> None:
    """Send a notice to systemd. It is sent by hand, as the units must also start without systemd-python."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):
        # This is a socket in the abstract namespace.
        address = "\0" + address.removeprefix("@")

    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.settimeout(1)
        channel.sendto(message.encode(errors="replace"), address)


def show_status(text: str) -> None:
    line = " ".join(text.split())
    notify(f"STATUS={line[:_LONGEST_STATUS]}")


def change_power(action: str) -> None:
    """Ask for a `reboot` or a `poweroff`, without waiting for it. Raise Transient while a program blocks it."""
    argv = ["systemctl", "--no-block", action] if is_running() else [action]
    finished = process.read(argv, Deadline(_POWER_SECONDS))
    if finished.status == 0 or is_stopping():
        return

    message = f"{action} failed: {finished.error_line}"
    # From systemd 257, a block inhibitor binds root too. apt holds one while it installs.
    is_inhibited = "inhibit" in finished.stderr or "Access denied" in finished.stderr
    if is_inhibited:
        raise Transient("power_failed", message, "see what blocks it: systemd-inhibit --list")
    raise AgentError("power_failed", message)


def _quoted(path: str) -> str:
    """Quote a path for a unit file."""
    escaped = path.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%").replace("\n", "\\n")
    return f'"{escaped}"'
