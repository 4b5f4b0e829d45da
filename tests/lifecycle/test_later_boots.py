"""`on_boot`, which runs at each boot after the launch."""

from harness import until

FAILS_AT_BOOT = """
    steps: []
    on_boot: [{name: warm up, run: exit 7}]
    on_service: [{run: touch $WORK/serving}]
"""


def test_on_boot_needs_no_process_between_boots(host, fleet):
    host.succeed(FAILS_AT_BOOT)

    assert (host.work / "serving").exists()
    until(lambda: not host.processes())


def test_a_failure_of_on_boot_is_shown_but_removes_nothing(host, fleet):
    host.succeed(FAILS_AT_BOOT)
    until(lambda: not host.processes())
    host.cut_power()
    calls_before = len(fleet.calls)

    result = host.agent("resume")

    assert result.code == 0
    assert host.published()["phases"]["on_boot"]["reason"]["message"] == "exit 7"
    assert {call.service for call in fleet.calls[calls_before:]} == {"imds"}
    assert "warm up" in host.agent("status").stdout
