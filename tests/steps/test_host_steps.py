"""package, user, group, service, mount and swap, without root. They run for real in tests/boot and tests/power."""

import contextlib
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.deadline import Deadline
from agent.errors import AgentError, Transient
from agent.host import mount_table, process
from agent.host.layout import Layout
from agent.provision import devices, fstab, mount_flags, packages
from agent.provision.packages import apt_plan
from agent.provision.tools import Tools

MISTAKES = {
    "{package: [--allow-unauthenticated]}": "is not a package",
    "{package: nginx-}": "is not a package",  # apt would remove it.
    "{package: nginx jq}": "several as a list",
    "{package: 'https://example.com/a.rpm'}": "a fetch step first",
    "{user: -o}": "a name such as app",
    "{user: '1000'}": "a name such as app",
    "{user: app, groups: 'a,root'}": "a name such as app",
    "{user: app, home: '/a:b'}": "no colon",
    "{group: app, gid: -1}": "a whole number",
    "{service: --force}": "one unit's name",
    "{service: 'app*'}": "one unit's name",
    "{service: app, restart_on: [nothing]}": 'refers to "nothing"',
    "{service: app, state: stopped, restart_on: [first]}": "does not go with state: stopped",
    "{mount: /data/.., from: /dev/sdf}": "cannot be /",
    "{mount: /data}": '"from" is missing',
    "{mount: /data, from: '-o:/x'}": "a device such as /dev/sdf",
    '{mount: /data, from: "/dev/sdf\\n/dev/sdg /etc"}': "must be one line",
    "{mount: /data, from: /dev/sdf, options: 'ro 0 0'}": "with no spaces",
    "{mount: /data, from: /srv, format: true}": "goes only with a device",
    "{mount: /data, from: /sdf, type: xfs}": "starts with /dev/",
    "{mount: /data, from: 'efs:/', optional: true}": "may only be late",
    "{swap: /swap, size: 2048}": "write 512M or 2G",
    "{swap: /dev/sdf, size: 2G}": "a device is used whole",
}

# As yum 3 behaves: it will not go back a version unless told to, and it can exit 0 with a pin unmet.
YUM = """#!/bin/sh
echo "$*" >>"$WORK/calls"
case "$*" in
*"install tool-1.0") echo "Error: Nothing to do"; exit 1 ;;
*"downgrade tool-1.0") echo "tool noarch 0:1.0-1" >"$WORK/installed" ;;
*"install unknown") echo "No package unknown available."; exit 1 ;;
*"install flaky") [ -e "$WORK/tried" ] || { : >"$WORK/tried"; echo "No more mirrors to try."; exit 1; }
    echo "flaky noarch 0:1-1" >>"$WORK/installed" ;;
*"install locked") echo "error: can't create transaction lock on /var/lib/rpm/.rpm.lock"; exit 1 ;;
*"install busy") echo "Failed to obtain rpm transaction lock. Another transaction is in progress."; exit 1 ;;
esac
"""
RPM = '#!/bin/sh\ncase "$*" in *--all*) cat "$WORK/installed" ;; *) exit 1 ;; esac'


@pytest.fixture(scope="module")
def validation(new_host):
    """The result of validating a config that has each of MISTAKES on a line of its own, from line 3."""
    host = new_host()
    lines = ["steps:", "  - {name: first, run: 'true'}"]
    lines.extend(f"  - {step}" for step in MISTAKES)
    return host.agent("validate", host.config("\n".join(lines) + "\n"))


@pytest.mark.parametrize(("line_number", "step"), list(enumerate(MISTAKES, start=3)))
def test_each_mistake_is_named_at_its_line(validation, line_number, step):
    assert validation.code == 1
    messages = [line for line in validation.output.splitlines() if f".yaml:{line_number}:" in line]
    assert any(MISTAKES[step] in message for message in messages)


def stand_ins(offline, **scripts):
    for name, script in scripts.items():
        path = offline.work / name.replace("_", "-")
        path.write_text(script)
        path.chmod(0o755)
    return {"PATH": f"{offline.work}:{offline.env['PATH']}"}


def test_a_looked_up_value_never_becomes_an_option_or_a_line(offline):
    tools = dict.fromkeys(("apt_get", "dnf", "useradd", "systemctl", "mount", "swapon"), '#!/bin/sh\n: >"$WORK/ran"')
    config = """
    steps:
      - {package: "{{ vars.option }}", ignore_errors: true}
      - {user: "{{ vars.option }}", ignore_errors: true}
      - {service: "{{ vars.option }}", ignore_errors: true}
      - {mount: WORK/a, from: /dev/none, timeout: 1, options: "{{ vars.lines }}", ignore_errors: true}
      - {swap: "/dev/{{ vars.lines }}", timeout: 1, ignore_errors: true}
    """

    steps = offline.succeed(config, "--var", "option=--help", "--var", "lines=ro\nx", env=stand_ins(offline, **tools))

    messages = [step["reason"]["message"] for step in steps.values()]
    assert all('"--help" is not' in message for message in messages[:3]), messages
    assert all("must be one line" in message for message in messages[3:]), messages
    assert not (offline.work / "ran").exists()


