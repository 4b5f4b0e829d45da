"""How many connections a download opens, and what each of them costs."""

import contextlib
import math
import os
import ssl
import tempfile
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme
from harness import allow, until
from relay import Relay

from agent.aws import download, http, object_download, slot_limit, traffic
from agent.aws.clients import MOST_IDLE_CONNECTIONS
from agent.aws.slot_limit import FIRST_SLOTS, MOST_SLOTS, SlotLimit, most_slots_for
from agent.deadline import Deadline
from agent.errors import AgentError, Stopped
from agent.steps.prefetched import DOWNLOADS_AT_ONCE
from agent.tools.simulator import Fault

MIB = 1 << 20
GIB = 1 << 30
CONNECTION_SPEED = 90e6
TICK_SECONDS = 0.01


def play(limit, link_connections, seconds, *, delay_ticks=1, without_slot=1):
    """Model a link that so many connections fill. A new connection delivers only after the delay."""
    history = [limit.slots] * delay_ticks
    for tick in range(round(seconds / TICK_SECONDS)):
        now = tick * TICK_SECONDS
        delivering = min(without_slot + history[-delay_ticks], link_connections)
        speed = limit.measure(int(delivering * CONNECTION_SPEED * TICK_SECONDS), now)
        if speed:
            limit.note_speed(speed, without_slot + limit.slots, now)
        history.append(limit.slots)


@pytest.mark.parametrize("delay_ticks", [1, 50])
@pytest.mark.parametrize(("link_connections", "slots"), [(0.1, 17), (8, 17), (16, 35), (40, 71), (1000, MOST_SLOTS)])
def test_the_limit_rises_while_that_adds_speed(link_connections, slots, delay_ticks):
    limit = SlotLimit(MOST_SLOTS)
    play(limit, link_connections, seconds=10, delay_ticks=delay_ticks)
    assert limit.slots == slots


def test_the_climb_of_the_first_connections_does_not_pass_for_a_gain():
    limit = SlotLimit(MOST_SLOTS)
    for now, speed in enumerate([120e6, 200e6, 380e6, 500e6, 510e6, 130e6, 450e6, 590e6, 560e6]):
        limit.note_speed(speed, 1 + limit.slots, now)
    assert limit.slots == 17


def test_the_limit_rises_also_when_most_connections_need_no_slot():
    limit = SlotLimit(MOST_SLOTS)
    play(limit, 1000, seconds=10, without_slot=DOWNLOADS_AT_ONCE)
    assert limit.slots == MOST_SLOTS


@pytest.mark.parametrize(
    ("refusal_times", "slots"),
    [([10], 64), ([10, 10.1, 10.9], 64), ([10, 11, 12], 16), (range(10, 30), 1)],
)
def test_each_burst_of_refusals_halves_the_limit(refusal_times, slots):
    limit = SlotLimit(MOST_SLOTS)
    play(limit, 1000, seconds=10)
    for now in refusal_times:
        limit.note_slow_down(now)
    assert limit.slots == slots


@pytest.mark.parametrize(("seconds", "slots"), [(4, 4), (10, MOST_SLOTS)])
def test_the_limit_rises_again_only_after_a_calm(seconds, slots):
    limit = SlotLimit(MOST_SLOTS)
    limit.note_slow_down(0)
    play(limit, 1000, seconds)
    assert limit.slots == slots


@pytest.mark.parametrize(("memory", "slots"), [(64 * MIB, FIRST_SLOTS), (512 * MIB, 32), (2048 * GIB, MOST_SLOTS)])
def test_a_small_instance_gets_few_slots(memory, slots):
    assert most_slots_for(memory) == slots


@pytest.mark.parametrize(("size", "part_bytes"), [(1, 8 * MIB), (2 * GIB - 1, 8 * MIB), (2 * GIB, 16 * MIB)])
def test_only_a_huge_object_has_long_parts(size, part_bytes):
    assert object_download.part_bytes_for(size) == part_bytes


