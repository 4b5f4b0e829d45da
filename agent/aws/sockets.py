"""Sockets that obey a Deadline.

A socket's own timeout bounds one read, so a server that sends a byte now and then can hold a call for ever, and
nothing can cancel it. These wait in short slices, and look at the deadline before each.
"""

from __future__ import annotations

import contextlib
import contextvars
import encodings.idna  # noqa: F401 (getaddrinfo would import it in the middle of a signal)
import errno
import ipaddress
import os
import queue
import select
import socket
import ssl
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, Callable

import urllib3.util.connection

from agent.deadline import POLL_SECONDS, Deadline

CONNECT_SECONDS = 4
KEEPALIVE_SECONDS = 10
DEAD_SECONDS = 30  # A connection is given up once the other end has acknowledged nothing for this long.
_RECORD_BYTES = 16 << 10  # TLS sends its data in records of at most this size.

# Python gives up the GIL for each record. Threads that decrypt side by side wake each other so often that it costs
# more than the decryption, so they take turns. No thread waits for the network while it holds this lock.
_decrypting = threading.Lock()

# boto3 and requests have no way to hand a deadline down, so it travels in this variable.
_current: contextvars.ContextVar[Deadline] = contextvars.ContextVar("deadline")


@contextlib.contextmanager
def within(deadline: Deadline) -> Iterator[None]:
    """A socket used inside this block keeps the deadline, so that it also bounds a body that is read later."""
    token = _current.set(deadline)
    try:
        yield
    finally:
        _current.reset(token)


def _raise_if_stopped(deadline: Deadline) -> None:
    if deadline.stopped():
        raise socket.timeout("timed out")


def _has_kernel_given_up(error: OSError) -> bool:
    return bool(error.errno)  # The end of a slice has no errno.


class _Socket(socket.socket):
    """A socket that checks its deadline while it waits.

    Under a deadline, the real timeout is one slice of POLL_SECONDS, and a call that times out is repeated.
    The timeout that the caller set still limits how long one call may go without sending or receiving anything.
    """

    _deadline: Deadline | None = None
    _longest_silence: float | None = None

    def settimeout(self, seconds: float | None) -> None:
        self._deadline = _current.get(self._deadline)
        self._longest_silence = seconds
        super().settimeout(POLL_SECONDS if self._deadline else seconds)

    def gettimeout(self) -> float | None:
        return self._longest_silence if self._deadline else super().gettimeout()

    def recv(self, *arguments: Any) -> Any:
        return self._in_slices(super().recv, *arguments)

    def recv_into(self, *arguments: Any) -> Any:
        return self._in_slices(super().recv_into, *arguments)

    def send(self, *arguments: Any) -> Any:
        return self._in_slices(super().send, *arguments)

    def sendall(self, data: Any, flags: int = 0) -> None:
        unsent = memoryview(data).cast("B")
        while unsent:
            count = self.send(unsent, flags)
            unsent = unsent[count:]

    def _in_slices(self, operation: Callable[..., Any], *arguments: Any) -> Any:
        if not self._deadline:
            return operation(*arguments)

        self._deadline = _current.get(self._deadline)
        began = time.monotonic()
        while True:
            _raise_if_stopped(self._deadline)
            try:
                return operation(*arguments)
            except socket.timeout as error:
                if _has_kernel_given_up(error) or self._is_silent_too_long(began):
                    raise

    def _is_silent_too_long(self, since: float) -> bool:
        if self._longest_silence is None:
            return False
        return time.monotonic() - since >= self._longest_silence


