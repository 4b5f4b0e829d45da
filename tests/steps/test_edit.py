"""The `edit` kind. Where a line goes is a pure decision, so most of this is tables."""

import json
import re
from pathlib import PurePath

import pytest
from harness.one_run import outcomes
from hypothesis import given
from hypothesis import strategies as st

from agent.errors import AgentError
from agent.provision.json_edit import with_merged
from agent.provision.line_edit import with_line

EDITS = r"""
      - {edit: WORK/sshd, match: "^#?Port ", line: 'Port \1 2222'}
      - {edit: WORK/plain, line: added}
      - {edit: WORK/new/file, line: only}
      - {edit: WORK/app.ini, section: worker, match: ^enabled, line: enabled = true}
      - {edit: WORK/app.ini, section: "", line: debug = no}
      - edit: WORK/daemon.json
        merge: {keep: {b: "{{ '3' | int }}"}, list: [9], flag: true, version: 1.10, word: no, text: "5"}"""


@pytest.fixture(scope="module")
def edited(new_host):
    """A host on which each of EDITS was made twice."""
    host = new_host()
    (host.work / "sshd").write_bytes(b"#Port 22\n\xff\nPort 23\nlast")
    (host.work / "plain").write_text("no newline")
    (host.work / "app.ini").write_text("[web]\nenabled = false\n[worker]\nenabled = false\n")
    (host.work / "daemon.json").write_text('{"keep": {"a": 1}, "list": [1, 2], "flag": 1}')
    host.succeed("steps:" + EDITS + EDITS + "\n      - {file: WORK/text, content: 1.10}")
    return host


def test_an_edit_that_comes_again_changes_nothing(edited):
    changed = [step["changed"] for step in edited.published()["steps"]]
    assert changed[:6] == [True] * 6
    assert changed[6:12] == [False] * 6


def test_a_line_is_literal_and_other_bytes_are_kept(edited):
    assert (edited.work / "sshd").read_bytes() == b"Port \\1 2222\n\xff\nlast"


def test_a_line_is_added_on_a_line_of_its_own(edited):
    assert (edited.work / "plain").read_text() == "no newline\nadded\n"


def test_a_missing_file_is_made(edited):
    assert (edited.work / "new/file").read_text() == "only\n"


def test_a_line_goes_to_its_section(edited):
    assert edited.lines("app.ini") == ["debug = no", "[web]", "enabled = false", "[worker]", "enabled = true"]


def test_a_merge_is_deep_and_keeps_the_types_that_were_written(edited):
    expected = {"keep": {"a": 1, "b": 3}, "list": [9], "flag": True, "version": "1.10", "word": "no", "text": "5"}
    assert (edited.work / "daemon.json").read_text() == json.dumps(expected, indent=2) + "\n"


def test_text_that_looks_like_a_number_is_written_as_it_was_typed(edited):
    assert (edited.work / "text").read_text() == "1.10"


# Each is a file's text, the value to merge into it, and what the failure must say.
BAD_MERGES = {
    "broken": ("{not json", 1, "is not JSON"),
    "list": ("[]", 1, "does not hold a JSON object"),
    "deep": ("[" * 100_000, 1, "is not JSON"),
    "infinite": ("{}", "{{ 'inf' | float }}", "an infinity"),
}


@pytest.fixture(scope="module")
def after_bad_merges(new_host):
    host = new_host()
    steps = []
    for name, (text, value, _) in BAD_MERGES.items():
        (host.work / name).write_text(text)
        steps.append({"name": name, "edit": f"WORK/{name}", "merge": {"a": value}, "ignore_errors": True})
    return host, host.succeed({"steps": steps})


@pytest.mark.parametrize("name", BAD_MERGES)
def test_a_merge_that_cannot_be_made_says_why_and_leaves_the_file(after_bad_merges, name):
    host, steps = after_bad_merges
    text, _, explanation = BAD_MERGES[name]
    assert explanation in steps[name]["reason"]["message"]
    assert (host.work / name).read_text() == text


