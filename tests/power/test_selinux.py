"""Under SELinux, enforcing Debian's policy. nginx is the judge, as the policy confines it."""

import os

import pytest
from boot.harness.debian import DEBIAN_12_WITH_KERNEL
from boot.harness.outcomes import CHANGED, SAME, check, config_of, outcomes, published

from .harness.disks import disk, show_local_disks_as_instance_store

SITE = "server { listen 127.0.0.1:80; root /srv; }\n"
GET = """
import http.client, sys
for page in sys.argv[1:]:
    connection = http.client.HTTPConnection("127.0.0.1")
    connection.request("GET", f"/{page}/index.html")
    print(page, connection.getresponse().status)
"""
MOUNTS = {
    "volume": {"mount": "/srv/volume/www", "from": disk("data"), "format": True},
    "store": {"mount": "/srv/store/www", "from": "instance-store", "type": "xfs"},
    "no rule": {"mount": "/mnt/disks/other", "from": disk("other"), "format": True},
    "bind": {"mount": "/srv/bound/www", "from": "/mnt/disks/other/site"},
    "secrets": {"directory": "/srv/store/www/private"},
}
PAGES = ("volume/www", "store/www", "bound/www", "store/www/private")
WRITE_PAGES = "".join(f"echo hello >/srv/{page}/index.html\n" for page in PAGES)
# The last page has a label of its own, which nginx may not read. That shows that the policy is in force.
SERVED = dict(zip(PAGES, ["200", "200", "200", "403"]))
STAND_IN = "/usr/local/sbin/systemd-run"
FROM_HOME = """python3 -m venv --without-pip /root/venv
PYTHONPATH=$(echo /opt/bootstrap-agent/lib/*/site-packages) /root/venv/bin/python -m agent"""


@pytest.fixture
def debian():
    return DEBIAN_12_WITH_KERNEL.plus("nginx-light", "policycoreutils", "selinux-policy-default")


def answers(vm):
    said = vm.run(f"systemctl start nginx; python3 /root/get.py {' '.join(PAGES)}").stdout
    return dict(line.split() for line in said.splitlines())


def test_a_confined_server_reads_new_filesystems_also_after_a_stop(vm, tmp_path):
    vm.add_disk("data", 32, nvme=False)
    vm.add_disk("other", 32, nvme=False)
    vm.add_disk("local1", 320)
    show_local_disks_as_instance_store(vm)
    vm.write("/root/get.py", GET)
    vm.write("/root/again.yaml", "steps: [{run: 'true'}]")
    vm.write("/etc/nginx/sites-available/default", SITE)
    vm.write("/etc/cloud/cloud-init.disabled", "")
    vm.environment["AWS_EC2_METADATA_DISABLED"] = "true"
    pages = {"run": f"chcon -t shadow_t /srv/store/www/private\n{WRITE_PAGES}"}
    vm.configure(config_of({**MOUNTS, "pages": pages}))
    vm.boot(selinux=True)
    vm.run("until systemctl is-active multi-user.target; do sleep 1; done; bootstrap-agent run")

    assert set(outcomes(published(vm)).values()) == {CHANGED}
    assert published(vm)["warnings"] == []
    assert answers(vm) == SERVED
    assert "unlabeled_t" not in vm.run("stat -c %C /mnt/disks/other").stdout
    check(vm, {name: (step, SAME) for name, step in MOUNTS.items()})

    vm.run("sync")
    vm.cut_power()
    os.truncate(tmp_path / "local1.img", 0)
    os.truncate(tmp_path / "local1.img", 320 << 20)
    vm.power_on()
    vm.run(f"until systemctl is-active multi-user.target; do sleep 1; done; {WRITE_PAGES}")

    assert answers(vm) == SERVED

    assert_a_python_in_a_home_directory_is_refused_only_if_systemd_cannot_start_it(vm)


def assert_a_python_in_a_home_directory_is_refused_only_if_systemd_cannot_start_it(vm):
    """It shares the machine, as an emulated boot takes minutes.

    Debian's policy lets systemd start it. So a stand-in gives the answer that Red Hat's would.
    """
    assert vm.run(f"{FROM_HOME} install", check=False).returncode == 0

    vm.run(f"printf '#!/bin/sh\\nexit 203\\n' >{STAND_IN}; chmod +x {STAND_IN}")
    refused = vm.run(f"{FROM_HOME} install", check=False)

    assert refused.returncode == 1
    assert "SELinux does not let systemd start /root/venv/bin/python" in refused.stderr

    vm.run(f"{FROM_HOME} run --again /root/again.yaml")

    warning = published(vm)["rerun"]["warnings"][0]
    assert "make the virtual environment in /opt/bootstrap-agent" in warning
