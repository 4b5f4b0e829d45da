"""`rehearse` plays a boot and touches nothing. It brings its own AWS: `offline` only lends a clean environment."""

import re
import shlex
import signal
from pathlib import Path

import pytest

from agent.aws import http
from agent.aws.connection import Aws
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.tools.rehearsal import parts
from agent.tools.rehearsal.lives import LIVES
from agent.tools.simulator import FAULTS


@pytest.fixture
def rehearse(offline):
    """Each rehearsal is also checked for what it leaves behind."""
    temporary = offline.directory / "tmp"
    temporary.mkdir()
    offline.env["TMPDIR"] = str(temporary)

    def rehearse(config, *flags, **options):
        return offline.agent("rehearse", offline.config(config), *flags, **options)

    yield rehearse
    assert offline.processes() == []
    assert list(temporary.iterdir()) == []
    assert not offline.root.exists()


def heard(result):
    """Return what the report says that each listener heard."""
    _, _, report = result.stdout.partition("What each listener heard:\n")
    table, _, _ = report.partition("\nThe instance")
    return dict(line.split(maxsplit=1) for line in table.splitlines())


def assert_in_order(text, *pieces):
    rest = text
    for piece in pieces:
        assert piece in rest, f"{piece!r} is missing or out of order in:\n{text}"
        rest = rest.partition(piece)[2]


def test_steps_are_shown_with_their_values_and_nothing_is_touched(rehearse, offline, aws):
    """`aws` plays the real one: the user's variables, proxy, wait handle and download all point at it."""
    (offline.directory / "s3/config").mkdir(parents=True)
    (offline.directory / "s3/config/base.yaml").write_text("signals: {lifecycle: {hook: ['*-Launch-?', second]}}")
    (offline.directory / "site.conf").write_text("zone {{ instance.zone }}\nkey {{ ssm('/key') }}\n")
    config = f"""
        include: s3://config/base.yaml
        signals:
          cloudformation: {{stack: "shop-{{{{ tag('Stage') }}}}", resource: Fleet}}
          wait_handle: "{aws.wait_handle()}"
          codedeploy: {{marker: WORK/marker}}
        steps:
          - {{fetch: "{aws.url}/big", to: WORK/big, sha256: {"a" * 64}}}
          - {{fetch: "s3://config/a=b/site.conf", to: WORK/site, template: true}}
          - file: WORK/env
            mode: "0640"
            content: |
              HOST={{{{ ssm('/host') }}}} {{{{ vars.size }}}} {{{{ imds('public-ipv4') }}}}
              PASSWORD={{{{ secret('db', 'password') | upper }}}}
              FACTS={{{{ host.os }}}} {{{{ host.cpus + 1 }}}} {{{{ tag('A') }}}}
          - {{run: "touch $WORK/ran\\e[2J", env: {{A: "{{{{ secret('db', 'password') }}}}"}}}}
          - {{run: echo private-words, sensitive: true}}
          - {{name: never, run: "false", when: "false"}}
    """
    flags = """
        --s3 s3 --object s3://config/a=b/site.conf=site.conf
        --tag Stage=prod --imds public-ipv4=1.2.3.4
        --var size=9 --var=host.os=amzn --var=host.cpus=63 --var=tag.A=b
        --parameter /host=db.internal --secure-parameter /key=hunter-two --secret 'db={"password": "hunter-three"}'
        --fault s3-reset --fault imds-throttle
    """
    result = rehearse(
        config,
        *shlex.split(flags),
        env={**aws.environment(), "AWS_ENDPOINT_URL_S3": aws.url, "AWS_PROFILE": "prod", "http_proxy": aws.url},
    )
    assert result.code == 0, result.output
    assert heard(result) == {
        "codedeploy": "marker 0",
        "cloudformation": "SUCCESS",
        "wait_handle": "SUCCESS (bootstrap-agent succeeded)",
        "lifecycle": "CONTINUE (web-Launch-x), CONTINUE (second)",
        "health": "nothing",
    }
    assert_in_order(
        result.stdout,
        "retrying",
        "zone us-east-1a",
        "key ***",
        "mode: 0640",
        "HOST=db.internal 9 1.2.3.4",
        "PASSWORD=***",
        "FACTS=amzn 64 b",
        "A: ***",
        "neither shown nor run",
        'step "never" skipped',
        "SUCCESS for Fleet in stack shop-prod",
    )
    assert not re.search("hunter|private-words|\x1b|STAND-IN", result.output, re.I)
    assert aws.calls == []
    assert list(offline.work.iterdir()) == []


