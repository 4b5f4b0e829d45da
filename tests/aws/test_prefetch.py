"""A download that begins early never changes what a step gets, nor whether it has room and time."""

import shutil
import socket
from types import SimpleNamespace

import pytest
from harness import until

from agent.aws import http, object_download, traffic
from agent.aws.download import download_small
from agent.aws.slot_limit import FIRST_SLOTS
from agent.deadline import Deadline
from agent.engine.prefetch import Prefetcher
from agent.steps.prefetched import DOWNLOADS_AT_ONCE
from agent.tools.simulator import Fault


@pytest.fixture
def staging(tmp_path):
    return tmp_path / "staging"


@pytest.fixture
def prefetcher(connection, staging, monkeypatch):
    monkeypatch.setattr(object_download, "PART_BYTES", 1000)
    monkeypatch.setattr(http, "READ_SECONDS", 3600)  # A read that hangs is then never given up.
    prefetcher = Prefetcher(connection, staging)
    yield prefetcher
    prefetcher.close()


def sizes(staging):
    try:
        return sorted(path.stat().st_size for path in staging.iterdir())
    except FileNotFoundError:
        return None


def gets(aws, key):
    return [call for call in aws.calls if call.action == "GetObject" and call.params["Key"] == key]


def expect(aws, prefetcher, key, size):
    aws.s3.put("b", key, bytes(size))
    prefetcher.expect(key, f"s3://b/{key}", "", 0)


def take(prefetcher, key):
    """Return the size of the early download, or None if the step would have to fetch the object itself."""
    early = prefetcher.take(key, f"s3://b/{key}", Deadline(60))
    if early is None:
        return None
    return len(early.path.read_bytes())


def test_little_room_is_borrowed_and_it_is_given_back_as_the_disk_fills(aws, prefetcher, staging, monkeypatch):
    disk = SimpleNamespace(free=10_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    for key, size in {"large": 4500, "taken": 400, "small": 500}.items():
        expect(aws, prefetcher, key, size)
    until(lambda: gets(aws, "large") and sizes(staging) == [400, 500])
    assert take(prefetcher, "large") is None
    assert take(prefetcher, "taken") == 400

    disk.free = 3000

    until(lambda: sizes(staging) == [400])
    assert take(prefetcher, "small") is None


def test_a_file_that_a_step_has_touched_is_not_used(aws, prefetcher, staging, tmp_path):
    for key, size in {"kept": 1, "deleted": 2, "copied": 3}.items():
        expect(aws, prefetcher, key, size)
    until(lambda: sizes(staging) == [1, 2, 3])
    _, deleted, copied = sorted(staging.iterdir(), key=lambda path: path.stat().st_size)
    (tmp_path / "half").write_bytes(b"\0")
    (tmp_path / "half").replace(copied)
    deleted.unlink()
    assert [take(prefetcher, key) for key in ("kept", "deleted", "copied")] == [1, None, None]


def test_a_step_that_is_due_never_waits_for_the_slots_or_threads_of_later_ones(aws, connection, prefetcher, staging):
    def is_later_part(call):
        return call.params["Key"].startswith("later") and not call.params.get("Range", "").startswith("bytes=0-")

    expect(aws, prefetcher, "begun", 500)
    until(lambda: sizes(staging) == [500])
    stuck = aws.inject(Fault("hang", "s3", "GetObject", when=is_later_part))
    for number in range(DOWNLOADS_AT_ONCE):
        expect(aws, prefetcher, f"later-{number}", 20_000)
    until(lambda: stuck.hits == DOWNLOADS_AT_ONCE + FIRST_SLOTS)
    expect(aws, prefetcher, "queued", 20_000)
    prefetcher.sources_may_have_changed()

    assert take(prefetcher, "begun") == 500
    assert take(prefetcher, "queued") is None
    content, _ = download_small(connection, "s3://b/queued", 20_000, Deadline(60))
    assert len(content) == 20_000


def test_an_early_download_waits_while_a_due_one_is_slow(aws, prefetcher, monkeypatch):
    monkeypatch.setattr(traffic, "QUICK_SECONDS", -1)
    pauses = []
    real_sleep = Deadline.sleep

    def counted_sleep(deadline, seconds):
        real_sleep(deadline, 0.01)
        pauses.append(seconds)

    monkeypatch.setattr(Deadline, "sleep", counted_sleep)
    with traffic.Priority().due():
        expect(aws, prefetcher, "later", 50_000)
        until(lambda: len(gets(aws, "later")) >= 1 + FIRST_SLOTS)
        pauses.clear()
        until(lambda: len(pauses) > 100)
        assert len(gets(aws, "later")) == 1 + FIRST_SLOTS
        assert take(prefetcher, "later") == 50_000


def test_a_reply_with_no_length_is_not_held_up_until_its_server_cuts_it_short(prefetcher, staging, monkeypatch):
    monkeypatch.setattr(traffic, "QUICK_SECONDS", -1)
    with socket.create_server(("127.0.0.1", 0)) as server, traffic.Priority().due():
        prefetcher.expect("later", f"http://127.0.0.1:{server.getsockname()[1]}/", "", 0)
        with server.accept()[0] as client:
            client.settimeout(30)
            client.recv(9999)
            client.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + bytes(1 << 20))
        until(lambda: sizes(staging) == [1 << 20], 30)
