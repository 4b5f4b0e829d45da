"""The `file`, `directory` and `link` kinds. Each runs twice."""

import os

import pytest
from harness import COMMAND
from harness.cfn import metadata_file
from harness.one_run import check, in_namespaces, mode, needs_root, outcomes, owner


def test_files_directories_and_links_are_made_and_nothing_of_another_kind_is_replaced(offline):
    work = offline.work
    (work / "old").write_text("old")
    (work / "old").chmod(0o640)
    (work / "same").write_text("same")
    (work / "dangling").symlink_to("made/through")
    (work / "v1").mkdir()
    (work / "current").symlink_to("v1")
    (work / "directory").mkdir()
    (work / "file").write_text("kept")
    (work / "loop").symlink_to("loop")

    check(
        offline,
        [
            {"file": "WORK/a/b/empty", "content": ""},
            {"file": "WORK/old", "content": "né 日本\n"},
            {"file": "WORK/same", "content": "same", "mode": "0400"},
            {"file": "WORK/dangling", "content": 1.5},
            {"directory": "WORK/x/y", "mode": "2750"},
            {"link": "WORK/current", "to": "x/y/"},
            {"file": "/proc/self/oom_score_adj", "content": "777\n"},
        ],
        [
            ({"file": "WORK/directory", "content": ""}, "is a directory"),
            ({"file": "WORK/file/below", "content": ""}, "is not a directory"),
            ({"file": "WORK/loop", "content": ""}, "loop of links"),
            ({"directory": "WORK/file"}, "is not a directory"),
            ({"link": "WORK/file", "to": "x"}, "is a real file"),
            ({"link": "WORK/directory", "to": "x"}, "is a real directory"),
            ({"file": "/proc/self/oom_score_adj", "content": "high"}, "the kernel refused the write"),
            ({"file": "/proc/self/no/such", "content": "1"}, "this kernel has no /proc/"),
        ],
    )

    assert [(work / name).read_text() for name in ("a/b/empty", "old", "made/through")] == ["", "né 日本\n", "1.5"]
    assert [mode(work / name) for name in ("old", "same", "x", "x/y")] == ["0640", "0400", "0755", "2750"]
    assert (os.readlink(work / "current"), (work / "dangling").is_symlink()) == ("x/y/", True)
    assert (list((work / "v1").iterdir()), list(work.rglob(".*"))) == ([], [])
    assert offline.lines("file") == ["kept"]


@needs_root
def test_owners_are_set_or_kept_and_no_link_can_aim_root_elsewhere(offline):
    work = offline.work
    for name in ("theirs", "roots"):
        (work / name).write_text("old")
    os.chown(work / "theirs", 1234, 5678)
    (work / "planted").symlink_to("roots")
    os.lchown(work / "planted", 1234, 1234)
    (work / "home").mkdir()
    os.chown(work / "home", 1234, 1234)
    tree, outside = work / "tree", work / "outside"
    for folder in (tree / "deep", outside):
        folder.mkdir(parents=True)
        (folder / "file").touch(0o600)
    (tree / "to-folder").symlink_to(outside)
    (tree / "deep/to-file").symlink_to(outside / "file")

    check(
        offline,
        [
            {"file": "WORK/theirs", "content": "new"},
            {"file": "WORK/given", "content": "new", "owner": "1:2", "mode": "4755"},
            {"file": "WORK/home/ssh/config", "content": "", "owner": "1234:1234"},
            {"edit": "WORK/home/a/b/config", "line": "x", "owner": "1234:1234"},
            {"directory": "WORK/home/cache/app", "owner": "1234:1234"},
            {"file": "WORK/home/other/file", "content": "", "owner": "1:2"},
            {"file": "WORK/etc/app.conf", "content": "", "owner": "1234:1234"},
            {"file": "WORK/group/app.conf", "content": "", "owner": "0:1234"},
            {"directory": "WORK/tree", "owner": "4242:4243", "mode": "0750", "recursive": True},
        ],
        [({"file": "WORK/planted", "content": "new"}, "made by user 1234")],
    )

    assert [owner(work / name) for name in ("theirs", "given")] == [(1234, 5678), (1, 2)]
    assert (mode(work / "given"), offline.lines("roots")) == ("4755", ["old"])
    assert {owner(work / "home" / name) for name in ("ssh", "a", "a/b", "cache")} == {(1234, 1234)}
    assert {owner(work / name) for name in ("home/other", "etc", "group")} == {(0, 0)}
    assert {owner(tree / name) for name in (".", "deep", "deep/file", "to-folder", "deep/to-file")} == {(4242, 4243)}
    assert (owner(outside)[0], owner(outside / "file")[0], mode(tree / "deep/file")) == (0, 0, "0600")


