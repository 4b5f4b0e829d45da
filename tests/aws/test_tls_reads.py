"""A read over TLS takes all the records that have arrived. However the connection ends, none is lost or made up."""

import os
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent.aws import sockets
from agent.deadline import Deadline

CONTENT = os.urandom(40_000)  # It is three records, and fits in the kernel's buffers.
ROOM = 1 << 20


@pytest.fixture
def connect(tls):
    """Each call returns the two ends of a new connection: the agent's, and the server's."""
    trust = ssl.create_default_context(cafile=os.environ["AWS_CA_BUNDLE"])
    ends = []

    def connect():
        deadline = Deadline(60)
        with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
            accepted = pool.submit(lambda: tls.wrap_socket(listener.accept()[0], server_side=True))
            with sockets.within(deadline):
                plain = sockets.connect(*listener.getsockname(), deadline, 60)
                client = trust.wrap_socket(plain, server_hostname="127.0.0.1")
            server = accepted.result()
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ends.extend([client, server])
        return client, server

    yield connect
    for end in ends:
        end.close()


def read(client, size):
    """Read that much, as a buffered reader does: each time with room for far more."""
    arrived = b""
    buffer = bytearray(ROOM)
    while len(arrived) < size and (count := client.recv_into(buffer)):
        arrived += buffer[:count]
    return arrived


def test_a_read_does_not_wait_for_its_buffer_to_fill(connect):
    client, server = connect()
    for _ in range(3):
        server.sendall(CONTENT)
        assert read(client, len(CONTENT)) == CONTENT


def test_the_end_comes_after_all_that_was_sent(connect):
    client, server = connect()
    server.sendall(CONTENT)
    server.close()

    assert read(client, ROOM) == CONTENT


def test_damage_loses_nothing_that_came_before_it_and_does_not_pass_for_the_end(connect):
    client, server = connect()
    server.sendall(CONTENT)
    os.write(server.fileno(), b"this is no record of TLS")

    assert read(client, len(CONTENT)) == CONTENT
    with pytest.raises(ssl.SSLError):
        read(client, 1)


def test_a_connection_that_waits_holds_up_no_other(connect):
    silent_client, silent_server = connect()
    client, server = connect()
    with ThreadPoolExecutor(1) as pool:
        silent_server.sendall(CONTENT)
        waiting = pool.submit(read, silent_client, 2 * len(CONTENT))

        for _ in range(20):
            server.sendall(CONTENT)
            assert read(client, len(CONTENT)) == CONTENT

        silent_server.sendall(CONTENT)
        assert waiting.result() == 2 * CONTENT