class _TlsSocket(_Socket, ssl.SSLSocket):
    # What came before an error may be a whole reply, so the error is kept for the next read.
    _late_error: OSError | None = None

    def recv_into(self, buffer: Any, *arguments: Any) -> Any:
        """A plain read gives one record. If there is room for more, this adds those that have arrived."""
        if self._late_error:
            raise self._late_error

        count = super().recv_into(buffer, *arguments)
        has_room = len(buffer) - count >= _RECORD_BYTES
        if count and has_room and not arguments:
            with _decrypting, self._not_waiting():
                count += self._read_arrived(memoryview(buffer)[count:])
        return count

    def _read_arrived(self, buffer: memoryview) -> int:
        read_record: Any = self.read  # Its stub does not know that, given a buffer, it returns a count.
        unfilled = buffer
        try:
            while unfilled:
                count = read_record(_RECORD_BYTES, unfilled)
                if not count:
                    break
                unfilled = unfilled[count:]
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass  # Nothing more has arrived.
        except OSError as error:
            self._late_error = error
        return len(buffer) - len(unfilled)

    @contextlib.contextmanager
    def _not_waiting(self) -> Iterator[None]:
        """This changes the real timeout, which our own `settimeout` would keep at one slice."""
        timeout = socket.socket.gettimeout(self)
        socket.socket.settimeout(self, 0)
        try:
            yield
        finally:
            socket.socket.settimeout(self, timeout)

    def do_handshake(self, block: bool = False) -> None:
        self._in_slices(super().do_handshake, block)


# This is set for every context, as urllib3 1.26 stops checking an https proxy's name when it is handed one of ours.
# A socket that is made outside `within` behaves as it always did.
ssl.SSLContext.sslsocket_class = _TlsSocket

_create_plain_connection = urllib3.util.connection.create_connection


def _create_connection(address: tuple[str, int], *arguments: Any, **options: Any) -> socket.socket:
    deadline = _current.get(None)
    if deadline is None:
        return _create_plain_connection(address, *arguments, **options)
    host, port = address
    return connect(host.strip("[]"), port, deadline, CONNECT_SECONDS)


# requests and botocore both get every socket from this function.
urllib3.util.connection.create_connection = _create_connection


def connect(host: str, port: int, deadline: Deadline, seconds: float) -> socket.socket:
    """Connect to the first of the host's addresses that answers. Each gets `seconds`."""
    failure = OSError(f"{host} has no address")
    for family, kind, protocol, _, address in _resolve(host, port, deadline):
        try:
            with contextlib.ExitStack() as unless_connected:
                connection = unless_connected.enter_context(_Socket(family, kind, protocol))
                _connect_to(connection, address, deadline.at_most(seconds))
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                _keep_alive(connection)
                with within(deadline):
                    connection.settimeout(seconds)
                unless_connected.pop_all()
                return connection
        except OSError as error:
            failure = error
    raise failure


def _keep_alive(connection: socket.socket) -> None:
    """A long lambda.Invoke is silent, and so is a connection that a new public address has cut. Probes tell which.

    They also keep a NAT gateway from forgetting the connection, which it does after 350 s.
    """
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEPALIVE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, DEAD_SECONDS * 1000)


def _connect_to(connection: socket.socket, address: Any, deadline: Deadline) -> None:
    _raise_if_stopped(deadline)
    connection.setblocking(False)
    status = connection.connect_ex(address)
    if status == errno.EINPROGRESS:
        writable = select.poll()
        writable.register(connection, select.POLLOUT)
        while not writable.poll(POLL_SECONDS * 1000):
            _raise_if_stopped(deadline)
        status = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    if status:
        raise OSError(status, os.strerror(status))


def _resolve(host: str, port: int, deadline: Deadline) -> Any:
    """The resolver cannot be interrupted, so it gets a thread. Without one, resolv.conf's timeouts are the bound."""
    _raise_if_stopped(deadline)
    if _is_ip_address(host):
        return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)

    answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def ask_resolver() -> None:
        try:
            answers.put(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        except Exception as error:
            answers.put(error)

    thread = threading.Thread(target=ask_resolver, daemon=True)
    with contextlib.suppress(RuntimeError):  # The machine may have no thread to spare.
        thread.start()
    if thread.ident is None:
        ask_resolver()

    while answers.empty():
        _raise_if_stopped(deadline)
        thread.join(POLL_SECONDS)
    answer = answers.get()
    if isinstance(answer, Exception):
        raise answer
    return answer


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