@needs_root
def test_a_setting_of_the_kernel_and_a_mounted_file_are_written_in_place(offline):
    work = offline.work
    for name in ("hosts", "resolv"):
        (work / name).write_text("a long old line\n")
    mounts = """
        cd $WORK; mkdir etc small
        mount -t tmpfs none etc; touch etc/hosts etc/resolv full
        mount --bind hosts etc/hosts; mount --bind resolv etc/resolv; mount -o remount,ro etc
        mount -t tmpfs -o size=4k none small; echo old > small/file; mount --bind small/file full
        echo 0 > /proc/sys/net/ipv4/ip_forward
        trap 'cat /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv4/ip_local_port_range full > after' EXIT
    """

    check(
        offline,
        [
            {"file": "/proc/sys/net/ipv4/ip_forward", "content": 1},
            {"file": "/proc/sys/net/ipv4/ip_local_port_range", "content": "2000 3000\n"},
            {"file": "WORK/etc/hosts", "content": "new\n", "mode": "0640"},
            {"edit": "WORK/etc/resolv", "line": "added"},
        ],
        [({"file": "WORK/full", "content": "x" * 10_000}, "No space left")],
        program=in_namespaces(mounts, COMMAND),
    )

    assert offline.lines("after") == ["1", "2000\t3000", "old"]
    assert (offline.lines("hosts"), mode(work / "hosts")) == (["new"], "0640")
    assert offline.lines("resolv") == ["a long old line", "added"]


@needs_root
def test_a_setting_of_the_kernel_is_kept_for_later_boots_but_a_command_to_it_is_not(offline):
    # The namespace's settings are put back as a boot would find them, and then read as a boot reads them.
    next_boot = """
        cd $WORK; net=/proc/sys/net/ipv4; kept=${BOOTSTRAP_AGENT_ROOT:?}/etc/sysctl.d
        boot() {
            echo 0 > $net/ip_forward; echo 5000 6000 > $net/ip_local_port_range
            /lib/systemd/systemd-sysctl $kept/*.conf
            cat $net/ip_forward $net/ip_local_port_range > after; ls $kept > kept
        }
        echo 1 > $net/ip_forward; trap boot EXIT
    """
    if not os.path.exists("/lib/systemd/systemd-sysctl"):
        pytest.skip("needs systemd-sysctl")
    steps = [
        {"file": "/proc/sys/net/ipv4/ip_forward", "content": 1},
        {"file": "/proc/sys/net/ipv4/ip_local_port_range", "content": "2000 3000\n"},
        {"file": "/proc/sys/net/ipv4/route/flush", "content": 1},
    ]

    assert outcomes(offline, steps, program=in_namespaces(next_boot, COMMAND)) == [False, True, True]

    assert offline.lines("after") == ["1", "2000\t3000"]
    assert len(offline.lines("kept")) == 2


def test_fetch_and_cfn_init_write_such_files_in_place_too(host, aws):
    aws.s3.put("bucket", "one", b"1\n")
    (host.work / "hosts").write_text("old\n")
    mounts = """
        cd $WORK; mkdir -p etc; mount -t tmpfs none etc; touch etc/hosts
        mount --bind hosts etc/hosts; mount -o remount,ro etc
    """
    program = [word for word in in_namespaces(mounts, COMMAND) if word != "--net"]
    fetch = {"fetch": "s3://bucket/one"}

    check(host, [{**fetch, "to": "WORK/etc/hosts"}, {**fetch, "to": "/proc/self/oom_score_adj"}], program=program)
    assert host.lines("hosts") == ["1"]

    metadata = metadata_file(host, {"config": {"files": {"WORK/etc/hosts": {"content": "new\n"}}}})
    result = host.agent("cfn-init", metadata, program=program)
    assert (result.code, host.lines("hosts")) == (0, ["new"])
