"""Building an image: `install`, `install --require-run` and `clean`."""

from .harness.guest import NO_AGENT
from .harness.steps import HOLD, release, wait_until_held
from .harness.verdicts import assert_failure, assert_success, verdicts_tried

ANOTHER_INSTANCE = "i-0fedcba9876543210"


def build_image(machine, require_run):
    machine.tell_every_unit_about_aws()
    machine.boot(NO_AGENT)
    machine.wait_for_cloud_init()
    machine.run(f"bootstrap-agent install --require-run {require_run}; bootstrap-agent clean")


def launch_from_image(machine, aws, **arguments):
    machine.shut_down()
    aws.instance.id = ANOTHER_INSTANCE
    aws.add_stack()
    aws.add_group()
    aws.calls.clear()
    machine.boot(instance_id=ANOTHER_INSTANCE, **arguments)


def test_require_run_spares_the_builder_and_fails_a_silent_instance(machine, aws):
    build_image(machine, require_run="1s")
    machine.reboot()
    machine.wait_for_cloud_init()
    machine.wait_for_agent_to_end()
    assert verdicts_tried(aws) == set()
    assert machine.status()["state"] == "never_ran"

    launch_from_image(machine, aws, userdata=NO_AGENT)

    assert_failure(machine, aws)


def test_require_run_does_not_disturb_a_run(machine, aws):
    machine.configure("steps: [{run: 'true'}]")
    build_image(machine, require_run="10m")

    launch_from_image(machine, aws)

    assert_success(machine, aws)


def test_a_verdict_baked_into_the_image_is_not_this_instances(machine, aws):
    machine.configure("steps: [{file: /etc/whoami, content: '{{ instance.id }}'}, {run: mkdir /root/once}]")
    machine.boot()
    assert_success(machine, aws)

    launch_from_image(machine, aws)

    assert_failure(machine, aws)
    assert machine.read("/etc/whoami") == ANOTHER_INSTANCE


def test_clean_is_refused_during_a_run_and_forgets_a_finished_one(machine, aws):
    machine.configure(f"steps: [{{run: '{HOLD}'}}]")
    machine.boot()
    wait_until_held(machine)

    assert machine.run("bootstrap-agent clean", check=False).returncode != 0
    release(machine)
    assert_success(machine, aws)
    machine.run("bootstrap-agent clean")

    assert machine.status()["state"] == "never_ran"
    left = machine.run("grep -rl . /var/lib/bootstrap-agent /var/log/bootstrap-agent", check=False)
    assert left.stdout == ""
