"""The `file`, `directory`, `link` and `edit` kinds. Each runs twice."""

import json
import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.steps.edit import merged, with_line


def mode(path):
    return f"{path.stat().st_mode & 0o7777:04o}"


def twice(host, config):
    first = host.succeed(config)
    assert [name for name, step in first.items() if not step["changed"]] == []
    assert [name for name, step in host.succeed(config, "--again").items() if step["changed"]] == []


def test_files_directories_and_links(offline):
    work = offline.work
    (work / "old").write_text("old")
    (work / "old").chmod(0o640)
    (work / "same").write_text("same")
    (work / "dangling").symlink_to("made/through")
    (work / "v1").mkdir()
    (work / "current").symlink_to("v1")
    twice(
        offline,
        """
        steps:
          - {file: WORK/a/b/empty, content: ""}
          - {file: WORK/old, content: "né 日本\\n"}
          - {file: WORK/same, content: same, mode: "0400"}
          - {file: WORK/dangling, content: 1.10}
          - {directory: WORK/x/y, mode: "2750"}
          - {link: WORK/current, to: x/y/}
        """,
    )
    assert [(work / name).read_text() for name in ("a/b/empty", "old", "made/through")] == ["", "né 日本\n", "1.10"]
    assert [mode(work / name) for name in ("old", "same", "x", "x/y")] == ["0640", "0400", "0755", "2750"]
    assert (os.readlink(work / "current"), (work / "dangling").is_symlink()) == ("x/y/", True)
    assert (list((work / "v1").iterdir()), list(work.rglob(".*"))) == ([], [])


def test_nothing_is_replaced_that_is_of_another_kind(offline):
    (offline.work / "directory").mkdir()
    (offline.work / "file").write_text("{not json")
    (offline.work / "loop").symlink_to("loop")
    cases = [
        ({"file": "WORK/directory", "content": ""}, "is a directory"),
        ({"file": "WORK/file/below", "content": ""}, "is not a directory"),
        ({"file": "WORK/loop", "content": ""}, "loop of links"),
        ({"directory": "WORK/file"}, "is not a directory"),
        ({"link": "WORK/file", "to": "x"}, "is a real file"),
        ({"link": "WORK/directory", "to": "x"}, "is a real directory"),
        ({"edit": "WORK/file", "merge": {"a": 1}}, "is not JSON"),
    ]
    steps = offline.succeed({"steps": [{**step, "ignore_errors": True} for step, _ in cases]})
    for step, (_, expected) in zip(steps.values(), cases):
        assert expected in step["reason"]["message"]
    assert offline.lines("file") == ["{not json"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_owners_are_set_or_kept_and_a_users_link_cannot_aim_root_elsewhere(offline):
    work = offline.work
    for name in ("theirs", "roots"):
        (work / name).write_text("old")
    os.chown(work / "theirs", 1234, 5678)
    (work / "planted").symlink_to("roots")
    os.lchown(work / "planted", 1234, 1234)
    steps = offline.succeed(
        """
        steps:
          - {file: WORK/theirs, content: new}
          - {file: WORK/given, content: new, owner: "1:2", mode: "4755"}
          - {name: planted, file: WORK/planted, content: new, ignore_errors: true}
        """
    )
    assert [((work / n).stat().st_uid, (work / n).stat().st_gid) for n in ("theirs", "given")] == [(1234, 5678), (1, 2)]
    assert (mode(work / "given"), steps["planted"]["state"], offline.lines("roots")) == ("4755", "failed", ["old"])


def test_edits(offline):
    work = offline.work
    (work / "sshd").write_bytes(b"#Port 22\n\xff\nPort 23\nlast")
    (work / "plain").write_text("no newline")
    (work / "daemon.json").write_text('{"keep": {"a": 1}, "list": [1, 2], "flag": 1}')
    twice(
        offline,
        r"""
        steps:
          - {edit: WORK/sshd, match: "^#?Port ", line: 'Port \1 2222'}
          - {edit: WORK/plain, line: added}
          - {edit: WORK/new/file, line: only}
          - edit: WORK/daemon.json
            merge: {keep: {b: "{{ '3' | int }}"}, list: [9], flag: true, version: 1.10, word: no, text: "5"}
        """,
    )
    assert (work / "sshd").read_bytes() == b"Port \\1 2222\n\xff\nlast"
    assert [(work / name).read_text() for name in ("plain", "new/file")] == ["no newline\nadded\n", "only\n"]
    expected = {"keep": {"a": 1, "b": 3}, "list": [9], "flag": True, "version": "1.10", "word": "no", "text": "5"}
    assert (work / "daemon.json").read_text() == json.dumps(expected, indent=2) + "\n"


@given(
    lines=st.lists(st.text("ab #\x0c\u2028", max_size=3)),
    ending=st.sampled_from(["\n", "\r\n"]),
    closed=st.booleans(),
    line=st.text("ab", min_size=1, max_size=3),
    pattern=st.sampled_from([None, "^a", "b$", "#"]),
)
def test_a_line_edit_leaves_one_copy_keeps_the_rest_and_settles(lines, ending, closed, line, pattern):
    match, text = pattern and re.compile(pattern), ending.join(lines) + ending * closed

    def others(whole):
        return [one for one in re.split("\r?\n", whole) if one and one != line and not (match and match.search(one))]

    edited = with_line(text, line, match)
    assert re.split("\r?\n", edited).count(line) == 1
    assert others(edited) == others(text)
    assert with_line(edited, line, match) == edited


KEYS = st.sampled_from("abc")
OBJECTS = st.dictionaries(
    KEYS,
    st.recursive(st.integers() | st.lists(st.booleans()), lambda inner: st.dictionaries(KEYS, inner), max_leaves=6),
)


@given(old=OBJECTS, new=OBJECTS)
def test_a_merge_holds_all_that_is_new_and_all_the_old_that_it_does_not_name(old, new):
    def check(old, new, both):
        assert set(both) == {*old, *new}
        for key, value in both.items():
            if isinstance(old.get(key), dict) and isinstance(new.get(key), dict):
                check(old[key], new[key], value)
            else:
                assert value == new.get(key, old.get(key))

    check(old, new, merged(old, new))
