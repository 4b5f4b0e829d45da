"""What an archive becomes. In-process, through the calls that `fetch` and cfn's `sources` make.

tests/peers/test_archivers.py sets the installed command beside tar and unzip.
"""

import bz2
import gzip
import io
import lzma
import os
import random
import struct
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
from harness.archives import tar, zipped
from harness.one_run import in_namespaces, mode, needs_root, owner

from agent.deadline import Deadline
from agent.errors import AgentError, Stopped
from agent.provision.archives import extract
from agent.provision.tree import staged_tree

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PLAIN = tar(("a", b"1"), compression="")
NOISE = random.Random(1).randbytes(200_000)


@pytest.fixture
def to():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as top:  # It is in memory, as each commit syncs its filesystem.
        yield Path(top, "to")


def unpack(data, to, strip=0, *, owner=None, exact=False):
    with staged_tree(to, owner) as tree:
        extract(io.BytesIO(data), "it", tree, strip, None, Deadline(), exact=exact)
        return tree.commit()


def listing(top):
    return sorted(str(path.relative_to(top)) for path in top.rglob("*") if path.is_symlink() or not path.is_dir())


def header(name, **fields):
    entry = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(entry, field, value)
    return entry.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize(
    ("names", "strip", "expected"),
    [
        ("./ ./app.conf ./bin/app ./lib/x.so", 1, "app.conf bin/app lib/x.so"),
        ("./bin/app ./lib/x.so", 1, "bin/app lib/x.so"),
        ("./only", 1, "only"),
        ("./a/x ./b/y ./z", 2, "x y"),
        ("app/x ./README", 1, "README x"),
        ("./ ./app-1/ ./app-1/bin/x ./app-1/y", 1, "bin/x y"),
        ("./._app-1 ./app-1/y", 1, "y"),
        ("README app-1/y", 1, "y"),
        ("/ TO/ TO/bin/x", 0, "bin/x"),
        ("/etc/x", 0, "etc/x"),
        ("/opt/app/x", 2, "x"),
    ],
)
def test_where_each_name_lands(to, names, strip, expected):
    members = [(name.replace("TO", str(to)), NOISE[:30_000]) for name in names.split()]
    unpack(tar(*members), to, strip)
    assert listing(to) == expected.split()
    assert {(to / name).read_bytes() for name in expected.split()} == {NOISE[:30_000]}


READABLE = {
    "zstd": zstd.compress(PLAIN),
    "zstd in frames, after one to skip": b"\x50\x2a\x4d\x18\0\0\0\0"
    + zstd.compress(PLAIN[:9])
    + zstd.compress(PLAIN[9:]),
    "lzma": lzma.compress(PLAIN, lzma.FORMAT_ALONE, preset=0),
    "gzip padded to a tape's block": gzip.compress(PLAIN) + bytes(999),
    "xz padded to a tape's block": lzma.compress(PLAIN, preset=0) + bytes(1000),
    "gzip around a tar with no end mark": gzip.compress(PLAIN[:1024]),
    "a zip after a launcher": b'#!/bin/sh\nexec java -jar "$0"\n' + zipped(("a", b"1")),
    "a zip with an entry for /": zipped(("/", b""), ("a", b"1")),
    "a tar with a label": header("backup", type=b"V") + PLAIN,
    "a tar with junk after its end": PLAIN + b"signature",
}


@pytest.mark.parametrize("case", READABLE)
def test_what_tar_and_unzip_read_is_read(to, case):
    assert unpack(READABLE[case], to)
    assert unpack(READABLE[case], to) is False
    assert listing(to) == ["a"]
    assert (to / "a").read_bytes() == b"1"


@pytest.mark.parametrize("name", ["BZh9", "PK\x03\x04"])
def test_a_tar_is_not_taken_for_what_its_first_name_or_its_last_file_looks_like(to, name):
    unpack(tar((name, zipped(("inner", b""))), compression=""), to)
    assert listing(to) == [name]


def spoiled(data):
    middle = len(data) * 3 // 4
    return data[:middle] + bytes(50) + data[middle + 50 :]


def encrypted():
    data = bytearray(zipped(("a", b"1")))
    data[data.index(b"PK\x01\x02") + 8] |= 1
    return bytes(data)


def global_record(key, size):
    return tarfile.TarInfo.create_pax_global_header({key: "x" * size})


