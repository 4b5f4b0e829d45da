"""What can stand between the agent and a server: TLS, and a proxy."""

import contextlib
import select
import socket
import socketserver
import threading


class Relay(socketserver.ThreadingTCPServer):
    """Passes bytes to a port on loopback. As a proxy, it passes them to the port that a CONNECT names."""

    daemon_threads = True

    def __init__(self, port, tls=None, proxy=False):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.tls, self.proxy, self.connections = port, tls, proxy, 0
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        relay, near = self.server, self.request
        relay.connections += 1
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if relay.tls:
                near = stack.enter_context(relay.tls.wrap_socket(near, server_side=True))
            port, head = relay.target, b""
            while relay.proxy and b"\r\n\r\n" not in head and (data := near.recv(65536)):
                head += data
            if head.startswith(b"CONNECT"):
                port, head = int(head.split()[1].rpartition(b":")[2]), b""
                near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            far = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            far.sendall(head.replace(f"http://127.0.0.1:{port}".encode(), b"", 1))
            while True:
                source = select.select([near, far], [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                (far if source is near else near).sendall(data)
