"""`fleet`, and the manual's queries, over lines that real runs wrote and copies of them."""

import json
import re
import time
from pathlib import Path

import duckdb
import pytest
import yaml
from harness import Host

from agent.errors import Missing
from agent.state.boot_line import BootLine, stamp_of
from agent.tools.fleet.causes import analyse, pattern_of
from agent.tools.simulator import SimulatedAws

REPOSITORY = Path(__file__).parents[2]
URL = "s3://logs/boot/"
STEP = {"name": "connect", "run": 'sleep 0.01; echo "$SAY"; exit $CODE'}


def line_of_real_run(directory, exit_code):
    with SimulatedAws() as aws, Host(directory, aws.environment()) as host:
        aws.s3.create("logs")
        aws.add_group()
        config = {"evidence": {"to": URL, "successes": True}, "steps": [STEP]}
        host.run(config, env={"CODE": str(exit_code), "SAY": "no route"})

        [key] = [key for key in aws.s3.keys("logs") if "/runs/" in key]
        [text] = aws.s3.get("logs", key).splitlines()
        fields = json.loads(text)
        del fields["schema"]
        line = BootLine(**fields)
        assert key == f"boot/{line.key}"
        assert line.zone == aws.instance.zone
        assert line.group_name == aws.group.name
        return line


@pytest.fixture(scope="module")
def real_lines(tmp_path_factory):
    good = line_of_real_run(tmp_path_factory.mktemp("host"), exit_code=0)
    bad = line_of_real_run(tmp_path_factory.mktemp("host"), exit_code=1)
    assert good.fingerprint
    assert good.fingerprint == bad.fingerprint
    return good, bad


@pytest.fixture
def boots(real_lines):
    """Twenty good boots, four failures of one cause, one of another, and one that is three days old."""
    good, bad = real_lines
    boots = []

    def add(line, age=600, **changes):
        instance_id = f"i-{len(boots):017x}"
        ended_at = stamp_of(time.time() - age)
        boots.append(line._replace(config="web.yaml", instance_id=instance_id, ended_at=ended_at, **changes))

    for number in range(20):
        zone = "zone-b" if number % 2 else "zone-a"
        add(good, zone=zone, seconds=number + 1.0)
    for number in range(4):
        add(bad, zone="zone-c", message=f"10.0.{number}.7:5432 (vol-0{number}af) refused")
    add(bad, code="not_found", group_name="second", message="\x1b]0;x\x07\n9 x fake", last_lines=("\x1b[2J",))
    add(bad, age=3 * 86400)
    return boots


@pytest.fixture
def bucket(aws, boots):
    for boot in boots:
        aws.s3.put("logs", f"boot/{boot.key}", json.dumps(boot._asdict()).encode())


def test_it_groups_by_cause_and_says_what_the_failures_share(host, aws, bucket, boots):
    report = json.loads(host.agent("fleet", URL, "--json", env=aws.user_credentials).stdout)

    assert report["runs"] == 25
    assert report["failed"] == 5
    assert report["failure_rate"] == pytest.approx(0.2)
    assert report["seconds"] == {"median": 10, "p95": 19}
    first, second = report["causes"]
    assert first["code"] == "step_failed"
    assert first["step"] == "connect"
    assert first["count"] == 4
    assert first["instances"] == [boot.instance_id for boot in boots[20:24]]
    assert first["shared"] == [{"trait": "zone", "value": "zone-c", "count": 4, "share_of_rest": 0}]
    assert second["count"] == 1


def test_it_reads_only_the_window(host, aws, bucket, boots):
    assert host.agent("fleet", URL, "--json", env=aws.user_credentials).code == 0

    keys_read = [call.params["Key"] for call in aws.calls if call.action == "GetObject"]
    assert keys_read
    assert not any(boots[-1].instance_id in key for key in keys_read)


def test_damaged_objects_are_skipped_and_counted(host, aws, bucket, boots):
    day, _, _ = f"boot/{boots[0].key}".rpartition("/")
    at_odds_with_key = boots[20]._replace(instance_id="i-1; reboot")
    aws.s3.put("logs", f"{day}/235959-i-0-launch-failed.json", b"{")
    aws.s3.put("logs", f"{day}/235958-i-0-launch-failed.json", json.dumps(at_odds_with_key._asdict()).encode())
    aws.s3.put("logs", f"{day}/notes.txt", b"")

    report = json.loads(host.agent("fleet", URL, "--json", env=aws.user_credentials).stdout)

    assert report["runs"] == 25
    assert report["failed"] == 5
    assert report["skipped"] == 3


def test_since_and_group_choose_the_boots(bucket, boots, fleet_on_copy):
    report = json.loads(fleet_on_copy("--json", "--since", "4d", "--group", boots[0].group_name).out)
    assert report["failed"] == 5


def test_the_report_fits_one_screen(host, aws, bucket):
    lines = host.agent("fleet", URL, env=aws.user_credentials).stdout.splitlines()

    assert lines[0] == "5 of 25 runs failed in the last 24h; 20.0% of the launches"
    assert "█" in lines[1]
    assert "  | no route" in lines
    assert "  4 of them, and 0% of the rest: zone zone-c" in lines
    assert len(lines) <= 24