LONG_NAME = header("x", type=b"L", size=6 << 20) + b"x".ljust(6 << 20, b"\0")
BIG = tar(("a", b"new"), ("b", NOISE), compression="")
REFUSED = {
    # Were the header read first, it would be found to be cut short.
    "a huge name": (gzip.compress(header("x", type=b"L", size=600 << 20)), "claims 629,145,600 bytes"),
    "huge pax records": (PLAIN[:1024] + header("x", type=b"x", size=600 << 20), "claims 629,145,600 bytes"),
    "a chain of long names": (LONG_NAME * 3 + PLAIN, "bytes of headers"),
    "global records that add up": (global_record("a", 5 << 20) + global_record("b", 5 << 20) + PLAIN, "claims"),
    "a size that leads backwards": (PLAIN[:1024] + header("x", size=-512) + bytes(1024), "cannot unpack"),
    "a damaged second header": (PLAIN[:1024] + b"x" * 512 + bytes(1024), "damaged"),
    "no end mark": (BIG[:1024], "no end mark"),
    "cut in a file": (BIG[:100_000], "unexpected end"),
    "cut in a header": (gzip.compress(BIG[:1100]), "cut short"),
    "a damaged second stream of bzip2": (bz2.compress(BIG[:1024]) + spoiled(bz2.compress(PLAIN)), "no end mark"),
    "a damaged second stream of xz": (lzma.compress(BIG[:1024], preset=0) + b"\xfd7zXZ" + NOISE, "no end mark"),
    "gzip around no tar": (gzip.compress(b"text"), "what it holds is not a tar"),
    "damaged xz": (spoiled(lzma.compress(BIG, preset=0)), "cannot unpack"),
    "damaged zstd": (
        spoiled(zstd.compress(BIG, options={zstd.CompressionParameter.checksum_flag: 1})),
        "cannot unpack",
    ),
    "cut zstd": (zstd.compress(BIG)[:-1], "cannot unpack"),
    "damaged zip": (spoiled(zipped(("a", NOISE))), "CRC"),
    "cut zip": (zipped(("a", NOISE))[:-30], "a zip that is cut short"),
    "a password": (encrypted(), '"a" needs a password'),
    "lz4": (b"\x04\x22\x4d\x18" + NOISE, "lz4, which is not supported"),
    "nothing": (bytes(10240), "is empty"),
    "a pipe": (header("p", type=tarfile.FIFOTYPE) + PLAIN, "a device or a pipe"),
    "a link to nothing": (header("l", type=tarfile.SYMTYPE) + PLAIN, "no valid target"),
    "a directory over a file": (tar(("new", b""), ("a/b", b"")), "is a file, where the source has a directory"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_the_cause_and_changes_nothing(to, case):
    data, explanation = REFUSED[case]
    unpack(PLAIN, to)
    with pytest.raises(AgentError, match=explanation):
        unpack(data, to)
    assert os.listdir(to.parent) == ["to"]
    assert os.listdir(to) == ["a"]
    assert (to / "a").read_bytes() == b"1"


def test_an_error_of_the_disk_names_the_file_at_the_target(to):
    with pytest.raises(OSError, match="too long") as raised:
        unpack(tar(("x" * 300, b"")), to)
    assert raised.value.filename == str(to / ("x" * 300))
    assert to.exists() is False


def test_roots_link_to_a_directory_inside_the_target_is_written_through(to):
    (to / "usr/lib").mkdir(parents=True, mode=0o750)
    (to.parent / "outside").mkdir()
    for name, target in {"lib": "usr/lib", "abs": to / "lib", "out": "../outside", "gone": "usr/none"}.items():
        (to / name).symlink_to(target)
    data = tar(("lib/", b""), ("lib/x", b"1"), ("usr/lib/d/y", b"2"), ("abs/d/z", "=> lib/x"))

    assert unpack(data, to)
    assert unpack(data, to) is False

    for name in ("out", "gone"):
        with pytest.raises(AgentError, match=f"{name} is a link"):
            unpack(tar((f"{name}/x", b"")), to)
    assert listing(to / "usr") == ["lib/d/y", "lib/d/z", "lib/x"]
    assert os.readlink(to / "lib") == "usr/lib"
    assert mode(to / "usr/lib") == "0750"
    assert listing(to.parent / "outside") == []


@needs_root
def test_another_users_link_is_not_written_through(to):
    (to / "real").mkdir(parents=True)
    (to / "theirs").symlink_to("real")
    for name in ("real", "theirs"):
        os.lchown(to / name, 1234, 1234)
    with pytest.raises(AgentError, match="theirs is a link"):
        unpack(tar(("theirs/x", b"")), to)


@needs_root
def test_only_sources_gives_a_new_target_the_attributes_of_the_archives_top(to):
    data = header("./", type=tarfile.DIRTYPE, mode=0o750, uid=1234, gid=5678) + PLAIN
    (to / "old").mkdir(parents=True)
    for name, exact in [("sources", True), ("old", True), ("fetch", False)]:
        unpack(data, to / name, exact=exact)
    assert {path.name: (mode(path), owner(path)) for path in to.iterdir()} == {
        "sources": ("0750", (1234, 5678)),
        "old": ("0755", (0, 0)),
        "fetch": ("0755", (0, 0)),
    }


@needs_root
def test_each_file_gets_what_its_own_directory_gives_and_a_replaced_one_keeps_its_label(to):
    unpack(tar(("www/old", b"old"), ("acl/", b""), ("plain/old", b"old")), to)
    os.chown(to, 0, 11)
    os.chown(to / "www", 0, 33)
    for directory in (to, to / "www"):
        directory.chmod(0o2755)
    # user::rwx, user:1234:r-x, group::r-x, mask::r-x, other::r-x
    rules = [(1, 7, -1), (2, 5, 1234), (4, 5, -1), (0x10, 5, -1), (0x20, 5, -1)]
    label = b"system_u:object_r:httpd_sys_content_t:s0\0"
    acl = b"\2\0\0\0" + b"".join(struct.pack("<HHi", *rule) for rule in rules)
    try:
        os.setxattr(to / "acl", "system.posix_acl_default", acl)
        os.setxattr(to / "www/old", "security.selinux", label)
    except OSError:
        pytest.skip("this filesystem has no ACLs or no labels")
    names = ["top", "new/deep", "www/old", "www/d/f", "plain/old", "plain/d/f", "acl/f"]
    data = tar(*((name, b"new") for name in names), ("www/hard", "=> www/d/f"), ("www/link", "-> old"))

    assert unpack(data, to, owner=(1234, -1))
    assert unpack(data, to, owner=(1234, -1)) is False

    assert [owner(to / name)[1] for name in [*names, "www/link"]] == [11, 11, 33, 33, 0, 0, 0, 33]
    assert {owner(to / name)[0] for name in names} == {1234}
    assert [mode(to / name) for name in ("new", "www/d", "plain/d")] == ["2755", "2755", "0755"]
    assert "system.posix_acl_access" in os.listxattr(to / "acl/f")
    assert os.getxattr(to / "www/old", "security.selinux") == label
    assert (to / "www/hard").samefile(to / "www/d/f")
    assert list(to.rglob(".*")) == []


@pytest.mark.parametrize(
    "start",
    [header("d", type=tarfile.DIRTYPE), header(".", size=1 << 30)],
    ids=["after the end mark", "in a member that is skipped"],
)
def test_the_deadline_reaches_content_that_is_never_written(to, start):
    archive = io.BytesIO(gzip.compress(start + bytes(4 << 20)))
    deadline = Deadline()

    def run_out_of_time(_byte_count):
        deadline.cancel(Stopped("timeout", "ran out of time"))

    with staged_tree(to, None) as tree, pytest.raises(Stopped):
        extract(archive, "it", tree, 0, None, deadline, before_write=run_out_of_time)


class Rival:
    """Another extract, which makes one more level of d/d/ each time that it is given a turn."""

    def __init__(self, to):
        self._to = to
        self._names = ["theirs", "d/theirs", "d/d/theirs"]
        self._is_running = False

    def take_a_turn(self):
        if self._is_running or not self._names:
            return
        self._is_running = True
        unpack(tar((self._names.pop(0), b"")), self._to)
        self._is_running = False


def test_another_extract_may_make_a_directory_just_before_this_one_does(to, monkeypatch):
    rival = Rival(to)
    real_rename = os.rename

    def rename(*arguments, **options):
        rival.take_a_turn()
        return real_rename(*arguments, **options)

    monkeypatch.setattr(os, "rename", rename)

    assert unpack(tar(("d/d/d/ours", b"")), to)
    assert listing(to) == ["d/d/d/ours", "d/d/theirs", "d/theirs", "theirs"]


def test_another_extract_may_make_a_directory_just_after_this_one_found_none(to, monkeypatch):
    to.mkdir()
    rival = Rival(to)
    real_stat = os.stat

    def stat(name, **options):
        try:
            return real_stat(name, **options)
        finally:
            if name == "d" and options.get("dir_fd") is not None:
                rival.take_a_turn()

    monkeypatch.setattr(os, "stat", stat)

    assert unpack(tar(("d/d/d/ours", b"")), to)
    assert listing(to) == ["d/d/d/ours", "d/d/theirs", "d/theirs", "theirs"]


ACROSS_MOUNTS = """
import pathlib, sys
from agent.deadline import Deadline
from agent.provision.archives import extract
from agent.provision.tree import staged_tree

for name in sys.argv[1:]:
    try:
        with staged_tree(pathlib.Path.cwd(), None) as tree, open(f"../{name}", "rb") as archive:
            extract(archive, name, tree, 0, None, Deadline())
            print(tree.commit())
    except Exception as error:
        print(error)
print(*sorted(str(path) for path in pathlib.Path().rglob("*") if path.is_file()))
"""


@needs_root
def test_mounts_below_the_target_are_filled_and_a_full_one_leaves_all_as_it_was(to):
    archives = {
        "fits": tar(("a", b"1"), ("small/d/b", b"2"), ("bound/c", b"3")),
        "too-large": tar(("new", b""), ("bound/new", b""), ("small/new", NOISE)),
        "onto-a-mount": tar(("new", b""), ("file", b"x")),
    }
    for name, data in archives.items():
        (to.parent / name).write_bytes(data)
    to.mkdir()
    mounts = "mkdir small bound ../elsewhere; touch file; mount -t tmpfs -o size=16k none small"
    mounts += "; mount --bind ../elsewhere bound; mount --bind file file"

    command = [*in_namespaces(mounts, sys.executable), "-c", ACROSS_MOUNTS, *archives]
    result = subprocess.run(command, cwd=to, check=True, capture_output=True, text=True)

    fits, too_large, onto_a_mount, files = result.stdout.splitlines()
    assert fits == "True"
    assert "No space left" in too_large
    assert "file is a mount point" in onto_a_mount
    assert files == "a bound/c file small/d/b"
