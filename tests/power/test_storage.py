"""`mount` and `swap`, on real block devices."""

import json
import os

import pytest
from boot.harness.commands import host
from boot.harness.debian import DEBIAN_12_WITH_KERNEL
from boot.harness.outcomes import CHANGED, SAME, SKIPPED, assert_outcomes, check, config_of, outcomes, published

from .harness.disks import AS_INSTANCE_STORE, UNITS, disk, show_local_disks_as_instance_store

# An ordinary service, with no word about mounts. It notes what it finds at each start.
BUILDER = """[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=sh -c 'echo $(findmnt -no FSTYPE /srv/builds) $(stat -c %%U:%%a /fast /srv/builds /fast/cache) \\
    $(grep -c /fast/swap /proc/swaps) $(ls /srv/builds) >>/root/found'
[Install]
WantedBy=multi-user.target
"""


@pytest.fixture
def debian():
    return DEBIAN_12_WITH_KERNEL.plus("nfs-kernel-server")


def boot(vm, steps):
    """Without cloud-init, the NFS server and AWS, which are most of an emulated boot's time."""
    vm.configure(config_of(steps))
    vm.write("/etc/cloud/cloud-init.disabled", "")
    for link in (vm.root / "etc/systemd/system").glob("*.wants/*"):
        if link.name.startswith(("nfs-", "rpcbind")):
            link.unlink()
    vm.environment["AWS_EC2_METADATA_DISABLED"] = "true"
    vm.boot()
    wait_for(vm, "systemctl is-active multi-user.target")


def start(vm, steps):
    boot(vm, steps)
    vm.run("bootstrap-agent run")
    return outcomes(published(vm))


def wait_for(vm, command):
    """In the guest, and slowly: asking from outside ten times a second would take its one CPU."""
    vm.run(f"until {command}; do sleep 1; done")


def test_a_device_that_is_not_blank_is_never_written_to(vm, tmp_path):
    contents = {
        "ext4": (lambda image: host("mke2fs", "-q", "-t", "ext4", image), "holds a filesystem (ext4)"),
        "table": (lambda image: patch(image, 446, PARTITION), "holds a partition table"),
        "luks": (lambda image: patch(image, 0, b"LUKS\xba\xbe\0\1"), "holds crypto_LUKS"),
        "archive": (lambda image: patch(image, 0, b"a backup, written raw\n" * 50), "holds data of an unknown kind"),
        "tail": (lambda image: patch(image, (16 << 20) - 9000, b"a label"), "holds data of an unknown kind"),
    }
    cases = {}
    for serial, (fill, refusal) in contents.items():
        vm.add_disk(serial, 16, nvme=False)
        fill(tmp_path / f"{serial}.img")
        cases[f"mount {serial}"] = ({"mount": "/data", "from": disk(serial), "type": "xfs", "format": True}, refusal)
        cases[f"swap {serial}"] = ({"swap": disk(serial)}, refusal)
    for serial in ("blank", "local1", "local2"):
        vm.add_disk(serial, 16, nvme=serial != "blank")
    host("mke2fs", "-q", "-t", "ext4", tmp_path / "local2.img")
    blank = {"mount": "/data", "from": disk("blank"), "format": True}
    broken_probe = "printf '#!/bin/sh\\necho Input/output error >&2; exit 2' >$FILE; chmod +x $FILE"
    cases |= {
        "not asked": ({**blank, "format": False}, "is blank; to put a filesystem on it, add format: true"),
        "root": ({"swap": "/dev/nvme0n1"}, "holds a filesystem (ext4)"),
        "a file": ({"swap": "/etc/passwd", "size": "8M"}, "exists, and is not a swap file"),
        "none": ({"mount": "/fast", "from": "instance-store", "optional": True}, SKIPPED),
        "needed": ({"mount": "/fast", "from": "instance-store"}, "there is no instance store"),
        "local disks": ({"run": AS_INSTANCE_STORE}, CHANGED),
        "one in use": ({"mount": "/fast", "from": "instance-store"}, "holds a filesystem (ext4)"),
        "break": ({"run": broken_probe, "env": {"FILE": "/usr/local/sbin/blkid"}}, CHANGED),
        "failed probe": (blank, "cannot tell what is on"),
    }
    disks = list(tmp_path.glob("*.img"))
    before = [image.read_bytes() for image in disks]

    found = start(vm, {name: step for name, (step, _) in cases.items()})

    assert_outcomes(found, {name: expected for name, (_, expected) in cases.items()})
    assert "/data" not in vm.run("sync; cat /etc/fstab").stdout
    assert [image.name for image, old in zip(disks, before) if image.read_bytes() != old] == []


