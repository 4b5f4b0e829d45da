"""What the tests of cfn-init share."""

import contextlib
import io
import json
import stat
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness.cfn import INIT

from agent.cfn.metadata import parse
from agent.cfn.translate import Translation
from agent.config.loader import Document
from agent.steps.options import options_of


def init_steps(host):
    return {step["name"]: step for step in host.published()["phases"]["cfn_init"]["steps"]}


def plan_of(init):
    document = Document("metadata.json", json.dumps({INIT: init}))
    return Translation(parse(document)).plan(["default"])


def action_of(config):
    """Return the one step that a config has, ready to be applied in this process."""
    [step] = plan_of({"config": config}).sections["steps"]
    options = options_of(step.action)
    values = {name: options[name].type.convert(value) for name, value in step.options.items()}
    return step.action(**values)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def tar_of(modes):
    """Return an archive with a file for each name. It has that mode, and belongs to user 4321."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:bz2") as tar:
        for name, mode in modes.items():
            member = tarfile.TarInfo(name)
            member.mode = mode
            member.size = len(name)
            member.uid = 4321
            tar.addfile(member, io.BytesIO(name.encode()))
    return archive.getvalue()


class _ProxyHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.authorizations[self.path] = self.headers["Authorization"]

        replies = self.server.pages[self.path]
        status, body, headers = replies[0]
        if len(replies) > 1:
            del replies[0]

        self.send_response(status)
        self.send_header("Content-Length", len(body))
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def proxy_server():
    """Run a proxy on loopback that answers for every host itself.

    Its `pages` give each URL a list of (status, body, headers). They are sent in turn, and the last is repeated.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _ProxyHandler) as server:
        server.pages = {}
        server.authorizations = {}
        server.env = {"http_proxy": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
