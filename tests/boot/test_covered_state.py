"""A step mounts a new disk over the directories that hold the agent's state and its logs."""

import json

import pytest

from .harness.sample import sampled
from .harness.verdicts import assert_success

# A bind mount, in fstab too, stands for the new disk: a container has no block devices.
COVER = """
for name in lib log; do
  mkdir -p /disk/$name
  {fill}
  echo "/disk/$name /var/$name none bind 0 0" >> /etc/fstab
  mount --bind /disk/$name /var/$name
done
"""
FILLS = {
    "copied": "cp -a /var/$name/. /disk/$name",
    # Without its own record, cloud-init would take the next boot for the first, and run the userdata again.
    "blank": "test $name = log || cp -a /var/lib/cloud /disk/lib",
}


@pytest.mark.parametrize("disk", sampled(["blank"], FILLS))
def test_state_and_logs_survive_a_mount_over_them(machine, aws, disk):
    steps = [
        {"name": "before", "run": "echo before | tee -a /root/ran /dev/stderr", "capture": "word"},
        {"name": "cover", "run": COVER.format(fill=FILLS[disk])},
        {"name": "reboot", "reboot": True},
        {"name": "after", "run": 'echo "after $WORD" | tee -a /root/ran', "env": {"WORD": "{{ vars.word }}"}},
    ]
    machine.configure(json.dumps({"steps": steps}))
    machine.boot()

    assert_success(machine, aws)
    machine.run("mountpoint /var/lib; mountpoint /var/log")
    assert machine.read("/root/ran") == "before\nafter before\n"
    found = [(step["name"], step["state"]) for step in machine.status()["steps"]]
    assert found == [(step["name"], "succeeded") for step in steps]
    logs = machine.run("bootstrap-agent logs before; bootstrap-agent logs after").stdout
    assert logs == "before\nafter before\n"
    events = [json.loads(line)["event"] for line in machine.read("/var/log/bootstrap-agent/agent.jsonl").splitlines()]
    assert {"run_started", "run_succeeded"} <= set(events)
