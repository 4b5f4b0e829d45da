"""`package` with the real dnf and rpm, as Debian builds them."""

import pytest

from .harness.debian import DEBIAN_13
from .harness.outcomes import CHANGED, SAME, assert_outcomes, check, config_of, outcomes
from .harness.repositories import use_dnf

SPEC = """Name: %{n}
Version: %{v}
Release: 1
Summary: for a test
License: none
BuildArch: noarch
Provides: %{n}-alias
%{?needs:Requires: %{needs}}
%{?stands_for:Provides: %{stands_for}}
%{?stands_for:Conflicts: %{stands_for}}
%description
%files
"""
PREPARE = """
build() { rpmbuild --quiet -bb -D "_rpmdir /srv/$1" -D "n $2" -D "v $3" -D "${4:-none none}" /srv/test.spec; }
build repo tool 1.0; build repo tool 2.0; build repo library 1.0; build repo other 1.0
build repo curl 1.0; build repo curl-minimal 1.0 'stands_for curl'; build repo jq 1.0
build files app 3.0 'needs library'; build files late 1.0
createrepo_c --quiet /srv/repo
"""
# Holds rpm's lock until the agent has had to try again.
HOLDER = """
import fcntl, os, subprocess, time
held = open(subprocess.getoutput("rpm --eval %_rpmlock_path"), "w")
if not os.fork():
    fcntl.lockf(held, fcntl.LOCK_EX)
    open("/run/locked", "w")
    while "retrying" not in open("/var/log/bootstrap-agent/agent.jsonl").read():
        time.sleep(0.1)
while not os.path.exists("/run/locked"):
    time.sleep(0.05)
"""


@pytest.fixture
def debian():
    return DEBIAN_13


def test_dnf_installs_what_is_missing_through_a_held_lock(machine):
    machine.write("/srv/test.spec", SPEC)
    machine.write("/srv/holder.py", HOLDER)
    use_dnf(machine)
    launch = {
        "prepare": {"run": f"{PREPARE}rpm --initdb; python3 /srv/holder.py >/dev/null 2>&1"},
        "named": {"package": ["tool=1.0", "other"]},
        "file": {"package": "/srv/files/noarch/app-3.0-1.noarch.rpm"},
    }
    machine.configure(config_of(launch))
    machine.boot()
    machine.wait_for_cloud_init()

    assert_outcomes(outcomes(machine.status()), dict.fromkeys(launch, CHANGED))
    assert "transaction lock" in machine.run("bootstrap-agent logs named").stdout
    installed = ["app-3.0-1.noarch", "library-1.0-1.noarch", "other-1.0-1.noarch", "tool-1.0-1.noarch"]
    assert sorted(machine.run("rpm -qa").stdout.split()) == installed
    publish = "cp /srv/files/noarch/late-* /srv/repo; createrepo_c --quiet /srv/repo"
    check(
        machine,
        {
            "named": (launch["named"], SAME),
            "file": (launch["file"], SAME),
            "no upgrade": ({"package": "tool"}, SAME),
            "provided": ({"package": "tool-alias"}, SAME),
            "minimal": ({"package": "curl-minimal"}, CHANGED),
            "met by the minimal one": ({"package": "curl"}, SAME),
            "beside another": ({"package": ["curl", "jq"]}, CHANGED),
            "both are there": ({"run": "rpm -q curl-minimal jq"}, CHANGED),
            "the full one": ({"package": "curl=1.0"}, "dnf -y swap OLD NEW"),
            "upgrade": ({"package": "tool=2.0-1"}, CHANGED),
            "downgrade": ({"package": "tool=1.*"}, CHANGED),
            "unknown": ({"package": ["tool", "nothing"]}, "No match for argument: nothing"),
            "publish": ({"run": publish}, CHANGED),
            "newer than the index": ({"package": "late"}, CHANGED),
        },
    )
