"""Messages and TCP connections over one serial port. The host and the guest both run this module."""

from __future__ import annotations

import json
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO


class Link:
    def __init__(self, reader: BinaryIO, writer: BinaryIO) -> None:
        self._reader = reader
        self._writer = writer
        self._writing = threading.Lock()
        self._connections: dict[str, socket.socket] = {}

    def send(self, kind: str, **fields: object) -> None:
        # The first newline ends any message that a reboot cut short.
        line = f"\n{json.dumps({'kind': kind, **fields})}\n"
        with self._writing, suppress(OSError, ValueError):  # The other end has lost power.
            self._writer.write(line.encode())
            self._writer.flush()

    def messages(self) -> Iterator[dict[str, Any]]:
        """Serves the carried connections and yields every other message, until the port closes."""
        with suppress(ConnectionError):
            for line in self._reader:
                try:
                    message = json.loads(line)
                except ValueError:
                    continue
                if message["kind"] == "data":
                    self._deliver(message["id"], bytes.fromhex(message["data"]))
                else:
                    yield message
        for identifier in list(self._connections):
            self._deliver(identifier, b"")

    def carry(self, identifier: str, connection: socket.socket, **announcement: object) -> None:
        """Joins `connection` to the one with this identifier at the other end."""
        self._connections[identifier] = connection
        if announcement:
            self.send("connect", id=identifier, **announcement)
        threading.Thread(target=self._forward, args=(identifier, connection), daemon=True).start()

    def _forward(self, identifier: str, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            while data := connection.recv(65536):
                self.send("data", id=identifier, data=data.hex())
        del self._connections[identifier]
        self.send("data", id=identifier, data="")

    def _deliver(self, identifier: str, data: bytes) -> None:
        with suppress(KeyError, OSError):  # This end has closed it already.
            if data:
                self._connections[identifier].sendall(data)
            else:
                self._connections[identifier].shutdown(socket.SHUT_RDWR)
