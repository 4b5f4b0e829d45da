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
UNIT_DIRECTORY = Path("/etc/systemd/system")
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
    """A systemd that is absent or does not answer reads as a failed command."""
    try:
        return process.read(["systemctl", *arguments], Deadline(seconds))
    except (AgentError, OSError) as error:
        return process.Finished(1, "", str(error))


def is_stopping() -> bool:
    if not is_running():
        return False
    for pause in (0.5, 0):
        # Only "running" exits 0, so the word is what counts.
        state = systemctl("is-system-running", seconds=5).stdout.strip()
        if state == "stopping" or _is_last_stage_of_shutdown():
            return True
        if state not in ("", "unknown", "offline"):
            break
        time.sleep(pause)  # it may be between the two
    return False


def _is_last_stage_of_shutdown() -> bool:
    """cloud-final leaves its children running, so their first TERM comes when systemctl has no one to ask."""
    try:
        return Path("/proc/1/comm").read_text().startswith("systemd-shutdow")  # cut to 15 characters
    except OSError:
        return False


def wanted_units() -> dict[Path, bytes]:
    shipped = sorted(_SHIPPED_UNITS.glob("bootstrap-agent*.service"))
    return {UNIT_DIRECTORY / unit.name: shipped_unit(unit.name) for unit in shipped}


def install_units(*, replace: bool) -> list[Path]:
    """Put in the units and enable the one for boot. Needs no running systemd, as in an image's chroot."""
    _refuse_python_that_systemd_cannot_start()
    written = [unit for unit, text in wanted_units().items() if _put(unit, text, replace)]
    wanted = UNIT_DIRECTORY / "multi-user.target.wants" / BOOT_UNIT
    if not os.path.lexists(wanted):
        make_directories(wanted.parent)
        wanted.symlink_to(UNIT_DIRECTORY / BOOT_UNIT)
        sync_path(wanted.parent)
        written.append(wanted)
    if written and is_running():
        systemctl("daemon-reload")
    # Wherever apt is, as a step may install needrestart, and unattended-upgrades has not our environment.
    if os.path.isdir("/etc/apt") and _put(_NEEDRESTART_FILE, _NEEDRESTART_RULE, replace):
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


def _put(path: Path, text: bytes, replace: bool) -> bool:
    if os.path.lexists(path) and not (replace and path.read_bytes() != text):
        return False
    write_file(path, text)
    return True


def shipped_unit(name: str) -> bytes:
    return (_SHIPPED_UNITS / name).read_text().replace(_SHIPPED_PYTHON, _quoted(sys.executable)).encode()


def resumes_at_boot() -> bool:
    return is_running() and systemctl("is-enabled", BOOT_UNIT).stdout.strip() == "enabled"


def notify(message: str) -> None:
    """Sent by hand, as the units must also start where systemd-python could not be built."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.settimeout(1)
            channel.sendto(message.encode(errors="replace"), address.replace("@", "\0", address[0] == "@"))


def show_status(line: str) -> None:
    notify("STATUS=" + " ".join(line.split())[:200])


def change_power(action: str) -> None:
    """`reboot` or `poweroff`. Returns once the request is taken. Raises Transient while a program blocks it."""
    argv = ["systemctl", "--no-block", action] if is_running() else [action]
    finished = process.read(argv, Deadline(60))
    if finished.status == 0 or is_stopping():
        return
    message = f"{action} failed: {' '.join(finished.stderr.split())}"
    # From systemd 257, a block inhibitor binds root too. apt holds one while it installs.
    is_inhibited = "inhibit" in finished.stderr or "Access denied" in finished.stderr
    if is_inhibited:
        raise Transient("power_failed", message, "see what blocks it: systemd-inhibit --list")
    raise AgentError("power_failed", message)


def _quoted(path: str) -> str:
    escaped = path.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%").replace("\n", "\\n")
    return f'"{escaped}"'