def test_with_no_data_at_hand_it_goes_on_and_lists_the_flags(rehearse):
    result = rehearse(
        """
        include: s3://boot/base.yaml
        steps:
          - {fetch: "s3://releases/{{ ssm('/version') }}.tgz", to: /opt/app, extract: true}
          - {fetch: s3://releases/conf/, to: /etc/app}
          - {fetch: s3://releases/tool, to: /opt/tool, sha256: "{{ ssm('/version') }}"}
          - {run: app --version, capture: version}
          - file: /etc/app.env
            content: "{{ tag('Stage') }} {{ secret('db', 'password') }} {{ vars.version }} {{ tag('A', default=1) }}"
          - {file: /etc/app.user, content: "{{ secret('db', 'user') }}"}
    """,
        "--fault=tags-late",
    )
    assert result.code == 0, result.output
    assert heard(result)["cloudformation"] == "SUCCESS", result.output
    assert "content: STAND-IN-Stage STAND-IN-db-password STAND-IN-version 1" in result.stdout
    assert re.findall(r"^  (--.*)", result.stdout.partition("Not supplied")[2], re.M) == [
        "--object s3://boot/base.yaml=FILE",
        "--parameter /version=VALUE",
        "--object s3://releases/STAND-IN-version.tgz=FILE",
        "--object s3://releases/conf/=DIR",
        "--var version=VALUE",
        "--tag Stage=VALUE",
        """--secret 'db={"password": "VALUE"}'""",
        """--secret 'db={"user": "VALUE"}'""",
    ]
    assert_in_order(result.stdout, "sha256: STAND-IN-version", "cannot be checked with a stand-in", "No step was run")


def test_what_a_supplied_bucket_or_secret_lacks_fails_the_launch(rehearse):
    config = """
        evidence: s3://logs/boot/
        steps:
          - {fetch: s3://releases/mistyped, to: /opt/app}
          - {file: /etc/app.env, content: "{{ secret('db', 'pasword') }}", always: true}
    """
    flags = ["--object=s3://releases/app=config.yaml", '--secret=db={"password": "hunter-two"}', "--life=reboot"]
    result = rehearse(config, *flags, "--", "--stack=shop", "--resource=Fleet", "--lifecycle-hook=warm-up")
    assert result.code == 1, result.output
    assert_in_order(result.stdout, "stored s3://logs/boot/", "FAILURE for Fleet in stack shop", "ABANDON for warm-up")
    assert "reboot is not played" in result.stdout
    assert_in_order(result.stdout, "Missing.", '"pasword"', "supply it with --object s3://releases/mistyped=FILE")


