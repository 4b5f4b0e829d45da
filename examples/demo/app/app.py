"""The demo's application: a pretend migration, and a server with a health check."""

import json
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import TCPServer

settings = json.loads(Path("settings.json").read_text())


class Health(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/health" else 404)
        self.end_headers()


def migrate():
    # This is careless on purpose: the agent masks the password.
    print(f"connecting to postgres://app:{settings['db_password']}@db/{settings['stage']}", flush=True)
    if settings["db_password"] != "correct-horse":
        sys.exit("password authentication failed")
    print(f"{settings['instance']} brought the schema up to date")


def serve():
    server = TCPServer(("127.0.0.1", 0), Health)
    Path("port.new").write_text(str(server.server_address[1]))
    Path("port.new").replace("port")
    server.serve_forever()


commands = {"migrate": migrate, "serve": serve}
command = commands[sys.argv[1]]
command()