PARTITION = (bytes([0, 0, 0, 0, 0x83, 0, 0, 0, 0, 8, 0, 0, 0, 8, 0, 0])).ljust(64, b"\0") + b"\x55\xaa"


def patch(image, offset, data):
    with image.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def test_volumes_binds_shares_and_swap_are_set_up_once_and_come_back_at_boot(vm, tmp_path):
    for serial in ("data", "late", "swap"):
        vm.add_disk(serial, 64, nvme=False)
    patch(tmp_path / "data.img", 0, os.urandom(64 << 20))  # A new encrypted volume may read so.
    vm.write("/etc/fstab", "# ours\n/dev/gone /data ext4 nofail,noauto 0 0\n/dev/gone2 /data/ ext4 noauto 0 0")
    vm.write("/etc/exports", "/srv 127.0.0.1(rw,fsid=0,no_root_squash,no_subtree_check)\n")
    vm.write("/etc/nfs.conf.d/quick.conf", "[nfsd]\ngrace-time=10\nlease-time=10\n")
    steps = {
        "data": {"mount": "/data", "from": disk("data"), "format": True, "options": ["noatime", "nodev"]},
        "late": {"mount": "/mnt/late", "from": "/dev/sdf", "format": True},
        "bind": {"mount": "/opt/my builds", "from": "/data/builds", "options": "ro"},
        "device": {"swap": disk("swap")},
        "file": {"swap": "/var/swap/file", "size": "16M"},
        "share": {"mount": "/shared", "from": "127.0.0.1:/", "type": "nfs4", "options": "retry=0,soft"},
    }
    # Each comes only once the agent has had to wait for it.
    after = "until grep -q '{}' /var/log/bootstrap-agent/agent.jsonl; do sleep 1; done; "
    arrivals = {
        "attach": {"run": after.format("no device /dev/sdf") + f"ln -s {disk('late')} /dev/xvdf", "needs": []},
        "serve": {"run": after.format("mount failed") + "systemctl start nfs-server", "needs": []},
    }

    assert set(start(vm, {**steps, **arrivals}).values()) == {CHANGED}

    uuid = vm.run(f"blkid -p -o value -s UUID {disk('data')}").stdout.strip()
    fstab = vm.read("/etc/fstab").splitlines()
    assert fstab[:2] == ["# ours", f"UUID={uuid} /data ext4 noatime,nodev,nofail,x-systemd.before=local-fs.target 0 0"]
    assert len(fstab) == 1 + len(steps)
    assert "_netdev" in fstab[-1]
    assert vm.run("stat -c %a:%s /var/swap/file").stdout == f"600:{16 << 20}\n"
    assert vm.run("touch '/opt/my builds/x'", check=False).returncode == 1
    vm.run("echo kept >/data/builds/file")
    check(
        vm,
        {
            **{name: (step, SAME) for name, step in steps.items()},
            "taken": ({"mount": "/data", "from": "/dev/sdf"}, "is already mounted at /data"),
            "too large": ({"swap": "/var/swap/huge", "size": "1T"}, "does not fit"),
            "larger": ({"swap": "/var/swap/file", "size": "32M"}, CHANGED),
            "options": ({**steps["late"], "options": "noexec"}, CHANGED),
            "remounted": ({"run": "findmnt /mnt/late | grep noexec; umount /shared"}, CHANGED),
            "absent": ({"mount": "/none", "from": "/dev/sdz", "timeout": 2}, "there is no device /dev/sdz"),
        },
    )
    assert vm.run("ls -A /var/swap").stdout == "file\n"

    vm.reboot()  # The share has no server in this boot.
    wait_for(vm, "systemctl is-active basic.target")

    assert vm.read("/opt/my builds/file") == "kept\n"
    assert "noexec" in vm.run("findmnt /mnt/late").stdout
    wait_for(vm, "[ $(grep -c ^/ /proc/swaps) = 2 ]")
    # The call that tells an EBS volume's name. QEMU fills in the serial, though not Amazon's part.
    identify = "from agent.provision import devices; print(devices.identify_controller('/dev/nvme0n1')[4:24].decode())"
    assert vm.run(f'/opt/bootstrap-agent/bin/python -c "{identify}"').stdout.strip() == "root"


