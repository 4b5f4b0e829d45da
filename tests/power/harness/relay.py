"""Runs in the guest, as `relay.py PORT...`: offers the simulated AWS on loopback, and runs commands."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import threading
import uuid

from link import Link
from systemd.daemon import notify

SERIAL_PORT = "/dev/virtio-ports/relay"


def accept(link: Link, listener: socket.socket) -> None:
    while True:
        link.carry(uuid.uuid4().hex, listener.accept()[0], port=listener.getsockname()[1])


def execute(link: Link, identifier: str, argv: list[str]) -> None:
    result = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    link.send("result", id=identifier, result=[result.returncode, result.stdout, result.stderr])


def main() -> None:
    serial = os.open(SERIAL_PORT, os.O_RDWR)
    link = Link(os.fdopen(serial, "rb"), os.fdopen(os.dup(serial), "wb"))
    for port in sys.argv[1:]:
        listener = socket.create_server(("127.0.0.1", int(port)))
        threading.Thread(target=accept, args=(link, listener), daemon=True).start()
    notify("READY=1")
    link.send("booted")
    for message in link.messages():
        threading.Thread(target=execute, args=(link, message["id"], message["argv"]), daemon=True).start()


if __name__ == "__main__":
    main()
