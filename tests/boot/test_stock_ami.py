"""cloud-init/stock-ami.sh, with its three values filled in, on a Debian that has no agent."""

import hashlib
import io
import re
import ssl
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme

from .harness.overlay import overlay
from .harness.verdicts import assert_success
from .harness.wheels import CHECKOUT

# It records its arguments, and copies a file as `aws s3 cp` would.
AWS_CLI = '#!/bin/sh\necho "$*" >>/root/aws-calls\nfor last; do :; done\ncp /root/object "$last"\n'


@pytest.fixture
def root(debian):
    with overlay([debian.root()]) as directory:
        yield directory


class Downloads(BaseHTTPRequestHandler):
    def do_GET(self):
        status, body = self.server.replies.pop(0)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def web(machine):
    """An HTTPS server that the guest trusts. It gives each of its `replies` once."""
    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    machine.write("/etc/ssl/certs/ca-certificates.crt", authority.cert_pem.bytes())
    with HTTPServer(("127.0.0.1", 0), Downloads) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.url = f"https://127.0.0.1:{server.server_port}/wheelhouse.tar.gz"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def packed(wheelhouse):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=0) as tar:
        tar.add(wheelhouse, "wheelhouse")
    return archive.getvalue()


def userdata(url, pinned, on_failure="poweroff"):
    script = (CHECKOUT / "cloud-init/stock-ami.sh").read_text()
    values = {"wheelhouse": url, "sha256": hashlib.sha256(pinned).hexdigest(), "config": "s3://boot/web.yaml"}
    values["on_failure"] = on_failure
    for name, value in values.items():
        script, count = re.subn(rf"^{name}=\S+", f"{name}={value}", script, flags=re.M)
        assert count == 1, name
    return script


@pytest.fixture
def archive(images):
    """Name it before `machine`, which takes away the network that the build needs."""
    return packed(images.wheelhouse)


def test_it_outlasts_a_failed_download_then_installs_and_runs(archive, machine, aws, web):
    web.replies = [(503, b""), (200, archive)]
    config = '{steps: [{file: /etc/motd, content: "{{ instance.id }}"}], on_terminate: [{run: "true"}]}'
    aws.s3.put("boot", "web.yaml", config.encode())

    machine.boot(userdata(web.url, archive))

    machine.wait_for_cloud_init()
    assert machine.unit("cloud-final") == "active"
    # The watcher's unit did not exist when this boot began.
    machine.wait_until(lambda: machine.unit("bootstrap-agent.service") == "active", "the watcher")
    machine.run("systemctl stop bootstrap-agent.service")
    assert_success(machine, aws)
    assert machine.read("/etc/motd") == aws.instance.id


def test_a_wrong_digest_powers_the_instance_off_and_the_next_start_tries_again(machine, web):
    web.replies = [(200, b"an archive")] * 2

    for tries_left in (1, 0):
        machine.boot(userdata(web.url, b"another archive"))
        machine.wait_until_off()
        assert len(web.replies) == tries_left

    assert "did NOT match" in machine.on_disk("/var/log/cloud-init-output.log").read_text()


def test_a_wrong_digest_a_dead_server_or_a_failed_install_runs_nothing(machine, aws, web, tmp_path):
    (tmp_path / "wheelhouse").mkdir()
    (tmp_path / "wheelhouse/install.sh").write_text("touch /root/installer-ran; exit 7\n")
    archive = packed(tmp_path / "wheelhouse")
    web.replies = [(200, archive), *[(503, b"")] * 5]
    machine.write("/usr/local/bin/bootstrap-agent", "#!/bin/sh\ntouch /root/agent-ran\n", 0o755)
    machine.write("/root/from-https", userdata(web.url, archive, "keep"))
    machine.write("/root/from-s3", userdata("s3://boot/wheelhouse.tar.gz", archive, "keep"))
    machine.write("/root/object", archive)
    machine.write("/root/bin/aws", AWS_CLI, 0o755)
    machine.write("/root/bin/sleep", "#!/bin/sh\n", 0o755)

    machine.boot(userdata(web.url, b"another archive", "keep"))

    machine.wait_for_cloud_init()
    assert "status: error" in machine.run("cloud-init status", check=False).stdout
    assert "did NOT match" in machine.read("/var/log/cloud-init-output.log")

    dead = machine.run("PATH=/root/bin:$PATH sh /root/from-https", check=False)

    assert dead.returncode == 1
    assert web.replies == []
    assert "cannot download the wheelhouse\n" in dead.stderr
    assert not machine.exists("/root/installer-ran")

    from_s3 = machine.run("PATH=/root/bin:$PATH sh /root/from-s3", check=False)

    assert from_s3.returncode == 7
    assert machine.exists("/root/installer-ran")
    assert machine.read("/root/aws-calls").startswith("s3 cp --only-show-errors s3://boot/wheelhouse.tar.gz /")
    assert not machine.exists("/root/agent-ran")
    assert aws.calls == []