def test_long_parts_follow_on_from_the_short_first_one(aws, connection, monkeypatch):
    monkeypatch.setattr(object_download, "PART_BYTES", 3)
    monkeypatch.setattr(object_download, "LONG_PART_BYTES", 7)
    content = bytes(range(256)) * 4
    aws.s3.put("b", "k", content)

    arrived, _ = download.download_small(connection, "s3://b/k", len(content), Deadline(120))

    assert arrived == content
    assert "bytes=3-9" in [call.params.get("Range") for call in aws.calls]


def is_first_part(call):
    return call.params["Range"].startswith("bytes=0-")


@pytest.fixture
def later_parts(aws, connection, monkeypatch):
    """The fault that hangs all but the first part of an object, and so counts the connections that ask for them."""
    monkeypatch.setattr(object_download, "PART_BYTES", 1000)
    monkeypatch.setattr(http, "READ_SECONDS", 3600)  # A read that hangs is then never given up.
    aws.s3.put("b", "k", bytes(200_000))
    return aws.inject(Fault("hang", "s3", "GetObject", when=lambda call: not is_first_part(call)))


@contextlib.contextmanager
def downloading(connection):
    deadline = Deadline(120)
    with tempfile.TemporaryFile() as file, ThreadPoolExecutor(1) as pool:
        pool.submit(download.download, connection, "s3://b/k", file.fileno(), deadline)
        try:
            yield
        finally:
            deadline.cancel(Stopped("timeout", "the test is over"))


def assert_settles_at(fault, count):
    until(lambda: fault.hits >= count)
    allow(0.3, lambda: fault.hits > count)
    assert fault.hits == count


def test_a_download_widens_as_far_as_the_memory_allows(aws, connection, later_parts, monkeypatch):
    small_instance = {"SC_PHYS_PAGES": 512, "SC_PAGE_SIZE": MIB}
    with monkeypatch.context() as patch:
        patch.setattr(os, "sysconf", small_instance.get)
        slots = traffic.Slots()
    monkeypatch.setattr(traffic, "SLOTS", slots)

    # Each byte of the first part is a sample, and each sample counts as a gain.
    aws.inject(Fault("drip_body", "s3", "GetObject", delay=0.06, when=is_first_part))
    monkeypatch.setattr(object_download, "BLOCK_BYTES", 1)
    for name in ("WORTHWHILE_GAIN", "SAMPLE_SECONDS", "SAMPLE_BYTES_FOR_A_SLOT"):
        monkeypatch.setattr(slot_limit, name, 0)
    monkeypatch.setattr(slot_limit, "CLIMB", 1e6)

    with downloading(connection):
        assert_settles_at(later_parts, 32)


def test_a_download_that_gains_no_speed_does_not_widen(connection, later_parts):
    with downloading(connection):
        assert_settles_at(later_parts, 1 + FIRST_SLOTS)


