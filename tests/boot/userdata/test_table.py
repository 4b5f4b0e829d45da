"""Each row gets the right verdict. ALL_BOOTS=1 plays every row on both releases, and with each kind of log."""

import itertools

import pytest

from ..harness.debian import DEBIAN_12, DEBIAN_13
from ..harness.outcomes import published
from ..harness.sample import sampled
from ..harness.verdicts import assert_failure, assert_success
from .broken import BROKEN
from .case import boot
from .working import WORKING

RELEASES = (DEBIAN_12, DEBIAN_13)
# The Debian 13 image has no `ip`, which cloud-init tells of at the start of a boot.
NO_IP_COMMAND = 'cloud-init warned "Could not print networks"; "Could not print routes": '
WORKING_SAMPLE = [
    (DEBIAN_12, "driver install that ends in reboot", "off"),
    (DEBIAN_12, "gzipped multipart with every kind of part", "reworded"),
    (DEBIAN_12, "logs that the image's builder left", "debug"),
    (DEBIAN_13, "driver install in two boots", "warning"),
    (DEBIAN_13, "power_state that the image's condition calls off", "debug"),
]
BROKEN_SAMPLE = [
    (DEBIAN_12, "cloud-config that is not YAML", "warning"),
    (DEBIAN_12, "fs_setup on a device that is not there", "debug"),
    (DEBIAN_13, "EKS node whose NodeConfig is refused", "debug"),
    (DEBIAN_13, "no data source", "debug"),
    (DEBIAN_13, "driver install that reboots and exits 1", "debug"),
]


def every_working_boot():
    yield from itertools.product(RELEASES, WORKING, ["debug"])
    releases = itertools.cycle(RELEASES)
    for name, log in itertools.product(WORKING, ["off", "warning", "reworded"]):
        yield next(releases), name, log


def every_broken_boot():
    yield from itertools.product(RELEASES, BROKEN, ["debug"])
    yield from itertools.product(RELEASES, ["cloud-config that is not YAML"], ["warning"])


def rows(sample, every_boot):
    chosen = sampled(sample, every_boot())
    return pytest.mark.parametrize(("debian", "name", "log"), chosen, ids=lambda value: str(value).replace(" ", "_"))


@rows(WORKING_SAMPLE, every_working_boot)
def test_a_working_host_passes(machine, aws, debian, name, log):
    case = WORKING[name]
    boot(machine, debian, case, log)

    assert_success(machine, aws)
    machine.run(case.proof)
    assert machine.boots == case.boots
    warnings = [warning for warning in published(machine)["warnings"] if not warning.startswith(NO_IP_COMMAND)]
    assert len(warnings) == (1 if case.warning else 0), warnings
    assert all(case.warning in warning for warning in warnings), warnings


@rows(BROKEN_SAMPLE, every_broken_boot)
def test_a_broken_host_fails_and_status_shows_the_cause(machine, aws, debian, name, log):
    case = BROKEN[name]
    boot(machine, debian, case, log)

    machine.wait_for_boot(case.boots)
    assert_failure(machine, aws)
    screen = machine.run("bootstrap-agent status", check=False).stdout
    assert published(machine)["reason"]["code"] == case.code, screen
    assert [words for words in case.shows if words not in screen] == [], screen
    assert [words for words in case.hides if words in screen] == [], screen
