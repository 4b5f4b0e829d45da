"""Makes a Python process refuse every address but loopback."""

import _socket
import os


def _check(host):
    host = host.decode() if isinstance(host, bytes) else host
    if host not in (None, "", "localhost", "::1") and not (host.startswith("127.") and host.replace(".", "").isdigit()):
        if path := os.environ.get("TEST_REFUSED_ADDRESSES"):
            with open(path, "a") as file:
                file.write(f"{host}\n")
        raise ConnectionRefusedError(f"a test may not reach {host}")


def _audit(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        _check(arguments[0])
    elif event in ("socket.connect", "socket.sendto") and arguments[0].family != _socket.AF_UNIX:
        _check(arguments[1][0])


def install_for_good():
    import sys

    sys.addaudithook(_audit)
