"""Which units are the host's job, and what their states mean. tests/boot has them under real systemd."""

import pytest
from harness.userdata import cloud_config, multipart, script

from agent.host.units_state import UnitState
from agent.userdata.cloud_config import valid_cloud_configs
from agent.userdata.parts import split_userdata
from agent.userdata.units import essential_units, intent_of, judge_units

APP = UnitState(
    Id="app.service",
    Names="app.service web.service",
    UnitFileState="enabled",
    ActiveState="failed",
    Result="exit-code",
    ExecMainStatus="5",
    FragmentPath="/etc/systemd/system/app.service",
    EnvironmentFiles="/srv/settings/env (ignore_errors=no) /etc/environment (ignore_errors=yes)",
)


def essential(userdata, *units):
    parts = split_userdata(userdata.encode())
    config = {}
    for _, part_config in valid_cloud_configs(parts):
        config.update(part_config)
    return essential_units(units, intent_of(parts, config))


@pytest.mark.parametrize(
    "userdata",
    [
        script("systemctl start app"),
        script("sudo systemctl --no-block restart other 'app.service' || true"),
        script("systemctl enable \\", "  --now web"),
        script("service app start"),
        script("systemctl stop app", "systemctl start app"),
        script("echo A=1 >>/srv/settings/env"),
        script("sed -i s/a/b/ /etc/app/app.conf"),
        script("cat >/etc/systemd/system/app.service"),
        cloud_config(runcmd=[["systemctl", "start", "app"]]),
        cloud_config(write_files=[{"path": "/etc/default/app"}]),
        cloud_config(write_files=[{"path": "/opt/go", "content": "systemctl start app"}], runcmd=["sh /opt/go"]),
    ],
)
def test_a_unit_that_the_userdata_starts_or_configures_is_the_hosts_job(userdata):
    assert essential(userdata, APP) == {"app.service"}


@pytest.mark.parametrize(
    "userdata",
    [
        script("true"),
        script("# systemctl start app"),
        script("systemctl status app", "systemctl start apple"),
        script("echo A=1 >>/srv/settings/env", "systemctl stop app"),
        script("echo A=1 >>/etc/environment"),
        script("touch /etc/apparmor.d/x", "cat /opt/etc/app/x"),
        cloud_config(write_files=[{"path": "/opt/later", "content": "systemctl start app"}]),
    ],
)
def test_any_other_unit_is_not(userdata):
    assert essential(userdata, APP) == set()


def test_a_unit_that_is_not_enabled_is_no_job():
    assert essential(script("systemctl start app"), APP._replace(UnitFileState="disabled")) == set()


def test_a_node_config_makes_nodeadms_units_jobs():
    userdata = multipart(("application/node.eks.aws", "kind: NodeConfig"))
    nodeadm = APP._replace(Id="nodeadm-run.service", Names="nodeadm-run.service")
    assert essential(userdata, APP, nodeadm) == {"nodeadm-run.service"}


def test_what_a_job_cannot_start_without_is_a_job():
    app = APP._replace(ActiveState="inactive", Requires="data.mount")
    assert essential(script("systemctl start app"), app, UnitState(Id="data.mount")) == {"app.service", "data.mount"}


@pytest.mark.parametrize(
    ("unit", "facts", "expected"),
    [
        (APP, {}, [True]),
        (APP, {"essential": []}, [False]),
        (APP, {"ignored": ["web"]}, [False]),
        (APP, {"is_codedeploy_declared": True}, [False]),
        (APP._replace(ActiveState="activating", SubState="auto-restart"), {}, [False]),
        (APP._replace(ActiveState="active", NRestarts="2"), {}, [False]),
        (APP._replace(ActiveState="activating"), {}, [False]),
        (APP._replace(ActiveState="inactive"), {}, [False]),
        (APP._replace(ActiveState="inactive", TriggeredBy="app.socket"), {}, []),
        (APP._replace(ActiveState="inactive", InactiveExitTimestampMonotonic="1"), {}, []),
        (APP._replace(ActiveState="active"), {}, []),
        (APP._replace(Id="cloud-final.service"), {}, []),
    ],
)
def test_which_problems_are_failures(unit, facts, expected):
    facts = {"essential": [unit.Id], "ignored": [], "is_codedeploy_declared": False, **facts}
    assert [problem.is_failure for problem in judge_units([unit], **facts)] == expected
