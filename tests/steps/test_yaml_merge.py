"""`edit` with `merge`, on YAML."""

import pytest
import yaml
from harness.one_run import check, outcomes

from agent.provision.yaml_edit import with_merged

SETTINGS = """\
# The cluster
---
cluster.name: 'prod'   # quoted

version: 1.10
mode: 0644
enabled: yes
nothing: ~
path:
    data: /var/lib/a  # the disk
    logs: "/var/log/a"
hosts:
    - a
# the end
"""


@pytest.mark.parametrize(
    ("before", "merge", "after"),
    [
        (SETTINGS, {"path": {"data": "/data"}}, SETTINGS.replace("/var/lib/a  #", "/data       #")),
        (SETTINGS, {"cluster.name": "prod", "hosts": ["a"]}, SETTINGS),
        (SETTINGS, {"hosts": ["b", "c"]}, SETTINGS.replace("    - a\n", "    - b\n    - c\n")),
        (SETTINGS, {"new": {"a": 1}}, SETTINGS + "new:\n    a: 1\n"),
        ("", {"a": [1]}, "a:\n- 1\n"),
        ("# only\n#a: 1", {"a": 2}, "# only\n#a: 1\na: 2\n"),
        ("\ufeffa: 1\r\nb: 2\r\n", {"a": 3}, "\ufeffa: 3\r\nb: 2\r\n"),
        ("a: 1\n", {"b": "012345678901", "c": "1234e56"}, 'a: 1\nb: "012345678901"\nc: "1234e56"\n'),
        ("a: on\n", {"a": "on"}, "a: 'on'\n"),
        ("a: [x]\n", {"a": ["::1"]}, 'a: ["::1"]\n'),
        ("a: &one {b: 1}\nc: *one\n", {"d": 1}, "a: &one {b: 1}\nc: *one\nd: 1\n"),
        ("a:\n  x: 1 # x\n\n# on b\nb: 2\n", {"a": {"z": 2}}, "a:\n  x: 1 # x\n  z: 2\n\n# on b\nb: 2\n"),
        ("a:\n  x: 1\n# on b\nb: 2\n", {"a": {"z": [2]}}, "a:\n  x: 1\n  z:\n  - 2\n# on b\nb: 2\n"),
        ("a: [x, y]\nb: !Ref c\n", {"a": ["z"]}, "a: [z]\nb: !Ref c\n"),
    ],
)
def test_only_what_is_named_changes(before, merge, after):
    assert with_merged(before, merge) == after
    assert with_merged(after, merge) == after


def test_a_merge_into_a_file_that_is_nearly_all_comments_ends(offline):
    paragraphs = "\n## @param site - string - optional\n## Where to send to.\n#\n# site: example.com\n" * 200
    (offline.work / "datadog.yaml").write_text(f"api_key:\n{paragraphs}")

    offline.succeed("steps: [{edit: WORK/datadog.yaml, merge: {api_key: abc}}]")

    merged = (offline.work / "datadog.yaml").read_text()
    assert yaml.safe_load(merged) == {"api_key": "abc"}
    assert merged.endswith(paragraphs)


@pytest.mark.parametrize("text", ["no", "1.10", "0644", "a: b", "# x", "two\nlines\n", "", "*a", "22:22", "é"])
def test_text_stays_text(text):
    assert yaml.safe_load(with_merged("a: 1\nb: 2\n", {"a": text})) == {"a": text, "b": 2}


REFUSED = {
    "alias.yml": ("a: &x {b: 1}\nc: *x\n", "through an anchor"),
    "broken.yml": ("# one\na: [\n", "on line 3"),
    "merge-key.yml": ("base: &x {a: {c: 1}}\n<<: *x\n", "through an anchor"),
    "tagged.yml": ("s: !!str on\n", "a tag"),
    "twice.yml": ("s: secret\ns: other\n", 'duplicate key "s" on line 2'),
    "list.yml": ("- a\n", "does not hold a YAML mapping"),
    "two.yml": ("a: 1\n---\nb: 2\n", "another document"),
}


def test_each_file_is_merged_in_its_own_format(offline):
    (offline.work / "a.yaml").write_text("a: 1 # one\n")
    (offline.work / "b.conf").write_text("a: 1\n")
    (offline.work / "c.yml").write_text('{"a": 1}')
    edits = [{"edit": "WORK/a.yaml"}, {"edit": "WORK/b.conf", "format": "yaml"}, {"edit": "WORK/c.yml"}]

    check(offline, [{**edit, "merge": {"b": True}} for edit in edits])

    assert offline.lines("a.yaml") == ["a: 1 # one", "b: true"]
    assert offline.lines("b.conf") == ["a: 1", "b: true"]
    assert offline.lines("c.yml") == ["{", '  "a": 1,', '  "b": true', "}"]


@pytest.fixture(scope="module")
def after_refusals(new_host):
    """A host that has tried to merge into each of REFUSED, and the outcomes by name."""
    host = new_host()
    for name, (text, _) in REFUSED.items():
        (host.work / name).write_text(text)
    steps = [{"edit": f"WORK/{name}", "merge": {"a": {"b": 2}}} for name in REFUSED]
    return host, dict(zip(REFUSED, outcomes(host, steps)))


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_merged_into_is_left_alone(after_refusals, name):
    host, outcome_of = after_refusals
    text, explanation = REFUSED[name]
    assert explanation in str(outcome_of[name])
    assert (host.work / name).read_text() == text
