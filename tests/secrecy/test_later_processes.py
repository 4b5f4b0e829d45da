"""What a reboot, the watcher or the guard makes of values that an earlier process looked up."""

import json

import pytest
from harness import until
from harness.leaks import EVIDENCE, Generator, exits, files_under, leaks, prepare

from agent.tools.simulator import Fault

CUT_ONCE = {"run": "if mkdir $WORK/cut; then sleep 600; fi", "retries": 1}


@pytest.fixture
def generator(host, fleet):
    prepare(host, fleet)
    return Generator(6)


def reboot_at_the_cut(host, config, meanwhile):
    host.start(config)
    host.wait_for_file("cut")
    host.cut_power()
    meanwhile()
    return host.agent("resume")


def test_a_var_has_one_value_in_a_launch_and_a_secrets_is_not_stored(host, fleet, generator):
    def put_all(plain):
        fleet.parameters.put("release", plain)
        fleet.parameters.put("stage", plain)
        fleet.instance.tags["Role"] = plain
        fleet.parameters.put("token", generator.plain(), secure=True)
        fleet.secrets.put("db", json.dumps({"password": generator.plain()}))

    def change_all_twice():
        put_all("second")
        put_all("third")
        fleet.parameters.put("late", "came")

    put_all("first")
    show = {
        "run": 'echo "$STAGE $VARS $TOP" >> $WORK/seen; echo "$FRESH" >> $WORK/fresh',
        "env": {"VARS": "{{ vars.plain }} {{ vars.token }} {{ vars.login }}", "FRESH": "{{ ssm('release') }}"},
    }
    config = {
        "vars": {
            "plain": "{{ ssm('release') }}-{{ tag('Role') }}",
            "token": "{{ ssm('token') }}",
            "login": "{{ ssm('release') }}:{{ ssm('late', default='none') }}:{{ secret('db', 'password') }}",
        },
        "env": {"STAGE": "{{ ssm('stage') }}", "TOP": "{{ secret('db', 'password') }}"},
        "steps": [show, CUT_ONCE, show],
    }

    result = reboot_at_the_cut(host, config, change_all_twice)

    token, password = generator.cores[:2]
    assert result.code == 0, result.output
    assert host.lines("seen") == [f"first first-first {token} first:none:{password} {password}"] * 2
    assert host.lines("fresh") == ["first", "third"]
    assert leaks(generator, files_under(host.root)) == {}


def test_a_secret_whose_old_version_is_gone_gives_todays_with_a_warning(host, fleet, generator):
    def make_anew():
        del fleet.secrets.versions["db"]
        fleet.secrets.put("db", generator.plain())

    fleet.secrets.put("db", generator.plain())
    show = {"run": 'echo "$A" >> $WORK/seen', "env": {"A": "{{ vars.db }}"}}

    result = reboot_at_the_cut(host, {"vars": {"db": "{{ secret('db') }}"}, "steps": [show, CUT_ONCE, show]}, make_anew)

    assert result.code == 0
    assert host.lines("seen") == generator.cores
    assert "value changed input=secret:db" in result.output


def test_a_capture_or_a_var_that_is_named_as_a_secret_is_masked_also_after_a_reboot(host, fleet, generator):
    (host.work / "made").write_text(generator.plain())
    fleet.parameters.put("plain", generator.plain())
    show = {"run": "cat WORK/settings"}
    config = {
        "evidence": EVIDENCE,
        "vars": {"api_token": "{{ ssm('plain') }}", "db_secret": "{{ 'prod' }}/db"},
        "steps": [
            {"run": "cat WORK/made", "capture": "db_password"},
            {"file": "WORK/settings", "content": "{{ vars.db_password }} {{ vars.api_token }} {{ vars.db_secret }}\n"},
            show,
            CUT_ONCE,
            show,
            {"run": "false"},
        ],
    }

    reboot_at_the_cut(host, config, lambda: None)

    texts = exits(host, fleet)
    assert texts[f"s3:boot/{fleet.instance.id}/steps.log"].count("*** *** prod/db") == 2
    assert leaks(generator, texts) == {}


def test_a_later_phase_looks_its_vars_up_afresh(host, fleet):
    fleet.parameters.put("release", "first")
    show = {"run": 'echo "$A" >> $WORK/seen', "env": {"A": "{{ vars.release }}"}}
    host.succeed({"vars": {"release": "{{ ssm('release') }}"}, "steps": [show], "on_boot": [show]})
    host.cut_power()
    fleet.parameters.put("release", "second")

    assert host.agent("resume").code == 0

    assert host.lines("seen") == ["first", "second"]


