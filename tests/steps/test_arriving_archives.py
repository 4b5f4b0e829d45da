"""An archive is unpacked while it arrives, and only what is whole and verified reaches the target."""

import contextlib
import hashlib
import os
import random
import threading
from functools import partial

import pytest
from harness import allow, until
from harness.archives import tar, zipped

from agent.aws.arrival import Arrival
from agent.aws.object_download import PART_BYTES
from agent.aws.transfer import Downloaded
from agent.deadline import Deadline
from agent.provision.archives import extract
from agent.provision.tree import Tree, staged_tree
from agent.steps import unpacking
from agent.tools.simulator import Fault

FILES = {"first": b"1", "large": random.Random(1).randbytes(1 << 20) * 17, "last": b"2"}
ARCHIVE = tar(*FILES.items(), compression="")
DIGEST = hashlib.sha256(ARCHIVE).hexdigest()
EARLY_SOURCE = "s3://b/app"
# A source that needs a lookup waits for its step.
DUE_SOURCE = "s3://b/{{ ssm('/absent', default='app') }}"


def config(source=EARLY_SOURCE, **options):
    return {"steps": [{"fetch": source, "to": "WORK/app", "extract": True, **options}]}


def unpacked(host):
    assert os.listdir(host.work) == ["app"]
    return {path.name: path.read_bytes() for path in (host.work / "app").iterdir()}


def asks_for_part(call, number):
    return call.params.get("Range", "").startswith(f"bytes={number * PART_BYTES}-")


@pytest.fixture
def last_part(aws):
    """The archive's last part is held back until this event is set."""
    may_arrive = threading.Event()

    def hold(call, _moment):
        if asks_for_part(call, 2):
            may_arrive.wait(120)

    aws.s3.put("b", "app", ARCHIVE)
    aws.on_call = hold
    yield may_arrive
    may_arrive.set()


def await_unpacking(host):
    until(lambda: list(host.work.glob(".bootstrap-agent-*/*/first")))


@pytest.mark.parametrize("source", [EARLY_SOURCE, DUE_SOURCE], ids=["early", "due"])
def test_it_is_unpacked_in_private_before_its_end_has_arrived(host, last_part, source):
    runner = host.start(config(source, sha256=DIGEST))
    await_unpacking(host)
    assert not (host.work / "app").exists()

    last_part.set()

    assert runner.wait() == 0
    assert unpacked(host) == FILES


def test_a_wrong_digest_leaves_nothing_of_what_was_unpacked(host, last_part):
    runner = host.start(config(sha256="0" * 64))
    await_unpacking(host)

    last_part.set()

    assert runner.wait() == 1
    assert host.published()["reason"]["code"] == "checksum_mismatch"
    assert os.listdir(host.work) == []


def test_a_wrong_digest_is_the_reason_even_if_unpacking_failed_first(host, aws):
    aws.s3.put("b", "app", tar(("../outside", b""), *FILES.items(), compression=""))
    assert host.fail(config(DUE_SOURCE, sha256=DIGEST))["code"] == "checksum_mismatch"


def test_a_broken_range_goes_on_from_where_it_broke(host, aws):
    aws.s3.put("b", "app", ARCHIVE)
    aws.inject(Fault("short_body", "s3", "GetObject", times=1, when=lambda call: asks_for_part(call, 1)))

    host.succeed(config(DUE_SOURCE, sha256=DIGEST))

    assert unpacked(host) == FILES
    ranges = [call.params["Range"] for call in aws.calls if call.action == "GetObject"]
    assert len(ranges) == 4
    assert f"bytes={PART_BYTES * 3 // 2}-{PART_BYTES * 2 - 1}" in ranges


@pytest.mark.parametrize("source", [EARLY_SOURCE, DUE_SOURCE], ids=["early", "due"])
def test_an_archive_that_is_replaced_on_its_way_leaves_none_of_the_old_files(host, aws, last_part, source):
    runner = host.start(config(source))
    await_unpacking(host)

    aws.s3.put("b", "app", tar(("new", b"3")))
    last_part.set()

    assert runner.wait() == 0
    assert unpacked(host) == {"new": b"3"}


def test_a_zip_is_read_from_its_end_once_that_has_arrived(host, aws):
    aws.s3.put("b", "app", zipped(*FILES.items()))
    host.succeed(config(DUE_SOURCE))
    assert unpacked(host) == FILES


MIB = 1 << 20
LARGE_FILES = tar(*((str(number), bytes(MIB)) for number in range(10)))
EMPTY_FILES = tar(*((str(number), b"") for number in range(10)))
DIRECTORIES = tar(*((f"{number}/", b"") for number in range(10)))


@contextlib.contextmanager
def arrived_unverified(archive, directory, *, has_digest=True):
    """All of the archive has come, and is being unpacked. Yield the function that declares it verified."""

    def extract_into(file, tree, deadline, before_write):
        extract(file, "it", tree, 0, None, deadline, before_write=before_write)

    (directory / "archive").write_bytes(archive)
    new_tree = partial(staged_tree, directory / "app", None)
    with (
        open(directory / "archive", "rb") as file,
        unpacking.Unpacking(new_tree, extract_into, Deadline(120), has_digest=has_digest) as work,
    ):
        with Arrival(file.fileno()) as arrival:
            work.follow(arrival)
            arrival.extend_to(len(archive))
        yield partial(work.finish, Downloaded(len(archive), "", "", arrival=arrival), file.fileno())


def staged_count(directory):
    return len(list(directory.glob(".bootstrap-agent-*/*/*")))


@pytest.mark.parametrize(
    ("archive", "free_bytes", "most_entries"),
    [(LARGE_FILES, 35 * MIB, 100), (EMPTY_FILES, 35 * 4096, 100), (DIRECTORIES, 1000 * MIB, 3)],
    ids=["bytes", "blocks", "entries"],
)
def test_it_takes_only_a_share_until_its_digest_is_checked(tmp_path, monkeypatch, archive, free_bytes, most_entries):
    monkeypatch.setattr(Tree, "free_bytes", lambda _: free_bytes)
    monkeypatch.setattr(unpacking, "MOST_UNVERIFIED_ENTRIES", most_entries)

    with arrived_unverified(archive, tmp_path) as verify:
        until(lambda: staged_count(tmp_path) >= 4)
        allow(0.2, lambda: staged_count(tmp_path) > 4)
        assert staged_count(tmp_path) == 4
        verify().commit()

    assert len(os.listdir(tmp_path / "app")) == 10


def test_one_that_is_held_back_and_never_verified_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "MOST_UNVERIFIED_ENTRIES", 0)
    with arrived_unverified(EMPTY_FILES, tmp_path):
        until(lambda: staged_count(tmp_path))
    assert os.listdir(tmp_path) == ["archive"]


def test_one_with_no_digest_to_check_is_not_held_back(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "MOST_UNVERIFIED_ENTRIES", 0)
    with arrived_unverified(EMPTY_FILES, tmp_path, has_digest=False):
        until(lambda: staged_count(tmp_path) == 10)
