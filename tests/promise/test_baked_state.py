"""Off Nitro, only IMDS can tell whose the stored state is."""

import pytest
from harness import until

from agent.tools.simulator import Fault

CONFIG = "signals: {codedeploy: {marker: WORK/marker}}\nsteps: []"


@pytest.mark.parametrize(
    ("is_own", "code", "marker", "declared_marker"),
    [(True, 0, "0\n", ["0"]), (False, 4, None, [])],
    ids=["own", "baked in"],
)
def test_stored_state_is_not_believed_until_imds_has_confirmed_it(host, aws, is_own, code, marker, declared_marker):
    host.succeed(CONFIG)
    host.cut_power()
    if not is_own:
        aws.instance.id = "i-0fffffffffffffff1"
    outage = Fault("error", "imds")
    aws.inject(outage)

    resume = host.spawn("resume")

    until(lambda: host.published()["state"] == "never_ran")
    assert (host.marker(), host.lines("marker")) == (None, [])
    assert host.agent("status").code == 4
    assert host.agent("status", "--wait", "--timeout", "0").code == 3

    outage.times = 0

    assert resume.wait() == 0
    assert host.agent("status").code == code
    assert host.marker() == marker
    assert host.lines("marker") == declared_marker
