"""`run --again` makes good what the runs before it left half done."""

import pytest

# A unit that is always up, and that notes its restarts.
SYSTEMCTL = """#!/bin/sh
case " $* " in
*" show "*) printf 'Id=app.service\\nLoadState=loaded\\nActiveState=active\\nType=notify\\n' ;;
*" restart "*) echo restart >>"$WORK/restarts" ;;
esac
"""
GATE = {"name": "gate", "run": "test -e $WORK/open"}
SERVICE = {"name": "app", "service": "app", "restart_on": ["settings"]}


def settings(**keys):
    return {"name": "settings", "file": "WORK/app.conf", "content": "one", **keys}


@pytest.fixture
def host(offline):
    systemctl = offline.work / "systemctl"
    systemctl.write_text(SYSTEMCTL)
    systemctl.chmod(0o755)
    offline.env["PATH"] = f"{offline.work}:{offline.env['PATH']}"
    return offline


@pytest.mark.parametrize("flags", [[], ["--from", "gate"]], ids=["whole", "part"])
@pytest.mark.parametrize("each", [{}, {"each": [1]}, {"each": "{{ [1] }}"}], ids=["plain", "written", "computed"])
def test_a_restart_that_a_failure_held_back_is_made_once(host, each, flags):
    config = {"steps": [settings(**each), GATE, SERVICE]}
    host.fail(config)
    host.fail(config, "--again")
    (host.work / "open").touch()

    host.succeed(config, "--again", *flags)
    assert host.lines("restarts") == ["restart"]

    host.succeed(config, "--again")
    assert host.lines("restarts") == ["restart"]


def test_a_restart_that_came_before_the_failure_is_not_repeated(host):
    config = {"steps": [settings(), SERVICE, GATE]}
    host.fail(config)
    (host.work / "open").touch()

    host.succeed(config, "--again")

    assert host.lines("restarts") == ["restart"]


def test_a_restart_stays_owed_across_a_partial_run_and_a_run_of_another_config(host):
    host.succeed({"steps": [settings(), SERVICE]})
    edited = {"steps": [settings(content="two"), SERVICE]}
    host.succeed(edited, "--again", "--only", "settings")
    host.succeed("steps: [{directory: WORK/other}]", "--again")
    assert host.lines("restarts") == ["restart"]

    host.succeed(edited, "--again")

    assert host.lines("restarts") == ["restart"] * 2


def test_a_service_step_that_is_added_later_owes_nothing_to_a_good_launch(host):
    host.succeed({"steps": [settings()]})

    host.succeed({"steps": [settings(), SERVICE]}, "--again")

    assert host.lines("restarts") == []


def test_a_step_that_is_skipped_for_what_its_own_failure_left_is_warned_of(host):
    config = "steps: [{name: build, run: 'mkdir $WORK/built; false', creates: WORK/built}]"
    host.fail(config)

    steps = host.succeed(config, "--again")

    assert steps["build"]["state"] == "skipped"
    [warning] = host.status()["rerun"]["warnings"]
    assert "may have left" in warning


def test_a_step_that_is_left_out_keeps_its_latest_capture_across_a_run_that_never_reached_it(host):
    version = {"run": 'echo "$V"', "env": {"V": "{{ vars.v }}"}, "capture": "version"}
    config = {"steps": [GATE, version, settings(content="{{ vars.version }}")]}
    (host.work / "open").touch()
    host.succeed(config, "--var", "v=1")
    host.succeed(config, "--again", "--var", "v=2")
    (host.work / "open").unlink()
    host.fail(config, "--again", "--var", "v=3")

    host.succeed(config, "--again", "--only", "settings")

    assert host.lines("app.conf") == ["2"]


def test_drift_does_not_fall_back_to_the_launch_once_another_config_was_applied(host):
    launched = {"steps": [GATE, settings()]}
    (host.work / "open").touch()
    host.succeed(launched)
    host.succeed({"steps": [GATE, settings(content="two")]}, "--again")
    (host.work / "open").unlink()
    host.fail(launched, "--again")

    assert host.agent("drift").code == 2

    (host.work / "open").touch()
    host.succeed(launched, "--again")
    assert host.agent("drift").code == 0
