"""A redirect keeps what requests would keep, and drops what it would drop."""

import base64
import http.server
import threading
from urllib.parse import parse_qs, quote, urlsplit

import pytest

from agent.aws.download import download_small
from agent.deadline import Deadline
from agent.errors import AgentError


class Handler(http.server.BaseHTTPRequestHandler):
    """With ?to=URL it redirects, and promises a body that never comes. Otherwise it tells what it was sent."""

    def do_GET(self):
        location = self._location()
        user = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        body = f"{self.path} {user or '-'} {self.headers.get('Cookie', '-')}".encode()
        if location:
            self.send_response(302)
            self.send_header("Location", location.encode().decode("latin-1"))
            self.send_header("Set-Cookie", "seen=1")
        else:
            self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if not location:
            self.wfile.write(body)

    def _location(self):
        if self.path == "/loop":
            return self.path
        query = parse_qs(urlsplit(self.path).query)
        return query.get("to", [""])[0]

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def port():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.parametrize(
    ("to", "arrives"),
    [
        ("/file", "/file me:opensesame seen=1"),
        ("http://127.0.0.1:PORT/file", "/file me:opensesame seen=1"),
        ("//127.0.0.1:PORT/file", "/file me:opensesame seen=1"),
        ("/né e", "/n%C3%A9%20e me:opensesame seen=1"),
        ("http://localhost:PORT/file", "/file - -"),
        ("http://you:yourword@localhost:PORT/file", "/file you:yourword -"),
    ],
)
def test_what_follows_a_redirect(connection, port, tmp_path, monkeypatch, to, arrives):
    (tmp_path / "netrc").write_text("default login stranger password unwanted")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    url = f"http://me:opensesame@127.0.0.1:{port}/latest?to={quote(to.replace('PORT', str(port)))}"
    content, _ = download_small(connection, url, 1000, Deadline(60))
    assert content.decode() == arrives


@pytest.mark.parametrize(
    ("path", "message"),
    [("loop", "redirects in a loop"), ("?to=file:///etc/hostname", "file://"), ("?to=http://[x/", "127.0.0.1")],
)
def test_a_redirect_that_leads_nowhere_is_refused_for_good(connection, port, path, message):
    with pytest.raises(AgentError) as caught:
        download_small(connection, f"http://127.0.0.1:{port}/{path}", 1000, Deadline(60))
    assert type(caught.value) is AgentError
    assert message in caught.value.message
