"""Faults that a container cannot have, because its kernel is the host's."""

from boot.harness.verdicts import assert_failure, assert_success, verdicts_tried, wait_for_listeners

# The limit covers the runner too, and the kernel then kills the whole cgroup.
MEMORY_LIMIT = """
[Service]
MemoryMax=300M
OOMPolicy=kill
"""


def test_a_step_that_takes_all_the_memory_of_its_cgroup_signals_failure(vm, aws):
    vm.write("/etc/systemd/system/cloud-final.service.d/memory.conf", MEMORY_LIMIT)
    vm.configure("""steps: [{run: [python3, -c, "b'x' * 600 * 2**20"]}]""")
    vm.boot()

    assert_failure(vm, aws)
    assert vm.unit("cloud-final", "Result") == "oom-kill"
    assert "out of memory: Killed process" in vm.run("bootstrap-agent status", check=False).stdout


def test_a_root_disk_that_turns_read_only_signals_failure(vm, aws):
    vm.configure("""
steps:
  - run: echo u > /proc/sysrq-trigger; while touch /root/writable; do sleep 0.1; done
""")
    vm.boot()

    wait_for_listeners(vm, aws)
    assert verdicts_tried(aws) - {"Unhealthy"} == {"FAILURE", "ABANDON"}
    assert vm.run("findmnt -no OPTIONS /").stdout.startswith("ro,")
    assert vm.status()["state"] == "failed"


def test_a_clock_that_jumps_past_the_deadline_and_back_fails_nothing(vm, aws):
    vm.configure("""
steps:
  - run: date --set '+2 days'; sleep 5
    timeout: 10m
  - run: date --set '-4 days'; sleep 5
  - run: date --set '+2 days'
""")
    vm.boot()

    assert_success(vm, aws)
    assert all(0 <= step["seconds"] < 600 for step in vm.status()["steps"])