# Each is (file name, its lines as a diff, match, section). The last line that has a + is the step's `line`.
LINES = {
    "blocks keep theirs": (
        "f",
        "-Pass yes|+Pass no|-Pass x| Match User a|   Pass no| match group b| Pass y",
        "Pass",
        None,
    ),
    "before the first block": ("f", " Port 22|+AllowUsers a| | # backups| Match User b|   X no", None, None),
    "a block's copy is not the top's": ("f", "+X no| Match User b| X no", None, None),
    "the first match picks the block": ("f", " Match User a|-  X 1|+  X 2| Match User b|   X 1", "X", None),
    "a header goes last": ("f", " Match User a|   X 1|+Match User b", None, None),
    "so does an indented line": ("f", " Match User a|   X 1|+  Y 1", None, None),
    "Match all is the top": ("f", "-X 1|+X 2| Match User a|   X 1| Match all|-X 3", "X", None),
    "a named block": ("f", " X 1| MATCH  user a # x|-  X 1|+  X 2| Match User b|   X 1", "X", "Match User a"),
    "a new block": ("f", " X 1|+|+Match User a|+X 2", "X", "Match User a"),
    "the top by name": ("f", "+X 2| Match User a|   X 1", "X", ""),
    "Host": ("f", "+User me| Host a|   User x", None, None),
    "host in ssh's config": ("/h/.ssh/config", " host a|-  User x|+  User y| host b|   User x", "User", None),
    "host in pg_hba.conf": ("f", " host all all a md5|+local all all peer", None, None),
    "Match in Fluent Bit": ("f", " [OUTPUT]|   Match all|   Host a|+x", None, None),
    "INI by first match": ("f", " [a]|-on=0|+on=1|-on=2| [b]| on=0", "^on", None),
    "INI by name": ("f", " [a]| on=1| [ b ] ; note| x=1|+on=1| | ; about c| [c]", "^on", "b"),
    "INI with no match": ("f", " [a]| [b]|+on=1", "^on", None),
    "a new section": ("f", " [a]| on=1|+|+[b]|+on=1", None, "[b]"),
    "a section in an empty file": ("f", "+[b]|+on=1", None, "b"),
    "a header is not replaced": ("f", " [worker]|+workers=2", "worker", "worker"),
    "a name that comes again": ("f", " [Service]|-U=a|+U=c| [Install]| [Service]|-U=b", "^U", "Service"),
    "each peer is its own": ("f", " [Peer]|-K=1|+K=2| [Peer]| K=1", "^K", None),
    "TOML's arrays of tables": ("f", " [[s]]|-k=1|+k=2| [[s]]| k=1", "^k", None),
    "TOML's quoted names": ("f", ' [p."a.b"]|+k=2| [p]| k=1', "^k", 'p."a.b"'),
    "a shell's test is no header": ("f", "-A=1|+A=3| [ -f x ]|-A=2", "^A", None),
    "a continued line": ("f", " [Service]|-Exec=a \\|---b \\|-  c|+Exec=d| User=x", "^Exec", None),
    "a comment within it": ("f", " [Service]|-Exec=a \\|-# why|-  c|+Exec=d| User=x", "^Exec", None),
    "a backslash in a value": ("f", "-A=\\|+A=1| B=2", "^A", None),
    "nginx": (
        "f",
        " server {|-  listen 1;|+  listen 2;|   if (x) {|   }|-  listen 3;| }| server {|   listen 1;| }",
        "listen",
        None,
    ),
    "Apache": ("f", "-Root a|+Root b| <VirtualHost *>|   Root c| </VirtualHost>|-Root d", "Root", None),
    "HAProxy": ("f.cfg", " defaults|-  mode a|+  mode b| backend x|   mode a", "mode", None),
    "YAML": ("f.yml", " a:|-  on: 0|+  on: 1| b:|   on: 0", "on:", None),
    "YAML by another name": (
        "mongod.conf",
        " systemLog:|-  path: /a|+  path: /b| auditLog:|   path: /c",
        r"^\s*path:",
        None,
    ),
    "other indented blocks": ("interfaces", " iface a|-  mtu 1|+  mtu 2| iface b|   mtu 1", "mtu", None),
    "a stray indent is no block": ("f", "-A=1|+A=3| B=1|- A=2", "A=", None),
    "above sshd's Include": ("sshd_config", " # top|+X no| Include d/*|-#X yes| Y 1", "X", ""),
    "from below sshd's Include": ("sshd_config", "+X no| Include d/*|-X no| Match User a|   X yes", None, None),
    "above sshd's other value": ("sshd_config", " Y 1|+X no| x yes", None, None),
    "sshd adds up its ports": ("sshd_config", " Include d/*|-#Port 22|+Port 2| Y 1", "Port", None),
    "Apache obeys the last": ("apache2.conf", " Include ports.conf|-X 1|+X 2", "X", None),
    "a comment at YAML's margin": ("f.yml", " a:|-#  on: 0|+  on: 1|-  on: 2| b:|   on: 0", "on:", None),
    "an empty block by name": ("f", " X 1| Match User a|+X 2", "X", "Match User a"),
    "the top, past an empty block": ("f", "-X 1|+X 2| Match User a", "X", None),
}


@pytest.mark.parametrize("case", LINES)
def test_an_edit_stays_within_one_section_and_settles(case):
    name, diff, match, section = LINES[case]
    pattern = re.compile(match) if match else None
    rows = diff.split("|")
    added = [row[1:] for row in rows if row.startswith("+")]
    line = added[-1]

    for byte_order_mark, ending in [("", "\n"), ("\ufeff", "\r\n")]:
        before = "".join(row[1:] + ending for row in rows if not row.startswith("+"))
        after = "".join(row[1:] + ending for row in rows if not row.startswith("-"))
        if byte_order_mark and not before:
            continue  # An empty file does not show which line ending it wants.
        for text in (before, after):
            result = with_line(byte_order_mark + text, line, pattern, section, PurePath(name))
            assert result == byte_order_mark + after


