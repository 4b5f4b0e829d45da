"""The application on each instance. Like many, it drops its open requests when it is stopped.

Usage: server.py PORT RELEASE. The release "broken" answers 502 to everything.
Files in $WORK stand for time: it answers 503 while `cold` is there, and a slow request lasts while `hold` is there.
"""

import os
import sys
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socket import SO_REUSEPORT, SOL_SOCKET
from socketserver import TCPServer, ThreadingMixIn

PORT = int(sys.argv[1])
RELEASE = sys.argv[2]
WORK = Path(os.environ["WORK"])
SLOW_SECONDS = 0.3


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if RELEASE == "broken":
            self._answer(502)
        elif (WORK / "cold").exists():
            self._answer(503)
        else:
            if self.path == "/slow":
                self._take_time()
            self._answer(200)

    def log_message(self, *_):
        pass

    def _take_time(self):
        time.sleep(SLOW_SECONDS)
        while (WORK / "hold").exists():
            (WORK / "holding").touch()
            time.sleep(0.05)

    def _answer(self, status):
        body = f"{os.environ['NAME']} {RELEASE}".encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Server(ThreadingMixIn, TCPServer):
    request_queue_size = 128

    def server_bind(self):
        # The test keeps the port bound, so that no other program can take it once this one has stopped.
        self.socket.setsockopt(SOL_SOCKET, SO_REUSEPORT, 1)
        super().server_bind()


Server(("127.0.0.1", PORT), Handler).serve_forever()
