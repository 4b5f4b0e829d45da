"""A step moves the agent's state, as when it puts /var/lib on another disk. A rename stands in for the mount.

The agent may be writing there meanwhile, so each script tries until it has its way.
"""

import shutil

from harness import until
from harness.verdicts import SUCCESS, heard

from agent.tools.simulator import Hook

HOLD = {"name": "hold", "run": "test -e $WORK/held || { touch $WORK/held; sleep 600; }", "retries": 1}
COUNT = {"name": "count", "run": "echo x >> $WORK/ran"}


def test_an_old_copy_that_takes_the_states_place_is_brought_up_to_date(host, fleet):
    swap = {"run": f"until rm -rf {host.state} && mv -T $WORK/copy {host.state}; do :; done"}
    host.start({"steps": [{"run": f"until cp -aT {host.state} $WORK/copy; do :; done"}, COUNT, swap, HOLD]})
    host.wait_for_file("held")
    host.cut_power()
    assert host.agent("resume").code == 0
    assert (heard(fleet), host.lines("ran")) == (SUCCESS, ["x"])


def test_the_covered_copy_is_not_resumed_when_the_disk_that_covered_it_is_gone(host, fleet):
    host.start({"steps": [{"run": f"mv {host.state} $WORK/under; mkdir -p {host.state}"}, HOLD, COUNT]})
    host.wait_for_file("held")
    host.cut_power()
    assert host.agent("resume").code == 0
    host.cut_power()
    shutil.rmtree(host.state)
    (host.work / "under").rename(host.state)

    assert host.agent("resume").code == 1

    assert (heard(fleet), fleet.group.health, host.lines("ran")) == (SUCCESS, [], ["x"])
    assert "not mounted now" in host.status()["reason"]["message"]


def test_a_detached_run_puts_back_the_config_that_its_drain_needs(host, aws):
    aws.add_group(hooks=[Hook("bootstrap-launch"), Hook("bootstrap-drain", "terminate")])
    host.run({"steps": [{"run": f"until rm -rf {host.state}; do :; done"}], "on_terminate": [COUNT]}, "--detach")
    until(lambda: aws.group.results)
    aws.group.scale_in()
    host.nudge_watcher()
    until(lambda: len(aws.group.results) == 2)
    assert host.lines("ran") == ["x"]