@pytest.mark.parametrize(
    ("text", "section", "explanation"),
    [
        ("[Service]\n", "service", 'did you mean "Service"?'),
        ("[Peer]\n[Peer]\n", "Peer", "has 2 sections [Peer]"),
        ("Match User a\n", "a", "the block's whole first line"),
        ("Port 22\nMatch User a\n# none yet\n", None, 'add section: "Match User a"'),
        ("[a]\n", "b[0]c", "cannot have a section"),
        ("http {\n}\n", "http", "has no [sections]"),
        ("a=1\n".encode("utf-16-le").decode(), None, "NUL"),
        ("a=1\rb=2\r", None, "CR"),
    ],
)
def test_an_edit_that_would_have_to_guess_fails(text, section, explanation):
    with pytest.raises(AgentError) as raised:
        with_line(text, "a=2", re.compile("^a"), section, PurePath("f"))
    assert explanation in raised.value.message + raised.value.hint


def test_a_line_that_joins_the_last_section_only_by_chance_gets_a_warning(offline):
    texts = {"unit": "[Service]\n[Install]\n", "one": "[main]\n", "yaml": "a:\n  b: 1\nc:\n  d: 1\n"}
    for name, text in texts.items():
        (offline.work / name).write_text(text)
    steps = [
        {"edit": "WORK/unit", "match": "^Nice=", "line": "Nice=1"},
        {"edit": "WORK/unit", "match": "^User=", "line": "User=app", "section": "Service"},
        {"edit": "WORK/one", "match": "^a=", "line": "a=1"},
        {"edit": "WORK/yaml", "match": "path:", "line": "  path: /a"},
        {"edit": "WORK/yaml", "match": "^top:", "line": "top: 1"},
    ]

    assert outcomes(offline, steps) == [True] * len(steps)

    assert offline.published()["warnings"] == [
        f'nothing in {offline.work}/unit matches, so the line went to its last section, "Install"',
        f'nothing in {offline.work}/yaml matches, so the line went to its last section, "c:"',
    ]


@pytest.mark.parametrize(
    ("text", "line", "section"), [("[a]\n", "[b]", "a"), ("Match User a\n", "Match User b", "Match User a")]
)
def test_a_line_that_begins_a_section_cannot_go_within_one(text, line, section):
    with pytest.raises(AgentError, match="as it begins one"):
        with_line(text, line, None, section, PurePath("f"))


@given(
    lines=st.lists(st.text("ab #\x0c\u2028", max_size=3).map(str.lstrip)),
    ending=st.sampled_from(["\n", "\r\n"]),
    closed=st.booleans(),
    line=st.text("ab", min_size=1, max_size=3),
    pattern=st.sampled_from([None, "^a", "b$", "#"]),
)
def test_a_line_edit_leaves_one_copy_keeps_the_rest_and_settles(lines, ending, closed, line, pattern):
    match = re.compile(pattern) if pattern else None
    text = ending.join(lines)
    if closed:
        text += ending

    def is_edited(candidate):
        return candidate == line or bool(match and match.search(candidate))

    def other_lines(whole):
        return [candidate for candidate in re.split("\r?\n", whole) if candidate and not is_edited(candidate)]

    result = with_line(text, line, match, None, PurePath("f"))

    assert re.split("\r?\n", result).count(line) == 1
    assert other_lines(result) == other_lines(text)
    assert with_line(result, line, match, None, PurePath("f")) == result


def test_a_merge_leaves_what_it_does_not_name_as_it_was_spelled():
    values = ["1e999", "0.1234567890123456789012", "1.10", "-0", "9" * 5000, r'"\u00e9\ud800\/\"{,"', "[]", "{}"]
    pairs = [f'"//": {value}' for value in values]

    merged = with_merged("{" + ",".join(pairs) + "}", {"new": 1})

    assert merged == "{\n  " + ",\n  ".join([*pairs, '"new": 1']) + "\n}\n"


def test_a_merge_sets_each_copy_of_a_key():
    assert with_merged(r'{"a": 1, "\u0061": 2}', {"a": 3}).count(": 3") == 2


def test_a_merge_rewrites_nothing_that_holds_its_values_already():
    assert with_merged('\ufeff{"a":1.50,\t"b":[ 1 ]}', {"a": 1.5, "b": [1]}) == '\ufeff{"a":1.50,\t"b":[ 1 ]}'


def test_a_merge_takes_a_blank_file_for_an_empty_object():
    assert with_merged(" \n", {}) == "{}\n"


KEYS = st.sampled_from("abc")
OBJECTS = st.dictionaries(
    KEYS,
    st.recursive(st.integers() | st.lists(st.booleans()), lambda inner: st.dictionaries(KEYS, inner), max_leaves=6),
)


@given(old=OBJECTS, new=OBJECTS)
def test_a_merge_holds_all_that_is_new_and_all_the_old_that_it_does_not_name(old, new):
    def compare(old, new, both):
        assert set(both) == {*old, *new}
        for key, value in both.items():
            if isinstance(old.get(key), dict) and isinstance(new.get(key), dict):
                compare(old[key], new[key], value)
            else:
                assert value == new.get(key, old.get(key))

    compare(old, new, json.loads(with_merged(json.dumps(old), new)))
