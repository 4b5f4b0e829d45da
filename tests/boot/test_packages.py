"""`package`, `user` and `group`, with the real apt and shadow tools."""

from .harness.commands import host
from .harness.outcomes import CHANGED, SAME, assert_outcomes, check, config_of, outcomes
from .harness.repositories import build_deb

# It refuses the first request for the index and for each flaky package, as a mirror under load does.
MIRROR = """
import http.server, os
class Flaky(http.server.SimpleHTTPRequestHandler):
    refused = set()
    def do_GET(self):
        if ("flaky" in self.path or self.path.endswith("/Packages")) and self.path not in self.refused:
            self.refused.add(self.path)
            return self.send_error(503)
        super().do_GET()
os.chdir("/srv/repo")
server = http.server.ThreadingHTTPServer(("127.0.0.1", 8099), Flaky)
if not os.fork():
    server.serve_forever()
"""

# Holds a lock as apt does, until /run/unlock appears.
HOLDER = """
import fcntl, os, sys, time
held = open(sys.argv[1], "w")
fcntl.lockf(held, fcntl.LOCK_EX)
os.system("systemd-notify --ready")
while not os.path.exists("/run/unlock"):
    time.sleep(0.05)
"""

# Kills dpkg in the middle of its work, once.
CUT = "[ -e /root/was-cut ] || { touch /root/was-cut; kill -9 $PPID; }"


def hold(lock):
    unit = "systemd-run --quiet -p Type=notify -p NotifyAccess=all"
    return f"rm -f /run/unlock; {unit} python3 /srv/holder.py {lock}"


def build(machine, scratch, name, version, *, depends="", **scripts):
    files = {f"DEBIAN/{key}": f"#!/bin/sh\n{text}\n" for key, text in scripts.items()}
    files.update({"DEBIAN/conffiles": f"/etc/{name}.conf\n", f"etc/{name}.conf": version})
    return build_deb(machine, scratch, name, version, {"Depends": depends}, files)


def versions(machine, names):
    return machine.run(f"dpkg-query -W -f '${{Package}} ${{Version}} ${{db:Status-Status}}\n' {names}").stdout


def test_apt_installs_what_is_missing_through_locks_flaky_mirrors_and_a_cut(machine, tmp_path):
    index = [
        build(machine, tmp_path, "tool", "1:1.0-1"),
        build(machine, tmp_path, "tool", "1:2.0-1"),
        build(machine, tmp_path, "flaky", "1.0"),
        build(machine, tmp_path, "spare", "1.0"),
        build(machine, tmp_path, "library", "1.0"),
        build(machine, tmp_path, "cut-unpacking", "1.0", preinst=CUT.replace("was-cut", "was-cut-early")),
        build(machine, tmp_path, "cut-configuring", "1.0", postinst=CUT),
        build(machine, tmp_path, "broken", "1.0", postinst="echo no licence key; exit 1"),
    ]
    build(machine, tmp_path, "app", "3.0", depends="library")
    build(machine, tmp_path, "needy", "1.0", depends="absent")
    machine.write("/srv/repo/Packages", "".join(index))
    machine.write("/srv/late", build(machine, tmp_path, "late", "1.0"))
    machine.write("/srv/mirror.py", MIRROR)
    machine.write("/srv/holder.py", HOLDER)
    machine.write("/etc/apt/sources.list", "deb [trusted=yes] http://127.0.0.1:8099 ./\n")
    machine.write("/etc/apt/apt.conf.d/90-test", 'Acquire::Retries "0";\n')
    machine.write("/etc/tool.conf", "ours")  # dpkg would ask which to keep.
    launch = {
        "mirror": {"run": "python3 /srv/mirror.py >/dev/null 2>&1"},
        "hold": {"run": hold("/var/lib/dpkg/lock-frontend")},
        "named": {"package": ["tool=1.0", "flaky"]},
        "file": {"package": "/srv/repo/app-3.0.deb"},
    }
    machine.configure(config_of(launch))
    machine.boot()

    machine.wait_until(lambda: "Could not get lock" in machine.run("bootstrap-agent logs", check=False).stdout, "apt")
    machine.run("touch /run/unlock")
    machine.wait_for_cloud_init()

    assert_outcomes(outcomes(machine.status()), {"named": CHANGED, "file": CHANGED})
    assert versions(machine, "app flaky library tool").splitlines() == [
        "app 3.0 installed",
        "flaky 1.0 installed",
        "library 1.0 installed",
        "tool 1:1.0-1 installed",
    ]
    assert machine.read("/etc/tool.conf") == "ours"

    check(
        machine,
        {
            "hold": ({"run": hold("/var/lib/dpkg/lock-frontend")}, CHANGED),
            "named again, with no need of the lock": (launch["named"], SAME),
            "file again": (launch["file"], SAME),
            "no upgrade": ({"package": "tool"}, SAME),
            "release": ({"run": "touch /run/unlock; cat /srv/late >>/srv/repo/Packages"}, CHANGED),
            "newer than the index": ({"package": "late"}, CHANGED),
            "upgrade": ({"package": "tool=2.*"}, CHANGED),
            "downgrade": ({"package": "tool=1:1.0-1"}, CHANGED),
            "unknown": ({"package": ["tool", "libr.ry"]}, "Unable to locate package libr.ry"),
            "no file": ({"package": "/srv/none.deb"}, "there is no file /srv/none.deb"),
            "cut 1": ({"run": "! dpkg -i /srv/repo/cut-configuring-1.0.deb"}, CHANGED),
            "cut 2": ({"run": "! dpkg -i /srv/repo/cut-unpacking-1.0.deb"}, CHANGED),
            "repair": ({"package": ["cut-unpacking", "cut-configuring"]}, CHANGED),
            "sound": ({"run": 'dpkg --audit; test -z "$(dpkg --audit)"'}, CHANGED),
            "unmet": ({"run": "! dpkg -i /srv/repo/needy-1.0.deb"}, CHANGED),
            "not repaired by removal": ({"package": "spare"}, "needy : Depends: absent"),
            "still there": ({"run": "test -e /etc/needy.conf.dpkg-new; dpkg --purge needy"}, CHANGED),
            "broken": ({"package": "broken"}, "broken"),
        },
    )
    assert versions(machine, "tool") == "tool 1:1.0-1 installed\n"


