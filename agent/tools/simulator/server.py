"""HTTP/1.1 with keep-alive, and the ways in which a connection can go wrong."""

from __future__ import annotations

import selectors
import socket
import struct
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import formatdate
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from io import BufferedIOBase
from typing import Any, BinaryIO, Callable, Literal

# A body of up to this size is sent in one write with the headers.
SMALL_BODY = 64 * 1024
_SLICES_PER_SECOND = 100
# With this value for SO_LINGER, closing a socket resets the connection.
_LINGER_FOR_NO_TIME = struct.pack("ii", 1, 0)


@dataclass
class HttpRequest:
    method: str
    path: str  # The path and the query are as they were sent, still percent-encoded.
    query: str
    headers: dict[str, str]  # The names are in lower case.
    body: bytes
    client_left: Callable[[], bool]


@dataclass
class Reply:
    status: int = 200
    body: bytes | BinaryIO = b""  # The server closes a file once it is sent.
    headers: dict[str, str] = field(default_factory=dict)
    span: range | None = None  # This is the part of the body to send. A file needs one.
    bytes_per_second: float | None = None
    delivery: Literal["whole", "short", "reset", "hang", "drip", "drip_body"] = "whole"
    drip_seconds: float = 1.0  # This is the time between two bytes.


def read_chunks(stream: BufferedIOBase) -> tuple[bytes, dict[str, str]]:
    """Return the content and the trailers. HTTP's chunks and S3's aws-chunked are framed alike."""
    parts = []
    while size := _read_chunk_size(stream):
        parts.append(stream.read(size))
        stream.readline()
    trailers = {}
    while line := stream.readline().strip():
        name, _, value = line.decode().partition(":")
        trailers[name.lower()] = value.strip()
    return b"".join(parts), trailers


def _read_chunk_size(stream: BufferedIOBase) -> int:
    digits, _, _ = stream.readline().partition(b";")
    return int(digits, 16)


class Server:
    def __init__(self, host: str, port: int, answer: Callable[[HttpRequest], Reply]) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, port), family=family, backlog=1024)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self.answer = answer
        self.stopping = threading.Event()
        self._connections: set[socket.socket] = set()
        # Closing a listener does not wake a blocked accept(), and polling would slow every shutdown.
        self._wake, self._woken = socket.socketpair()
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self.stopping.set()
        self._wake.send(b"x")
        self._thread.join()
        self._listener.close()
        self._wake.close()
        self._woken.close()
        for connection in self._connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            selector.register(self._woken, selectors.EVENT_READ)
            while True:
                selector.select()
                if self.stopping.is_set():
                    return
                with suppress(OSError):
                    connection, address = self._listener.accept()
                    self._connections.add(connection)
                    threading.Thread(target=self._serve, args=(connection, address), daemon=True).start()

    def _serve(self, connection: socket.socket, address: Any) -> None:
        # Clients are killed in mid-request on purpose, so a broken socket or half a chunk is not an error.
        with connection, suppress(OSError, ValueError):
            connection.setblocking(True)
            _Connection(connection, address, self)  # type: ignore[arg-type]
        self._connections.discard(connection)


class _Connection(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server  # type: ignore[assignment]

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _read_body(self, headers: dict[str, str]) -> bytes:
        if "chunked" in headers.get("transfer-encoding", ""):
            body, _ = read_chunks(self.rfile)
            return body

        length = int(headers.get("content-length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionError("the request was cut short")
        return body

    def _exchange(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self._read_body(headers)
        path, _, query = self.path.partition("?")
        reply = self.server.answer(HttpRequest(self.command, path, query, headers, body, self._client_left))
        try:
            self._deliver(reply)
        finally:
            if not isinstance(reply.body, bytes):
                reply.body.close()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _exchange

    def _client_left(self) -> bool:
        try:
            next_byte = self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        except OSError:
            return True
        return not next_byte

    def _deliver(self, reply: Reply) -> None:
        if reply.delivery != "whole":
            self.close_connection = True
        if reply.delivery == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER_FOR_NO_TIME)
        elif reply.delivery == "hang":
            # Say nothing until the client gives up.
            while self.connection.recv(4096):
                pass
        else:
            self._send(reply)

    def _send(self, reply: Reply) -> None:
        span = reply.span
        if span is None:
            assert isinstance(reply.body, bytes)
            span = range(len(reply.body))

        head = _format_head(reply, content_length=len(span))
        if self.command == "HEAD":
            span = span[:0]
        elif reply.delivery == "short":
            span = span[: len(span) // 2]

        if reply.delivery == "drip":
            self._drip(head, reply.drip_seconds)
            self._write_paced(b"", reply.body, span, 1 / reply.drip_seconds)
        elif reply.delivery == "drip_body":
            self.connection.sendall(head)
            self._write_paced(b"", reply.body, span, 1 / reply.drip_seconds)
        elif reply.bytes_per_second and span:
            self._write_paced(head, reply.body, span, reply.bytes_per_second)
        else:
            self._write(head, reply.body, span)

    def _drip(self, data: bytes, seconds_per_byte: float) -> None:
        for byte in data:
            self.connection.sendall(bytes([byte]))
            self._pause(seconds_per_byte)

    def _write_paced(self, head: bytes, body: bytes | BinaryIO, span: range, bytes_per_second: float) -> None:
        """Send the body in slices, each held until the time by which it would have arrived."""
        began = time.monotonic()
        slice_size = max(1, int(bytes_per_second / _SLICES_PER_SECOND))
        for sent in range(0, len(span), slice_size):
            part = span[sent : sent + slice_size]
            due = began + (sent + len(part)) / bytes_per_second
            self._pause(due - time.monotonic())
            self._write(head, body, part)
            head = b""

    def _pause(self, seconds: float) -> None:
        is_stopping = self.server.stopping.wait(seconds)
        if is_stopping:
            raise ConnectionError("the server is stopping")

    def _write(self, head: bytes, body: bytes | BinaryIO, part: range) -> None:
        if len(part) <= SMALL_BODY:
            self.connection.sendall(head + _read_part(body, part))
            return

        self.connection.sendall(head)
        if isinstance(body, bytes):
            self.connection.sendall(memoryview(body)[part.start : part.stop])
            return
        sent = self.connection.sendfile(body, part.start, len(part))
        if sent < len(part):
            raise ConnectionError("the file shrank while it was being sent")


def _format_head(reply: Reply, content_length: int) -> bytes:
    headers = {"Date": formatdate(usegmt=True), "Content-Length": str(content_length)}
    headers.update(reply.headers)
    head = f"HTTP/1.1 {reply.status} {HTTPStatus(reply.status).phrase}\r\n"
    for name, value in headers.items():
        head += f"{name}: {value}\r\n"
    return f"{head}\r\n".encode()


def _read_part(body: bytes | BinaryIO, part: range) -> bytes:
    if isinstance(body, bytes):
        return body[part.start : part.stop]
    body.seek(part.start)
    return body.read(len(part))