def test_a_health_report_masks_rotated_and_written_secrets_and_stores_only_its_own(host, fleet, generator):
    fleet.secrets.put("db", generator.awkward())
    fleet.parameters.put("token", generator.awkward(), secure=True)
    fleet.secrets.put("probe", "named-by-the-check")
    (host.work / "up").touch()
    config = {
        "evidence": {"to": EVIDENCE, "files": ["WORK/app.log"]},
        "env": {
            "DB": "{{ secret('db') }}",
            "SSM": "{{ ssm('token') }}",
            "PROBE": "{{ secret('probe') }}",
            "A": "plain",
        },
        "steps": [
            {"run": f'login() {{ echo "refused $DB $SSM $2"; }}; login --token {generator.plain()} >WORK/app.log'}
        ],
        "health": {"check": {"run": 'echo "$PROBE" $(printenv A) >$WORK/got; test -e $WORK/up'}, "every": 0.1},
    }
    host.succeed(config)
    for _ in range(2):
        fleet.secrets.put("db", generator.awkward())
        fleet.parameters.put("token", generator.awkward(), secure=True)
    assert "health.env can add: DB, SSM" in host.agent("logs", "health check").stdout

    (host.work / "up").unlink()

    until(lambda: fleet.group.health)
    texts = exits(host, fleet)
    diagnostics = texts[f"s3:boot/{fleet.instance.id}/health/diagnostics.txt"]
    # On a slow machine the secrets cannot be read again in the time that diagnostics have.
    assert "refused *** *** ***" in diagnostics or "left out" in diagnostics
    assert leaks(generator, texts) == {}
    assert generator.found_in((host.state / "runs/launch/request.json").read_text()) == []
    assert host.lines("got") == ["named-by-the-check plain"]


def test_a_health_report_leaves_out_files_that_may_hold_a_secret_which_the_userdata_exported(host, fleet, generator):
    (host.work / "up").touch()
    config = {
        "evidence": {"to": EVIDENCE, "files": ["WORK/app.log"]},
        "steps": [{"run": "echo refused $DB_PASSWORD >WORK/app.log"}],
        "health": {"check": "WORK/up", "every": 0.1},
    }
    host.succeed(config, env={"DB_PASSWORD": generator.plain()})

    (host.work / "up").unlink()

    until(lambda: fleet.group.health)
    texts = exits(host, fleet)
    assert leaks(generator, texts) == {}
    assert "left out" in texts[f"s3:boot/{fleet.instance.id}/health/diagnostics.txt"]


def test_a_secret_in_the_health_checks_address_is_not_in_the_report(host, fleet, generator):
    name = generator.plain()
    fleet.secrets.put("name", name)
    (host.work / name).touch()
    host.succeed({"evidence": EVIDENCE, "health": {"check": "WORK/{{ secret('name') }}", "every": 0.1}})

    (host.work / name).unlink()

    until(lambda: fleet.group.health)
    texts = exits(host, fleet)
    assert "*** does not exist" in texts["status"]
    assert leaks(generator, texts) == {}


def test_a_secret_among_the_health_checks_arguments_is_refused_even_if_the_launch_makes_no_check(host, fleet):
    fleet.secrets.put("db", "hunter2")
    health = {"check": {"run": ["true", "{{ secret('db') }}"]}}

    result = host.run({"signals": {"codedeploy": True}, "health": health})

    assert result.code == 1
    assert "every user could read in the process list" in result.output


@pytest.mark.parametrize(
    ("trouble", "shown"),
    [
        ("none", "db.internal ***"),
        ("rotated", "db.internal ***"),
        ("denied", "its output stays on the instance"),
        ("derived", "its output stays on the instance"),
    ],
)
def test_after_a_reboot_output_is_masked_or_else_stays_on_the_instance(host, fleet, generator, trouble, shown):
    def meanwhile():
        if trouble == "rotated":
            fleet.secrets.put("db", generator.plain())
        if trouble == "denied":
            fleet.inject(Fault("deny", "secretsmanager"))

    fleet.secrets.put("db", generator.plain())
    filter_name = "upper" if trouble == "derived" else "quote"
    content = "{{ vars.db.host }} {{ vars.db.password | " + filter_name + " }}"
    config = {
        "evidence": {"to": EVIDENCE, "files": ["WORK/app.conf"]},
        "vars": {"db": {"host": "db.internal", "password": "{{ secret('db') }}"}},
        "steps": [{"file": "WORK/app.conf", "content": content}, CUT_ONCE, {"run": "cat $WORK/app.conf; exit 1"}],
    }

    result = reboot_at_the_cut(host, config, meanwhile)

    texts = {**exits(host, fleet), "output": result.output}
    assert leaks(generator, texts) == {}
    assert shown in texts["console"]
    assert "db.internal " in host.agent("logs").stdout
