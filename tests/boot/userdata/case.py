"""A row of the table, and how it is booted."""

import json
import re
from dataclasses import dataclass, field

from ..harness.debian import DEBIAN_12
from .images import AWAITS_CLOUD_INIT, Link

# Debian's own lists of modules stay, but for those that need a disk, or a program that this small image lacks.
SETTINGS = {
    "datasource_list": ["NoCloud"],
    "network": {"config": "disabled"},
}
LEFT_OUT_MODULES = r"(?m)^ *- (growpart|resizefs|ssh|set.passwords|locale|keys.to.console)$"
LOG_SETTINGS = "/etc/cloud/cloud.cfg.d/05_logging.cfg"
# No word of a line below WARNING stays as it was.
REWORD = """
import logging

_make_record = logging.getLogRecordFactory()

def _reworded(*arguments, **keywords):
    record = _make_record(*arguments, **keywords)
    if record.levelno < logging.WARNING:
        record.msg, record.args = record.getMessage()[::-1], ()
    return record

logging.setLogRecordFactory(_reworded)
"""


@dataclass(frozen=True)
class Case:
    userdata: str
    image: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)  # The image's own cloud-config.
    boots: int = 1
    proof: str = "true"  # A command that passes on a host that works.
    warning: str = ""  # Words of the only warning. Without them, there must be none.
    code: str = "cloud_init_failed"
    shows: tuple = ()  # What `status` must say of a failure.
    hides: tuple = ()


def boot(machine, debian, case, log="debug"):
    if debian is DEBIAN_12:
        machine.on_disk("/etc/systemd/system").joinpath("cloud-init-local.service").unlink()
    # One key to a line, as cloud-init looks for the data sources with grep.
    lines = [f"{key}: {json.dumps(value)}\n" for key, value in {**SETTINGS, **case.settings}.items()]
    machine.write("/etc/cloud/cloud.cfg.d/90-test.cfg", "".join(lines))
    _replace(machine, "/etc/cloud/cloud.cfg", LEFT_OUT_MODULES, "")
    for path, content in case.image.items():
        _put(machine, path, content)
    if AWAITS_CLOUD_INIT.items() <= case.image.items():
        machine.tell_every_unit_about_aws()
    _set_up_log(machine, log)
    machine.boot(case.userdata)


def _put(machine, path, content):
    if isinstance(content, Link):
        link = machine.on_disk(path)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(content)
    else:
        machine.write(path, content, 0o755 if content.startswith("#!") else 0o644)


def _set_up_log(machine, log):
    if log == "off":
        _replace(machine, LOG_SETTINGS, r"level=\w+", "level=CRITICAL")
        _replace(machine, LOG_SETTINGS, r"/var/log/cloud-init\.log", "/dev/null")
    elif log == "warning":
        _replace(machine, LOG_SETTINGS, "level=DEBUG", "level=WARNING")
    elif log == "reworded":
        with machine.on_disk("/usr/lib/python3/dist-packages/cloudinit/__init__.py").open("a") as package:
            package.write(REWORD)


def _replace(machine, path, pattern, replacement):
    text, count = re.subn(pattern, replacement, machine.on_disk(path).read_text())
    assert count, f"{path} has no {pattern}"
    machine.write(path, text)
