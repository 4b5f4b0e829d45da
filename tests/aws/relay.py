"""What can stand between the agent and a server: TLS, and a proxy."""

import contextlib
import math
import os
import select
import socket
import socketserver
import threading

BLOCK_BYTES = 65536


class Relay(socketserver.ThreadingTCPServer):
    """Passes bytes to a port on loopback. As a proxy, it passes them to the port that a CONNECT names.

    With `breaks_after`, each TLS connection ends in a damaged record once the server has sent that many bytes.
    """

    daemon_threads = True

    def __init__(self, port, tls=None, proxy=False, breaks_after=math.inf):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = port
        self.tls = tls
        self.proxy = proxy
        self.breaks_after = breaks_after
        self.connections = 0
        scheme = "https" if tls else "http"
        self.url = f"{scheme}://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        relay = self.server
        relay.connections += 1
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            client = self.request
            if relay.tls:
                client = stack.enter_context(relay.tls.wrap_socket(client, server_side=True))

            port = relay.target
            head = _read_head(client) if relay.proxy else b""
            if head.startswith(b"CONNECT"):
                address = head.split()[1]
                port = int(address.rpartition(b":")[2])
                head = b""
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")

            server = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            # A proxy is asked for a whole URL, and a server for only its path.
            server.sendall(head.replace(f"http://127.0.0.1:{port}".encode(), b"", 1))
            _copy_both_ways(client, server, relay.breaks_after)


def _read_head(client):
    head = b""
    while b"\r\n\r\n" not in head:
        data = client.recv(BLOCK_BYTES)
        if not data:
            break
        head += data
    return head


def _copy_both_ways(client, server, breaks_after):
    replied_bytes = 0
    while replied_bytes < breaks_after:
        readable, _, _ = select.select([client, server], [], [])
        source = readable[0]
        destination = server if source is client else client
        data = source.recv(BLOCK_BYTES)
        if not data:
            return
        destination.sendall(data)
        if source is server:
            replied_bytes += len(data)
    os.write(client.fileno(), b"this is no record of TLS")