@pytest.fixture
def yum_install(offline, monkeypatch):
    """Installs with a stand-in yum. It is asked for by name, as a step would choose this machine's own manager."""
    monkeypatch.setenv("PATH", stand_ins(offline, yum=YUM, rpm=RPM)["PATH"])
    monkeypatch.setenv("WORK", str(offline.work))
    (offline.work / "installed").write_text("tool noarch 0:2.0-1\n")

    def install(text):
        deadline = Deadline(60)

        def give_up_on_the_lock(progress):
            if "lock" in progress:
                deadline.reset(0)

        def run(argv, env, output):
            return process.run(argv, deadline, output)

        tools = Tools(Layout(str(offline.root)), deadline, len, run, give_up_on_the_lock)
        return packages.install(tools, [packages.Package.parse(text)], "yum")

    return install


def test_yum_is_not_run_for_what_is_installed(offline, yum_install):
    assert yum_install("tool") == set()
    assert offline.lines("calls") == []


def test_yum_is_told_to_downgrade(yum_install):
    assert yum_install("tool=1.0") == {"tool"}


def test_yum_is_retried_when_its_mirrors_fail(yum_install):
    assert yum_install("flaky") == {"flaky"}


def test_yum_names_an_unknown_package(yum_install):
    with pytest.raises(AgentError, match="No package unknown available"):
        yum_install("unknown")


def test_yum_is_not_taken_at_its_word(yum_install):
    with pytest.raises(AgentError, match="yum reported success, but held=2 is not installed"):
        yum_install("held=2")


@pytest.mark.parametrize("package", ["locked", "busy"], ids=["as yum says it", "as dnf 5 says it"])
def test_a_held_rpm_lock_is_a_passing_fault(yum_install, package):
    with pytest.raises(Transient, match="transaction lock"):
        yum_install(package)


@pytest.mark.parametrize("pin", ["1:16.0.2-1", "16.0.2-1", "1:16.0.2", "16.0.2", "16.*"])
def test_a_pin_may_leave_out_the_epoch_and_the_release(pin):
    assert packages.fits("1:16.0.2-1", pin)


@pytest.mark.parametrize("pin", ["16", "16.0.20", "2:16.0.2", "16.0.2-2"])
def test_a_pin_is_no_prefix_and_what_it_gives_must_match(pin):
    assert not packages.fits("1:16.0.2-1", pin)


@pytest.mark.parametrize(
    ("replaces", "may_go"),
    [
        ("", False),
        ("older", False),
        ("other, old", True),
        ("old:any (<< 2)", True),
        ("old (<< 1)", False),
        ("role", True),
        ("role (<< 2)", False),  # A version speaks of a real package.
    ],
)
def test_apt_may_remove_only_what_is_replaced(replaces, may_go):
    plan = apt_plan.parse("Remv old:i386 [1] [app:amd64 ]\nInst new [1] (2 stable [all])\nConf new (2 stable [all])\n")
    arriving = apt_plan.controls_in(f"Package: new\nVersion: 2\nReplaces: {replaces}\nDescription: a\n Replaces: old\n")
    present = [apt_plan.Control("old", "1", provides="role (= 1), another")]

    assert plan == ([packages.Package("new", "2")], ["old"])
    with contextlib.nullcontext() if may_go else pytest.raises(AgentError, match="would remove old"):
        apt_plan.check_removals(plan, [], present, arriving, lambda version, _, limit: version < limit)


@pytest.mark.parametrize(
    ("wanted", "live", "unmet"),
    [
        ("noexec,nodev,discard", "rw,nodev,relatime", "noexec"),
        ("rw,exec", "ro,noexec", "rw,exec"),
        ("defaults", "ro,noexec", ""),
        ("noexec,exec", "rw", ""),
        ("user,exec", "rw,nodev", "nosuid"),
        ("noatime", "rw,relatime", "noatime"),
        ("noatime,strictatime", "rw", ""),
    ],
)
def test_mount_flags_are_judged_by_the_kernels_table(wanted, live, unmet):
    assert ",".join(mount_flags.unmet(wanted.split(","), live.split(","))) == unmet


@given(st.lists(st.text(st.sampled_from("ab/ \t\n\r\\#04\x0b\x85é"), min_size=1), min_size=2, max_size=2))
def test_any_path_makes_one_fstab_line_and_only_once(paths):
    others = "# kept\nUUID=1 /elsewhere ext4 defaults 0 1"
    entry = mount_table.Entry(f"/{paths[0]}", f"/{paths[1]}", "none", "bind")

    once = fstab.with_entry(others, entry)

    assert once.startswith(f"{others}\n")
    assert once.count("\n") == 3
    assert fstab.with_entry(once + once.removeprefix(f"{others}\n"), entry) == once


def test_zeros_and_noise_are_unwritten_but_one_written_page_is_not():
    noise = random.Random(0).randbytes(1 << 16)
    assert devices.looks_unwritten(bytes(1 << 16) + noise)
    assert not devices.looks_unwritten(noise + b"x".ljust(4096, b"\0") + noise)


@pytest.mark.parametrize("name", [b"sdf", b"/dev/sdf", b"xvdf", b"/dev/xvdf"])
def test_an_ebs_volume_is_known_by_any_spelling_of_its_name(name):
    assert devices.attachment_name(bytes(3072) + name.ljust(32) + bytes(992)) == "f"
