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

SMALL_BODY = 64 * 1024


@dataclass
class HttpRequest:
    method: str
    path: str  # this and the query are as they were sent, still percent-encoded
    query: str
    headers: dict[str, str]  # names in lower case
    body: bytes
    client_left: Callable[[], bool]


@dataclass
class Reply:
    status: int = 200
    body: bytes | BinaryIO = b""  # a file is closed by the server
    headers: dict[str, str] = field(default_factory=dict)
    span: range | None = None  # the part of the body to send; a file needs one
    bytes_per_second: float | None = None
    delivery: Literal["whole", "short", "reset", "hang", "drip", "drip_body"] = "whole"
    drip_seconds: float = 1.0  # between bytes


def read_chunks(stream: BufferedIOBase) -> tuple[bytes, dict[str, str]]:
    """Return the content and the trailers. HTTP's chunks and S3's aws-chunked are framed alike."""
    parts = []
    while size := int(stream.readline().split(b";")[0], 16):
        parts.append(stream.read(size))
        stream.readline()
    trailers = {}
    while line := stream.readline().strip():
        name, _, value = line.decode().partition(":")
        trailers[name.lower()] = value.strip()
    return b"".join(parts), trailers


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
        for own in (self._listener, self._wake, self._woken):
            own.close()
        for connection in self._connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            selector.register(self._woken, selectors.EVENT_READ)
            while selector.select() and not self.stopping.is_set():
                with suppress(OSError):
                    connection, address = self._listener.accept()
                    self._connections.add(connection)
                    threading.Thread(target=self._serve, args=(connection, address), daemon=True).start()

    def _serve(self, connection: socket.socket, address: Any) -> None:
        # Clients are killed in mid-request on purpose: a broken socket or half a chunk is no news.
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

    def _exchange(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        if "chunked" in headers.get("transfer-encoding", ""):
            body, _ = read_chunks(self.rfile)
        else:
            length = int(headers.get("content-length", 0))
            body = self.rfile.read(length)
            if len(body) < length:
                raise ConnectionError("the request was cut short")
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
            return not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def _deliver(self, reply: Reply) -> None:
        if reply.delivery != "whole":
            self.close_connection = True
        if reply.delivery == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif reply.delivery == "hang":
            while self.connection.recv(4096):
                pass
        else:
            self._send(reply)

    def _send(self, reply: Reply) -> None:
        body, span, rate = reply.body, reply.span, reply.bytes_per_second
        if span is None:
            assert isinstance(body, bytes)
            span = range(len(body))
        headers = {"Date": formatdate(usegmt=True), "Content-Length": str(len(span)), **reply.headers}
        lines = [f"HTTP/1.1 {reply.status} {HTTPStatus(reply.status).phrase}"]
        head = "\r\n".join([*lines, *(f"{k}: {v}" for k, v in headers.items()), "", ""]).encode()
        if self.command == "HEAD":
            span = span[:0]
        elif reply.delivery == "short":
            span = span[: len(span) // 2]
        if reply.delivery == "drip":
            for byte in head:
                self.connection.sendall(bytes([byte]))
                if self.server.stopping.wait(reply.drip_seconds):
                    return
            head = b""
        elif reply.delivery == "drip_body":
            self.connection.sendall(head)
            head = b""
        if reply.delivery in ("drip", "drip_body"):
            rate = 1 / reply.drip_seconds

        # A paced body goes in slices of 10 ms, each held until the time by which it would have arrived.
        began, step = time.monotonic(), max(1, int(rate / 100) if rate else len(span))
        for sent in range(0, len(span), step):
            part = span[sent : sent + step]
            if rate and self.server.stopping.wait(began + (sent + len(part)) / rate - time.monotonic()):
                return
            self._write(head, body, part)
            head = b""
        self.connection.sendall(head)

    def _write(self, head: bytes, body: bytes | BinaryIO, part: range) -> None:
        if len(part) > SMALL_BODY:
            self.connection.sendall(head)
            if isinstance(body, bytes):
                self.connection.sendall(memoryview(body)[part.start : part.stop])
            elif self.connection.sendfile(body, part.start, len(part)) < len(part):
                raise ConnectionError("the file shrank while it was being sent")
        elif isinstance(body, bytes):
            self.connection.sendall(head + body[part.start : part.stop])
        else:
            body.seek(part.start)
            self.connection.sendall(head + body.read(len(part)))