def test_execute_runs_steps_apart_from_the_users_aws_and_ends_their_daemons(rehearse, offline):
    config = """
        steps:
          - run: |
              env >$WORK/env
              env -i TEST_HOST="$TEST_HOST" setsid sh -c 'trap "" TERM; sleep 600 &'
              echo started
          - {fetch: s3://releases/app, to: WORK/app, ignore_errors: true}
          - {file: WORK/never, content: "{{ tag('Stage') }}"}
    """
    mine = {"AWS_ACCESS_KEY_ID": "mine", "AWS_PROFILE": "mine", "AWS_CONTAINER_AUTHORIZATION_TOKEN": "mine"}
    text = Path(offline.config(config)).read_text()
    result = offline.agent("rehearse", "-", "--execute", "--deadline=5m", "--", "--detach", input=text, env=mine)
    assert result.code == 1, result.output
    assert_in_order(result.stdout, "| started", "--object s3://releases/app=FILE", "supply it with --tag Stage=VALUE")
    seen = dict(line.split("=", 1) for line in offline.lines("env"))
    assert not set(mine) & set(seen)
    assert seen["AWS_ENDPOINT_URL"].startswith("http://127.0.0.1:")
    assert seen["AWS_CONFIG_FILE"] == "/dev/null"
    assert [path.name for path in offline.work.iterdir()] == ["env"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_rehearsal_leaves_nothing(rehearse, offline, number):
    config = "{steps: [{run: 'setsid sleep 600 & touch $WORK/began; sleep 600'}], on_terminate: [{run: 'true'}]}"
    process = offline.spawn("rehearse", offline.config(config), "--execute")
    offline.wait_for_file("began")
    assert offline.processes("_guard")
    process.send_signal(number)
    assert process.communicate()[1].decode() == f"The rehearsal was stopped by {number.name}.\n"
    assert process.returncode == 128 + number


def test_a_templates_init_metadata_is_shown_too(rehearse, offline):
    motd = {"source": "http://127.0.0.1:9/motd", "authentication": "site"}
    config = {"files": {"WORK/motd": motd}, "commands": {"greet": {"command": "touch $WORK/ran"}}}
    site = {"type": "basic", "username": "web", "password": "hunter-two"}
    blocks = {"AWS::CloudFormation::Init": {"config": config}, "AWS::CloudFormation::Authentication": {"site": site}}
    metadata = offline.config(blocks, "metadata.json")
    result = offline.agent("rehearse", "--metadata", metadata, "--", "--stack=shop", "--init-resource=Template")
    assert result.code == 0, result.output
    assert_in_order(result.stdout, "motd", "touch $WORK/ran", "SUCCESS for Group in stack shop")
    assert "hunter" not in result.output
    assert list(offline.work.iterdir()) == []


def test_a_life_through_a_stopped_pool_and_a_spot_notice(rehearse, offline):
    config = """
        steps: [{run: echo steps >>$WORK/life}]
        on_boot: [{run: echo boot >>$WORK/life}]
        on_service: [{run: echo service >>$WORK/life}]
        on_terminate: [{run: echo $WHY >>$WORK/life; exit 3, env: {WHY: "{{ termination.cause }}"}}]
    """
    result = rehearse(config, "--execute", "--life", "warm-pool", "--life", "spot")
    assert offline.lines("life") == ["steps", "boot", "service", "spot"], result.output
    assert_in_order(result.stdout, "Warmed:Stopped", "booted", "is InService", "Spot notice", "Terminating:Proceed")
    assert heard(result)["lifecycle"].count("CONTINUE") == 3
    assert result.code == 1
    assert "on_terminate failed" in result.stdout


def test_a_life_through_hibernation_and_failing_health_runs_no_command(rehearse, offline):
    config = """
        on_boot: [{name: boot, run: touch $WORK/boot}]
        health: {check: {run: touch $WORK/health}, every: 1h, failures: 2}
    """
    lives = ["warm-pool-hibernated", "return-to-pool", "reboot", "unhealthy"]
    result = rehearse(config, *(f"--life={life}" for life in lives))
    assert result.code == 0, result.output
    stay = ["Warmed:Hibernated", "hibernated", "woken", "is InService"]
    assert_in_order(result.stdout, *stay, *stay, "booted", '"boot"', "2 times in a row", "Terminating:Proceed")
    assert result.stdout.count('"boot"') == 1
    assert heard(result)["cloudformation"] == "SUCCESS"
    assert heard(result)["health"] == "Unhealthy"
    assert list(offline.work.iterdir()) == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--life", "spot", "--life", "reboot"], "put spot last"),
        (["--var", "host.oss=amzn"], '"host.os"'),
    ],
)
def test_bad_flags_are_refused_with_the_way_out(rehearse, flags, words):
    result = rehearse("steps: []", *flags)
    assert result.code == 2
    assert result.stdout == ""
    assert words in result.stderr


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--fault", "s3-rest"], ['did you mean "s3-reset"', *FAULTS]),
        (["--life", "forever"], list(LIVES)),
        (["--object", "s3://b/k=absent"], ["absent is not a readable file"]),
        (["--s3", "absent"], ["absent is not a folder"]),
    ],
)
def test_a_value_that_names_nothing_is_bad_usage(rehearse, flags, expected):
    result = rehearse("steps: []", *flags)
    assert result.code == 2
    for text in expected:
        assert text in result.stderr