def test_users_and_groups_are_made_once_and_only_added_to(machine):
    launch = {
        "group": {"group": "docker", "system": True},
        "numbered": {"group": "ops", "gid": 4200},
        "person": {"user": "app", "groups": ["docker"]},
        "daemon": {"user": "consul", "system": True, "home": "/opt/deep/consul"},
        "homeless": {"user": "metrics", "system": True, "uid": 420},
        "in its group": {"user": "ops", "shell": "/bin/sh"},
        "more": {"user": "app", "groups": "ops"},
    }
    # The first holds the lock until the agent has had to try again.
    locking = "echo -n 1 >/etc/group.lock; (until grep -q retrying $LOG; do sleep 0.1; done; rm /etc/group.lock) &"
    lock = {"run": locking, "env": {"LOG": "/var/log/bootstrap-agent/agent.jsonl"}}
    machine.write("/etc/passwd.lock", "")  # A power cut leaves it so.
    host("touch", "--date=2001-01-01", machine.on_disk("/etc/passwd.lock"))
    machine.configure(config_of({"lock": lock, **launch, "as": {"run": "id -Gn >~/groups", "as": "app"}}))
    machine.boot()
    machine.wait_for_cloud_init()

    assert set(outcomes(machine.status()).values()) == {CHANGED}
    assert machine.read("/home/app/groups").split() == ["app", "docker", "ops"]
    users = {line.split(":")[0]: line.split(":") for line in machine.read("/etc/passwd").splitlines()}
    assert users["app"][6] == "/bin/bash"
    assert users["ops"][3] == "4200"
    assert users["ops"][6] == "/bin/sh"
    assert int(users["consul"][2]) < 1000
    assert users["metrics"][2] == "420"
    assert users["metrics"][6] == "/sbin/nologin"
    assert machine.run("stat -c %U:%G /opt/deep /opt/deep/consul").stdout.split() == ["root:root", "consul:consul"]
    assert not machine.exists("/home/metrics")

    check(
        machine,
        {
            **{name: (step, SAME) for name, step in launch.items()},
            "homeless on purpose": ({"user": "nobody"}, SAME),
            "shell": ({"user": "ops", "shell": "/bin/bash"}, CHANGED),
            "no group": ({"user": "new", "groups": ["dokcer"]}, 'there is no group "dokcer"'),
            "other gid": ({"group": "ops", "gid": 4201}, "exists with gid 4200, not 4201"),
            "other uid": ({"user": "metrics", "uid": 421}, "exists with uid 420, not 421"),
            "cut": ({"run": "echo half:x:4300:4300::/home/half:/bin/bash >>/etc/passwd"}, CHANGED),
            "finished": ({"user": "half"}, CHANGED),
            "finished again": ({"user": "half"}, SAME),
        },
    )
    assert machine.run("stat -c %U:%G /home/half; grep -c ^half: /etc/shadow").stdout.split() == ["half:half", "1"]
    assert machine.run("id new", check=False).returncode == 1
