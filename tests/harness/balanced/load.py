"""A few clients that each send one request after another, and keep every answer."""

import threading
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import NamedTuple

CLIENTS = ("/", "/", "/slow", "/slow")
PAUSE_SECONDS = 0.05
MOST_REQUESTS = 20_000  # This is for each client.


class Answer(NamedTuple):
    path: str
    status: int  # It is 0 if the connection failed.
    text: str


class Load:
    def __init__(self, port):
        self.answers = []
        self._port = port
        self._stopping = threading.Event()
        self._clients = [threading.Thread(target=self._send, args=(path,), daemon=True) for path in CLIENTS]

    def start(self):
        for client in self._clients:
            client.start()

    def stop(self):
        """Wait for the requests that are still open, so that they count too."""
        self._stopping.set()
        for client in self._clients:
            if client.is_alive():
                client.join()

    @property
    def failures(self):
        return [answer for answer in self.answers if answer.status != 200]

    def _send(self, path):
        for _ in range(MOST_REQUESTS):
            self.answers.append(self._get(path))
            if self._stopping.wait(PAUSE_SECONDS):
                return

    def _get(self, path):
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=600)) as connection:
            try:
                connection.request("GET", path)
                response = connection.getresponse()
                return Answer(path, response.status, response.read().decode())
            except (OSError, HTTPException) as error:
                return Answer(path, 0, repr(error))