def test_the_instance_store_is_striped_kept_over_a_reboot_and_rebuilt_before_services_after_a_stop(vm, tmp_path):
    for serial in ("local1", "local2"):
        vm.add_disk(serial, 256)
    show_local_disks_as_instance_store(vm)
    vm.write(f"{UNITS}/builder.service", BUILDER)
    steps = {
        "fast": {"mount": "/fast", "from": "instance-store", "type": "xfs"},
        "builds": {"mount": "/srv/builds", "from": "/fast/work/builds", "optional": True},
        "swap": {"swap": "/fast/swap", "size": "16M"},
        "cache": {"directory": "/fast/cache", "owner": "daemon", "mode": "0750"},
    }
    later = {"own": {"run": "chmod 1777 /fast; chown nobody /srv/builds"}, "builder": {"service": "builder"}}
    ready = "xfs root:1777 nobody:755 daemon:750 1"

    def next_boot():
        wait_for(vm, "grep -sf /proc/sys/kernel/random/boot_id /var/lib/bootstrap-agent/runs/on_boot/record.json")
        wait_for(vm, "! systemctl is-active bootstrap-agent && systemctl is-active builder")
        return published(vm)["phases"]["on_boot"], vm.read("/root/found").splitlines()[-1]

    def stop_and_start(prepare=lambda image: None):
        vm.run("sync")
        vm.cut_power()
        for image in tmp_path.glob("local*.img"):
            os.truncate(image, 0)
            os.truncate(image, 256 << 20)
            prepare(image)
        vm.power_on()

    assert set(start(vm, {**steps, **later}).values()) == {CHANGED}
    assert "raid0" in vm.read("/proc/mdstat")
    check(vm, {name: (step, SAME) for name, step in steps.items()})
    fstab = vm.read("/etc/fstab")
    vm.run("touch /srv/builds/job")

    vm.reboot()
    on_boot, found = next_boot()
    assert on_boot["state"] == "succeeded"
    assert found == f"{ready} job"

    stop_and_start()
    on_boot, found = next_boot()
    assert on_boot["state"] == "succeeded"
    assert found == ready
    assert vm.read("/etc/fstab") == fstab
    assert "ordering cycle" not in vm.run("journalctl --boot").stdout

    stop_and_start(lambda image: patch(image, 0, b"not ours"))
    on_boot, _ = next_boot()
    assert "holds data of an unknown kind" in on_boot["reason"]["message"], json.dumps(on_boot)


def test_a_format_that_a_power_cut_ended_is_done_again(vm):
    vm.add_disk("data", 320, nvme=False)
    # The first time, it leaves the filesystem as mkfs.xfs does half-way: signed, and marked as in progress.
    vm.write(
        "/usr/local/sbin/mkfs.xfs",
        '#!/bin/sh -e\n/usr/sbin/mkfs.xfs "$@"\n[ ! -e /root/was-cut ] || exit 0\n'
        f"printf '\\1' | dd of={disk('data')} bs=1 seek=126 conv=notrunc\n"
        "touch /root/was-cut; sync; touch /run/half-way; sleep infinity\n",
        0o755,
    )
    boot(vm, {"data": {"mount": "/data", "from": disk("data"), "type": "xfs", "format": True}})
    vm.run("bootstrap-agent run --detach")
    wait_for(vm, "test -e /run/half-way")

    vm.cut_power()
    vm.power_on()
    wait_for(vm, "test -e /var/lib/bootstrap-agent/exit-code")

    assert outcomes(published(vm)) == {"data": CHANGED}
    assert vm.run("findmnt -no FSTYPE /data; ls -A /var/lib/bootstrap-agent/formatting").stdout == "xfs\n"