def test_the_help_lists_every_fault_and_life(offline):
    words = offline.agent("rehearse", "--help").stdout.split()
    assert set(FAULTS).issubset(words)
    assert set(LIVES).issubset(words)


@pytest.mark.parametrize(
    ("host_name", "is_refused"),
    [
        ("b.s3.amazonaws.com", True),
        ("B.S3.AMAZONAWS.COM.", True),
        ("s3.cn-north-1.amazonaws.com.cn", True),
        ("ssm.eu-west-1.api.aws", True),
        ("169.254.169.254", True),
        ("[fd00:ec2::254]", True),
        ("127.0.0.1:8080", False),
        ("example.com", False),
        ("notamazonaws.com", False),
        ("example.com/amazonaws.com", False),
    ],
)
def test_the_addresses_that_a_rehearsal_refuses(host_name, is_refused):
    """They are checked as values: nothing connects to them."""
    assert parts.is_real_aws(f"https://{host_name}/x") is is_refused


def test_a_refused_address_gets_no_request(aws, monkeypatch):
    """The loopback simulator is made to count as real."""
    monkeypatch.setattr(parts, "is_real_aws", lambda url: url.startswith(aws.url))
    # This has the set put back after the test.
    monkeypatch.setattr(http, "SCREENS", set())
    parts.keep_off_real_aws()
    with pytest.raises(AgentError, match="does not reach real AWS"), http.get(aws.url, Deadline(30)):
        pass
    for name, value in {**aws.environment(), **aws.user_credentials}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(AgentError, match="does not reach real AWS"):
        Aws(None).call("ssm", "get_parameter", Deadline(30), Name="/p")
    assert aws.calls == []


def test_a_spot_instance_serves_after_a_stop_and_leaves_its_balancer_at_the_end(rehearse, offline):
    config = "{on_service: [{run: echo serve >>$WORK/life}], on_terminate: [{run: echo drain >>$WORK/life}]}"

    result = rehearse(config, "--execute", "--load-balancer", "--life", "spot-stop", "--life", "spot")

    assert offline.lines("life") == ["serve", "drain", "serve", "drain"], result.output
    assert result.stdout.count("left balancer") == 1, result.output


def test_fleet_explains_the_evidence_that_a_rehearsal_keeps(rehearse, offline):
    folder = offline.directory / "kept"
    config = "evidence: s3://logs/boot/\nsteps: [{name: broken, run: exit 7}]"

    rehearse(config, "--execute", "--keep-evidence", str(folder))

    assert "broken" in offline.agent("fleet", str(folder)).stdout


def test_a_boot_with_no_evidence_leaves_no_folder_that_would_pass_for_a_healthy_fleet(rehearse, offline):
    folder = offline.directory / "kept"

    result = rehearse("steps: [{run: exit 7}]", "--execute", "--keep-evidence", str(folder))

    assert "this boot uploads no evidence" in result.stderr
    assert not folder.exists()
