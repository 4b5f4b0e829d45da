"""Who can read a file that holds a secret."""

import os
import struct
from pathlib import Path
from typing import NamedTuple

import pytest
from harness import Host
from harness.archives import tar
from harness.one_run import mode, outcomes

from agent.tools.simulator import SimulatedAws

PASSWORD = "Zq81-correct-horse"
SECRET = "{{ secret('db') }}"
TEMPLATE = {"fetch": "s3://files/app.conf", "template": True}

# Each case has its step, the mode of the file before it if there was one, and the mode after it.
CASES = {
    "file": ({"file": "PATH", "content": SECRET}, None, "0600"),
    "file-over-public": ({"file": "PATH", "content": SECRET}, 0o644, "0640"),
    "file-over-program": ({"file": "PATH", "content": SECRET}, 0o755, "0750"),
    "file-with-mode": ({"file": "PATH", "content": SECRET, "mode": "0644"}, 0o600, "0644"),
    "file-already-there": ({"file": "PATH", "content": "old\n", "sensitive": True}, 0o644, "0640"),
    "file-without-secret": ({"file": "PATH", "content": "password=guessed"}, 0o644, "0644"),
    "template-over-public": ({**TEMPLATE, "to": "PATH"}, 0o644, "0640"),
    "prefix/app.conf": ({"fetch": "s3://files/", "to": "PARENT", "template": True}, 0o644, "0640"),
    "prefix-acl/app.conf": ({"fetch": "s3://files/", "to": "PARENT", "template": True}, 0o644, "0640"),
    "prefix-plain/key": ({"fetch": "s3://files/", "to": "PARENT", "template": True}, 0o644, "0644"),
    "sensitive-fetch": ({"fetch": "s3://files/key", "to": "PATH", "sensitive": True}, None, "0600"),
    "sensitive-prefix/key": ({"fetch": "s3://files/", "to": "PARENT", "sensitive": True}, None, "0600"),
    "sensitive-archive/key": (
        {"fetch": "s3://tars/a", "to": "PARENT", "extract": True, "sensitive": True},
        None,
        "0600",
    ),
    "edit": ({"edit": "PATH", "line": SECRET}, None, "0600"),
    "edit-of-private": ({"edit": "PATH", "line": SECRET}, 0o640, "0640"),
    "edit-with-mode": ({"edit": "PATH", "line": SECRET, "mode": "0644"}, 0o644, "0644"),
}
REFUSED = {
    "line": {"edit": "PATH", "line": SECRET},
    "section": {"edit": "PATH", "line": "a=b", "section": SECRET},
    "merge": {"edit": "PATH", "merge": {"a": {"b": SECRET}}},
    "sensitive": {"edit": "PATH", "line": "a=b", "sensitive": True},
}


class Boot(NamedTuple):
    work: Path
    outcomes: dict
    has_acls: bool


def at(path, step):
    places = {"PATH": str(path), "PARENT": str(path.parent)}
    return {key: places.get(str(value), value) for key, value in step.items()}


def make(path, permissions):
    path.parent.mkdir(exist_ok=True)
    path.write_text("old\n")
    path.chmod(permissions)


def give_acl(path):
    """Set user::rw-, user:12345:r--, group::r--, mask::r-- and other::r--, in the kernel's format."""
    entries = [(0x01, 6, -1), (0x02, 4, 12345), (0x04, 4, -1), (0x10, 4, -1), (0x20, 4, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except OSError:
        return False
    return True


@pytest.fixture(scope="module")
def boot(tmp_path_factory):
    """One run that has a step for every case."""
    with SimulatedAws() as aws, Host(tmp_path_factory.mktemp("modes"), aws.environment()) as host:
        aws.secrets.put("db", PASSWORD)
        aws.s3.put("files", "app.conf", SECRET.encode())
        aws.s3.put("files", "key", b"plain")
        aws.s3.put("tars", "a", tar(("key", b"private")))
        steps = {}
        for name, (step, before, _) in CASES.items():
            steps[name] = at(host.work / name, step)
            if before:
                make(host.work / name, before)
        for name, step in REFUSED.items():
            steps[name] = at(host.work / name, step)
            make(host.work / name, 0o644)
        has_acls = give_acl(host.work / "prefix-acl/app.conf")

        results = outcomes(host, list(steps.values()))
        return Boot(host.work, dict(zip(steps, results)), has_acls)


@pytest.mark.parametrize("case", CASES)
def test_a_file_with_a_secret_is_closed_to_others_unless_its_mode_is_given(boot, case):
    if "acl" in case and not boot.has_acls:
        pytest.skip("this filesystem has no ACLs")
    _step, _mode_before, mode_after = CASES[case]

    assert boot.outcomes[case] is True
    assert mode(boot.work / case) == mode_after


@pytest.mark.parametrize("case", REFUSED)
def test_an_edit_puts_no_secret_in_a_file_that_everyone_reads(boot, case):
    assert "which every user can read" in boot.outcomes[case]
    assert 'mode: "0644"' in boot.outcomes[case]
    assert (boot.work / case).read_text() == "old\n"
    assert mode(boot.work / case) == "0644"
