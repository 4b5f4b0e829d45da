"""The `file`, `directory` and `link` kinds. Each runs twice."""

import os

import pytest
from harness import COMMAND
from harness.cfn import metadata_file
from harness.one_run import check, in_namespaces, mode, needs_root, outcomes, owner

CHANGES = [
    {"file": "WORK/a/b/empty", "content": ""},
    {"file": "WORK/old", "content": "né 日本\n"},
    {"file": "WORK/same", "content": "same", "mode": "0400"},
    {"file": "WORK/dangling", "content": 1.5},
    {"directory": "WORK/x/y", "mode": "2750"},
    {"link": "WORK/current", "to": "x/y/"},
    {"file": "/proc/self/oom_score_adj", "content": "777\n"},
]


@pytest.fixture(scope="module")
def changed(new_host):
    """The work directory after CHANGES. Each has changed something the first time, and nothing the second."""
    host = new_host()
    work = host.work
    (work / "old").write_text("old")
    (work / "old").chmod(0o640)
    (work / "same").write_text("same")
    (work / "dangling").symlink_to("made/through")
    (work / "v1").mkdir()
    (work / "current").symlink_to("v1")
    check(host, CHANGES)
    return work


def test_a_file_is_made_with_its_parents(changed):
    assert (changed / "a/b/empty").read_text() == ""


def test_a_replaced_file_keeps_its_mode(changed):
    assert (changed / "old").read_text() == "né 日本\n"
    assert mode(changed / "old") == "0640"


def test_a_mode_is_set_though_the_content_is_the_same(changed):
    assert mode(changed / "same") == "0400"


def test_a_link_is_written_through(changed):
    assert (changed / "made/through").read_text() == "1.5"
    assert (changed / "dangling").is_symlink()


def test_a_directorys_mode_is_not_given_to_its_parents(changed):
    assert mode(changed / "x") == "0755"
    assert mode(changed / "x/y") == "2750"


def test_a_link_to_a_directory_is_swapped_and_not_followed(changed):
    assert os.readlink(changed / "current") == "x/y/"
    assert list((changed / "v1").iterdir()) == []


def test_no_temporary_file_is_left(changed):
    assert list(changed.rglob(".*")) == []


# Each is a step, and what its failure must say.
REFUSED = {
    "a file over a directory": ({"file": "WORK/directory", "content": ""}, "is a directory"),
    "a file below a file": ({"file": "WORK/file/below", "content": ""}, "is not a directory"),
    "a file at a loop": ({"file": "WORK/loop", "content": ""}, "loop of links"),
    "a directory over a file": ({"directory": "WORK/file"}, "is not a directory"),
    "a link over a file": ({"link": "WORK/file", "to": "x"}, "is a real file"),
    "a link over a directory": ({"link": "WORK/directory", "to": "x"}, "is a real directory"),
    "a bad value": ({"file": "/proc/self/oom_score_adj", "content": "high"}, "the kernel refused the write"),
    "an unknown setting": ({"file": "/proc/self/no/such", "content": "1"}, "this kernel has no /proc/"),
}


@pytest.fixture(scope="module")
def after_refusals(new_host):
    """A host that has tried each of REFUSED, and the outcomes by name."""
    host = new_host()
    (host.work / "directory").mkdir()
    (host.work / "file").write_text("kept")
    (host.work / "loop").symlink_to("loop")
    steps = [step for step, _ in REFUSED.values()]
    return host, dict(zip(REFUSED, outcomes(host, steps)))


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_written_is_explained(after_refusals, name):
    _, outcome_of = after_refusals
    _, explanation = REFUSED[name]
    assert explanation in str(outcome_of[name])


def test_a_refusal_changes_nothing(after_refusals):
    host, _ = after_refusals
    assert host.lines("file") == ["kept"]
    assert list(host.work.rglob(".*")) == []


@pytest.fixture(scope="module")
def owned(new_host):
    """The work directory after steps that name owners, and one that another user's link would misdirect."""
    host = new_host()
    work = host.work
    for name in ("theirs", "roots"):
        (work / name).write_text("old")
    os.chown(work / "theirs", 1234, 5678)
    (work / "planted").symlink_to("roots")
    os.lchown(work / "planted", 1234, 1234)
    (work / "home").mkdir()
    os.chown(work / "home", 1234, 1234)
    tree = work / "tree"
    outside = work / "outside"
    for folder in (tree / "deep", outside):
        folder.mkdir(parents=True)
        (folder / "file").touch(0o600)
    (tree / "to-folder").symlink_to(outside)
    (tree / "deep/to-file").symlink_to(outside / "file")

    check(
        host,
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
    return work


@needs_root
def test_a_replaced_file_keeps_its_owner(owned):
    assert owner(owned / "theirs") == (1234, 5678)


@needs_root
def test_a_new_owner_does_not_clear_setuid(owned):
    assert owner(owned / "given") == (1, 2)
    assert mode(owned / "given") == "4755"


@needs_root
def test_another_users_link_cannot_aim_root_elsewhere(owned):
    assert (owned / "roots").read_text() == "old"


@needs_root
@pytest.mark.parametrize("name", ["home/ssh", "home/a", "home/a/b", "home/cache"])
def test_new_parents_in_the_owners_directory_are_the_owners(owned, name):
    assert owner(owned / name) == (1234, 1234)


@needs_root
@pytest.mark.parametrize("name", ["home/other", "etc", "group"])
def test_other_new_parents_are_roots(owned, name):
    assert owner(owned / name) == (0, 0)


@needs_root
def test_recursive_gives_everything_the_owner_but_not_the_mode(owned):
    for name in (".", "deep", "deep/file", "to-folder", "deep/to-file"):
        assert owner(owned / "tree" / name) == (4242, 4243)
    assert mode(owned / "tree/deep/file") == "0600"


@needs_root
def test_recursive_follows_no_link(owned):
    assert (owned / "outside").stat().st_uid == 0
    assert (owned / "outside/file").stat().st_uid == 0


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
    assert offline.lines("hosts") == ["new"]
    assert mode(work / "hosts") == "0640"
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


@pytest.fixture
def with_mounted_hosts(host):
    """The command, where WORK/hosts is bound into the read-only WORK/etc. It can still reach the simulated AWS."""
    (host.work / "hosts").write_text("old\n")
    mounts = """
        cd $WORK; mkdir -p etc; mount -t tmpfs none etc; touch etc/hosts
        mount --bind hosts etc/hosts; mount -o remount,ro etc
    """
    return [argument for argument in in_namespaces(mounts, COMMAND) if argument != "--net"]


def test_fetch_writes_such_files_in_place_too(host, aws, with_mounted_hosts):
    aws.s3.put("bucket", "one", b"1\n")
    steps = [{"fetch": "s3://bucket/one", "to": path} for path in ("WORK/etc/hosts", "/proc/self/oom_score_adj")]

    check(host, steps, program=with_mounted_hosts)

    assert host.lines("hosts") == ["1"]


def test_cfn_init_writes_such_files_in_place_too(host, with_mounted_hosts):
    metadata = metadata_file(host, {"config": {"files": {"WORK/etc/hosts": {"content": "new\n"}}}})

    result = host.agent("cfn-init", metadata, program=with_mounted_hosts)

    assert result.code == 0
    assert host.lines("hosts") == ["new"]
