"""Makes a Python process refuse every address but loopback."""

import _socket
import os
import sys


def _is_loopback(host):
    if host in (None, "", "localhost", "::1"):
        return True
    return host.startswith("127.") and host.replace(".", "").isdigit()


def _check(host):
    if isinstance(host, bytes):
        host = host.decode()
    if _is_loopback(host):
        return

    path = os.environ.get("TEST_REFUSED_ADDRESSES")
    if path:
        with open(path, "a") as file:
            file.write(f"{host}\n")
    raise ConnectionRefusedError(f"a test may not reach {host}")


def _audit(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        _check(arguments[0])
    elif event in ("socket.connect", "socket.sendto") and arguments[0].family != _socket.AF_UNIX:
        _check(arguments[1][0])


def install_for_good():
    sys.addaudithook(_audit)