def test_an_instances_text_stays_text(bucket, fleet_on_copy):
    printed = fleet_on_copy()

    assert "9 x fake" in printed.out
    assert "\x1b" not in printed.out + printed.err
    assert not any(line.startswith("9 x") for line in printed.out.splitlines())


def test_a_good_boot_is_shown_from_its_line(bucket, boots, fleet_on_copy):
    assert "launch succeeded on" in fleet_on_copy(boots[0].instance_id).out


def test_an_instance_that_left_nothing_is_an_error(bucket, fleet_on_copy):
    with pytest.raises(Missing, match="there is no evidence of i-0ffff"):
        fleet_on_copy("i-0ffff")


def test_the_first_releases_folders_are_shown(aws, bucket, fleet_on_copy):
    status = (REPOSITORY / "tests/released/0.1.0/failed/status.json").read_bytes()
    summary = b"failed\nlast output:\n  | old words\nsignals:\n  evidence       pending\nnext: read the logs\n"
    for name, content in {"status.json": status, "summary.txt": summary}.items():
        aws.s3.put("logs", f"boot/i-0aaa/{name}", content)

    causes = json.loads(fleet_on_copy("--json").out)["causes"]
    [cause] = [cause for cause in causes if cause["instances"] == ["i-0aaa"]]
    assert cause["code"] == json.loads(status)["reason"]["code"]
    assert cause["last_lines"] == ["old words"]
    shown = fleet_on_copy("i-0aaa").out
    assert "old words" in shown
    assert "pending" not in shown
    assert "next:" not in shown


def test_the_examples_reader_may_read_and_no_one_else(host, aws, bucket, boots):
    text = (REPOSITORY / "examples/evidence/bucket.yaml").read_text().replace("!Sub ${Bucket.Arn}", "arn:aws:s3:::logs")
    reader = yaml.safe_load(re.sub("!(Ref|Sub) ", "", text))["Resources"]["Reader"]["Properties"]["PolicyDocument"]
    aws.policy = reader
    assert json.loads(host.agent("fleet", URL, "--json").stdout)["runs"] == 25
    assert boots[20].key.endswith(re.search(r"suffix: (\S+)", text)[1])

    aws.policy = {**reader, "Statement": reader["Statement"][:1]}
    result = host.agent("fleet", URL)
    assert result.code == 1
    assert "AccessDenied" in result.stderr


def duckdb_type(athena_type):
    text = re.sub(r"struct<(.*?)>", r"struct(\1)", athena_type)
    text = re.sub(r"array<(.*)>", r"\1[]", text)
    return text.replace(":", " ")


def test_the_manuals_queries(boots, tmp_path):
    for boot in boots:
        (tmp_path / boot.key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / boot.key).write_text(json.dumps(boot._asdict()) + "\n")
    table, *queries = re.findall(r"(?s)```sql\n(.*?)```", (REPOSITORY / "docs/evidence.md").read_text())
    columns = dict(re.findall(r"(?m)^  (\w+) (\S+?),?$", table))
    assert list(columns) == list(BootLine._fields)
    types = {name: duckdb_type(athena_type) for name, athena_type in columns.items()}
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    source = f"read_json('{tmp_path}/runs/*/*', columns={types}, hive_partitioning=true, hive_types={{day: 'string'}})"
    database.sql(f"CREATE VIEW boots AS SELECT * FROM {source}")

    causes, images, steps = (database.sql(query.replace("2026-01-01", "2000-01-01")).fetchall() for query in queries)

    assert [row[:3] for row in causes] == [("step_failed", "connect", 5), ("not_found", "connect", 1)]
    assert images == [(boots[0].image, 26, pytest.approx(6 / 26), 10.5)]
    assert [row[:2] for row in steps] == [("connect", 26)]


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("vol-0a1 is attached to i-0b2", "vol-9f is attached to i-77c", True),
        ("ip-10-0-1-2.ec2.internal: refused", "ip-10-9-8-77.ec2.internal: refused", True),
        ("fd00:ec2::ab refused", "fd00:ec2::c refused", True),
        ("timed out; still running: a", "timed out; still running: b", True),
        ("exit 1", "exit 2", False),
        ("HTTP 404", "HTTP 503", False),
        ("exit 1 at line 2: x", "exit 1 at line 9: x", False),
    ],
)
def test_which_messages_are_one_cause(first, second, is_same):
    assert (pattern_of(first) == pattern_of(second)) is is_same


def test_the_work_grows_in_proportion_to_the_number_of_causes():
    class Counted(BootLine):
        reads = 0

        def __getattribute__(self, name):
            Counted.reads += 1
            return super().__getattribute__(name)

    def reads_for(causes):
        Counted.reads = 0
        boots = [Counted("", "i-1", "launch", "failed", zone="a", message=f"exit {n // 2}") for n in range(2 * causes)]
        assert len(analyse(boots)["causes"]) == causes
        return Counted.reads

    assert reads_for(200) <= 11 * reads_for(20)
