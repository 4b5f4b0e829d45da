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


@pytest.fixture(scope="module")
def real_lines(tmp_path_factory):
    lines = []
    for code in "01":
        with SimulatedAws() as aws, Host(tmp_path_factory.mktemp("host"), aws.environment()) as host:
            aws.s3.create("logs")
            aws.add_group()
            config = {"evidence": {"to": URL, "successes": True}, "steps": [STEP]}
            host.run(config, env={"CODE": code, "SAY": "no route"})
            [key] = [key for key in aws.s3.keys("logs") if "/runs/" in key]
            [text] = aws.s3.get("logs", key).splitlines()
            line = BootLine(**{name: value for name, value in json.loads(text).items() if name != "schema"})
            assert (key, line.zone, line.group_name) == (f"boot/{line.key}", aws.instance.zone, aws.group.name)
            lines.append(line)
    assert lines[0].fingerprint == lines[1].fingerprint != ""
    return lines


@pytest.fixture
def boots(real_lines):
    good, bad = real_lines

    def copy(line, number, age=600, **changes):
        return line._replace(
            config="web.yaml", instance_id=f"i-{number:017x}", ended_at=stamp_of(time.time() - age), **changes
        )

    return [
        *(copy(good, n, zone=f"zone-{'ab'[n % 2]}", seconds=n + 1.0) for n in range(20)),
        *(copy(bad, 20 + n, zone="zone-c", message=f"10.0.{n}.7:5432 (vol-0{n}af) refused") for n in range(4)),
        copy(bad, 30, code="not_found", group_name="other", message="\x1b]0;x\x07\n9 x fake", last_lines=("\x1b[2J",)),
        copy(bad, 31, age=3 * 86400),
    ]


@pytest.fixture
def bucket(aws, boots):
    for boot in boots:
        aws.s3.put("logs", f"boot/{boot.key}", json.dumps(boot._asdict()).encode())


def test_it_groups_by_cause_says_what_they_share_and_reads_only_the_window(host, aws, bucket, boots, look_at_copy):
    day = f"boot/{boots[0].key}".rpartition("/")[0]
    name = "235959-i-0-launch-failed.json"
    liar = json.dumps(boots[20]._replace(instance_id="i-1; reboot")._asdict()).encode()
    for key, content in {name: b"{", "notes.txt": b"", f"235958{name[6:]}": liar}.items():
        aws.s3.put("logs", f"{day}/{key}", content)

    found = json.loads(host.agent("fleet", URL, "--json", env=aws.user_credentials).stdout)

    assert (found["runs"], found["failed"], found["skipped"]) == (25, 5, 3)
    assert (found["failure_rate"], found["seconds"]) == (pytest.approx(0.2), {"median": 10, "p95": 19})
    first, second = found["causes"]
    assert (first["code"], first["step"], first["count"], second["count"]) == ("step_failed", "connect", 4, 1)
    assert first["instances"] == [boot.instance_id for boot in boots[20:24]]
    assert first["shared"] == [{"trait": "zone", "value": "zone-c", "count": 4, "share_of_rest": 0}]
    assert not any(boots[-1].instance_id in call.params.get("Key", "") for call in aws.calls)
    assert json.loads(look_at_copy("--json", "--since", "4d", "--group", boots[0].group_name).out)["failed"] == 5


def test_the_screen_is_short_and_an_instances_text_stays_text(host, aws, bucket, boots, look_at_copy):
    result = host.agent("fleet", URL, env=aws.user_credentials)

    lines = result.stdout.splitlines()
    assert lines[0] == "5 of 25 runs failed in the last 24h; 20.0% of the launches"
    assert {"  | no route", "  4 of them, and 0% of the rest: zone zone-c"} <= set(lines)
    assert ("█" in lines[1], len(lines) <= 24, "\x1b" in result.output) == (True, True, False)
    assert not any(line.startswith("9 x") for line in lines)
    assert "launch succeeded on" in look_at_copy(boots[0].instance_id).out
    with pytest.raises(Missing, match="there is no evidence of i-0ffff"):
        look_at_copy("i-0ffff")


def test_the_first_releases_folders_are_shown(aws, bucket, look_at_copy):
    status = (REPOSITORY / "tests/released/0.1.0/failed/status.json").read_bytes()
    summary = b"failed\nlast output:\n  | old words\nsignals:\n  evidence       pending\nnext: read the logs\n"
    for name, content in {"status.json": status, "summary.txt": summary}.items():
        aws.s3.put("logs", f"boot/i-0aaa/{name}", content)

    [cause] = [one for one in json.loads(look_at_copy("--json").out)["causes"] if one["instances"] == ["i-0aaa"]]
    assert (cause["code"], cause["last_lines"]) == (json.loads(status)["reason"]["code"], ["old words"])
    shown = look_at_copy("i-0aaa").out
    assert ("old words" in shown, "pending" in shown, "next:" in shown) == (True, False, False)


def test_the_examples_reader_may_read_and_no_one_else(host, aws, bucket, boots):
    text = (REPOSITORY / "examples/evidence/bucket.yaml").read_text().replace("!Sub ${Bucket.Arn}", "arn:aws:s3:::logs")
    reader = yaml.safe_load(re.sub("!(Ref|Sub) ", "", text))["Resources"]["Reader"]["Properties"]["PolicyDocument"]
    aws.policy = reader
    assert json.loads(host.agent("fleet", URL, "--json").stdout)["runs"] == 25
    assert boots[20].key.endswith(re.search(r"suffix: (\S+)", text)[1])

    aws.policy = {**reader, "Statement": reader["Statement"][:1]}
    result = host.agent("fleet", URL)
    assert (result.code, "AccessDenied" in result.stderr) == (1, True)


def test_the_manuals_queries(boots, tmp_path):
    for boot in boots:
        (tmp_path / boot.key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / boot.key).write_text(json.dumps(boot._asdict()) + "\n")
    table, *queries = re.findall(r"(?s)```sql\n(.*?)```", (REPOSITORY / "docs/evidence.md").read_text())
    columns = dict(re.findall(r"(?m)^  (\w+) (\S+?),?$", table))
    assert list(columns) == list(BootLine._fields)
    types = {
        name: re.sub(r"array<(.*)>", r"\1[]", re.sub(r"struct<(.*?)>", r"struct(\1)", kind)).replace(":", " ")
        for name, kind in columns.items()
    }
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    source = f"read_json('{tmp_path}/runs/*/*', columns={types}, hive_partitioning=true, hive_types={{day: 'string'}})"
    database.sql(f"CREATE VIEW boots AS SELECT * FROM {source}")

    causes, images, steps = (database.sql(query.replace("2026-01-01", "2000-01-01")).fetchall() for query in queries)

    assert [row[:3] for row in causes] == [("step_failed", "connect", 5), ("not_found", "connect", 1)]
    assert images == [(boots[0].image, 26, pytest.approx(6 / 26), 10.5)]
    assert [row[:2] for row in steps] == [("connect", 26)]


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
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
def test_which_messages_are_one_cause(one, other, is_same):
    assert (pattern_of(one) == pattern_of(other)) is is_same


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