def test_a_download_narrows_when_s3_says_to_slow_down(aws, connection, later_parts, monkeypatch):
    monkeypatch.setattr(slot_limit, "CALM_SECONDS", math.inf)
    aws.inject(Fault("throttle", "s3", "GetObject", times=1, when=is_first_part))
    with downloading(connection):
        assert_settles_at(later_parts, 1 + FIRST_SLOTS // 2)


def test_the_objects_of_a_prefix_take_slots_too(host, aws):
    keys_asked_for = set()
    may_answer = threading.Event()

    def hold_each_object(call, _moment):
        if call.action == "GetObject":
            keys_asked_for.add(call.params["Key"])
            may_answer.wait(120)

    contents = {str(number): str(number).encode() for number in range(40)}
    for name, content in contents.items():
        aws.s3.put("b", f"p/{name}", content)
    aws.on_call = hold_each_object
    runner = host.start("steps: [{fetch: 's3://b/p/', to: WORK/}]")

    until(lambda: len(keys_asked_for) >= DOWNLOADS_AT_ONCE + FIRST_SLOTS)
    may_answer.set()

    assert runner.wait() == 0
    assert {path.name: path.read_bytes() for path in host.work.iterdir()} == contents


def test_a_connection_holds_only_a_little_of_its_part_in_memory(aws, connection):
    aws.s3.put("b", "k", bytes(4 * object_download.PART_BYTES))
    connection.call("s3", "head_object", Deadline(60), Bucket="b", Key="k")  # This loads the client.

    with tempfile.TemporaryFile() as file:
        tracemalloc.start()
        try:
            download.download(connection, "s3://b/k", file.fileno(), Deadline(60), hashed=True)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()

    assert peak < 2 * object_download.PART_BYTES  # The object is four parts.


@pytest.fixture
def secure(aws, tls, monkeypatch):
    aws.s3.put("b", "k", b"content")
    with Relay(aws.port, tls) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        yield relay


def get_object(connection, key="k"):
    return connection.call("s3", "get_object", Deadline(60), Bucket="b", Key=key)["Body"]


def test_the_trusted_certificates_are_read_once_for_many_connections(connection, secure, monkeypatch):
    readings = []
    read_bundle = ssl.SSLContext.load_verify_locations

    def counted_read(*arguments):
        readings.append(arguments)
        read_bundle(*arguments)

    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", counted_read)

    bodies = [get_object(connection) for _ in range(3)]  # A body that is unread keeps its connection.

    assert [body.read() for body in bodies] == [b"content"] * 3
    assert secure.connections == 3
    assert len(readings) == 1


def test_a_certificate_that_a_step_adds_to_the_bundle_is_trusted(connection, secure, tmp_path):
    bundle = tmp_path / "ca.pem"
    issuer = bundle.read_bytes()
    stranger = trustme.CA().cert_pem.bytes()
    bundle.write_bytes(stranger)
    with pytest.raises(AgentError, match="certificate"):
        get_object(connection)

    bundle.write_bytes(stranger + issuer)

    assert get_object(connection).read() == b"content"


def test_a_bundle_that_the_config_names_takes_the_place_of_the_first(connection, secure, tmp_path, monkeypatch):
    assert get_object(connection).read() == b"content"
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")

    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "other.pem"))

    with pytest.raises(AgentError, match="certificate"):
        get_object(connection)


def test_a_missing_bundle_is_named_as_the_cause(connection, secure, tmp_path):
    (tmp_path / "ca.pem").unlink()
    with pytest.raises(AgentError, match="the CA bundle does not exist"):
        get_object(connection)


def test_a_trusted_certificate_for_another_name_is_refused(connection, secure, tls, tmp_path):
    authority = trustme.CA()
    authority.issue_cert("other.example").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with pytest.raises(AgentError, match="match"):
        get_object(connection)


@pytest.mark.parametrize("key", ["a/../k", "/a//b", "a b+%2F?#~\N{SNOWMAN}"])
def test_a_key_is_only_text_over_tls(aws, connection, secure, key):
    aws.s3.put("b", key, b"odd")
    assert get_object(connection, key).read() == b"odd"


def test_a_range_that_breaks_over_tls_is_resumed(aws, connection, secure):
    aws.inject(Fault("short_body", "s3", "GetObject", times=1))
    arrived, _ = download.download_small(connection, "s3://b/k", 100, Deadline(60))
    assert arrived == b"content"


def test_a_download_over_tls_goes_through_the_proxy(aws, connection, secure, monkeypatch):
    with Relay(aws.port, proxy=True) as proxy:
        monkeypatch.setenv("https_proxy", proxy.url)
        assert get_object(connection).read() == b"content"
        assert proxy.connections == 1


def test_a_download_over_tls_is_screened_before_it_is_sent(connection, secure, monkeypatch):
    def refuse(_url):
        raise AgentError("aws_error", "screened")

    monkeypatch.setattr(http, "SCREENS", {refuse})
    with pytest.raises(AgentError, match="screened"):
        get_object(connection)
    assert secure.connections == 0


def test_not_all_connections_of_a_wide_download_stay_open(connection, secure):
    width = MOST_IDLE_CONNECTIONS + 3
    for _ in range(2):
        bodies = [get_object(connection) for _ in range(width)]
        assert [body.read() for body in bodies] == [b"content"] * width

    assert secure.connections == width + 3
