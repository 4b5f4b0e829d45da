"""The `fetch` kind: S3, the web, archives, and downloads that start early."""

import contextlib
import gzip
import hashlib
import http.server
import io
import os
import random
import ssl
import tempfile
import threading
import warnings
from pathlib import Path

import pytest
import trustme
from harness import until
from harness.archives import tar, zipped
from hypothesis import given
from hypothesis import strategies as st

from agent.deadline import Deadline
from agent.errors import AgentError
from agent.provision.archives import extract
from agent.provision.tree import staged_tree
from agent.tools.simulator import Fault

LARGE = random.Random(1).randbytes(1 << 20) * 19 + b"tail"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def staged_sizes(host):
    try:
        return [path.stat().st_size for path in host.state.glob("staging/*/*")]
    except FileNotFoundError:  # a download that failed has just removed its file
        return None


def gets(aws, key):
    return [call for call in aws.calls if call.action == "GetObject" and call.params["Key"] == key]


def boot(host, config, **options):
    """The steps of a run that must succeed."""
    result = host.run(config, **options)
    assert result.code == 0, result.output
    return host.published()["steps"]


def each_fails(host, cases, config, **options):
    """The cases run after the config's own steps, which are returned."""
    failing = [{**step, "ignore_errors": True} for step, _ in cases]
    steps = boot(host, {**config, "steps": [*config["steps"], *failing]}, **options)
    for step, (_, expected) in zip(steps[-len(cases) :], cases):
        assert expected in f"{step['reason']['message']} {step['reason']['hint']}", step
    return steps[: -len(cases)]


def test_objects_prefixes_and_archives_arrive_and_a_second_run_changes_nothing(host, aws):
    app = [("app/bin/run", b"#!/bin/sh\n", 0o4777), ("app/python", "-> /usr/bin/python3"), ("app/né", b"x")]
    objects = {
        "a b": b"space",
        "a+b": b"plus",
        "a%20b?x": b"odd",
        "empty": b"",
        "large": LARGE,
        "app.zip": zipped(*app),
        "app.txz": tar(*app, ("app/hard", "=> app/né"), compression="xz"),
        "conf/": b"",
        "conf/a": b"{{ instance.region }}\r\n{# note #}",
        "conf/deep/b?versionId=1": b"b",
        "confetti": b"no",
    }
    for key, data in objects.items():
        aws.s3.put("b", key, data)
    aws.s3.put("far", "zipped.gz", gzip.compress(b"stored", mtime=0), content_encoding="gzip")
    aws.s3.regions["far"], aws.s3.page_size = "eu-west-1", 2
    config = {
        "steps": [
            *({"fetch": f"s3://b/{key}", "to": "WORK/files/"} for key in ("a b", "a+b", "a%20b?x", "empty")),
            {"fetch": "s3://b/large", "to": "WORK/large", "sha256": sha256(LARGE).upper(), "mode": "0600"},
            {"fetch": "s3://far/zipped.gz", "to": "WORK/zipped.gz"},
            {"fetch": "s3://b/app.zip", "to": "WORK/zip", "extract": True, "strip": 1},
            {"fetch": "s3://b/app.txz", "to": "WORK/tar", "extract": True, "strip": 1},
            {"name": "edited", "fetch": "s3://b/app.txz", "to": "WORK/edited", "extract": True, "strip": 1},
            {"fetch": "s3://b/conf/", "to": "WORK/conf", "template": True},
        ]
    }

    assert all(step["changed"] for step in boot(host, config))

    work = host.work
    assert {p.name: p.read_bytes() for p in (work / "files").iterdir()} == dict(list(objects.items())[:4])
    assert ((work / "large").read_bytes() == LARGE, (work / "large").stat().st_mode & 0o777) == (True, 0o600)
    assert [call.params["Range"] for call in gets(aws, "large")].count(f"bytes={16 << 20}-{len(LARGE) - 1}") == 1
    assert gzip.decompress((work / "zipped.gz").read_bytes()) == b"stored"
    for folder in (work / "zip", work / "tar"):
        assert ((folder / "bin/run").stat().st_mode & 0o7777, os.readlink(folder / "python")) == (
            0o755,
            "/usr/bin/python3",
        )
        assert (folder / "né").read_bytes() == b"x"
    assert (work / "tar/hard").samefile(work / "tar/né")
    assert {p.name: p.read_bytes() for p in (work / "conf").rglob("*") if p.is_file()} == {
        "a": b"us-east-1\r\n",
        "b?versionId=1": b"b",
    }

    (work / "edited/bin/run").write_text("edited")
    (work / "edited/bin/mine").touch()
    assert [name for name, step in host.succeed(config, "--again").items() if step["changed"]] == ["edited"]
    assert ((work / "edited/bin/run").read_text(), (work / "edited/bin/mine").exists()) == ("#!/bin/sh\n", True)
    assert [*work.rglob(".*"), *host.state.glob("staging/*/*")] == []


def test_a_failed_fetch_says_why_and_leaves_what_was_there(host, aws):
    (host.work / "outside").mkdir()
    (host.work / "to").mkdir()
    (host.work / "to/file").write_text("old")
    (host.work / "to/link").symlink_to("../outside")
    whole = tar(("file", b"new"), ("other", random.Random(1).randbytes(5000)), compression="")
    archives = {
        "parent": (tar(("file", b"new"), ("../outside/x", b"x")), "outside the target"),
        "absolute": (zipped(("file", b"new"), (f"{host.work}/outside/x", b"x")), "outside the target"),
        "own link": (tar(("l", "-> ../outside"), ("l/x", b"x")), "through a link"),
        "old link": (tar(("file", b"new"), ("link/x", b"x")), "is a link"),
        "hard link": (tar(("h", "=> ../outside/x")), "outside the target"),
        "cut at a header": (whole[:1024], "cut short"),
        "cut gzip": (gzip.compress(whole)[:-6], "cannot unpack"),
        "not one": (b"<html>" * 200, "cannot unpack"),
    }
    for key, (data, _) in archives.items():
        aws.s3.put("b", key, data)
    aws.s3.put("b", "prefix/../../outside/x", b"x")
    aws.s3.create("unlisted")
    listing = {"Effect": "Deny", "Action": "s3:ListBucket", "Resource": "arn:aws:s3:::unlisted"}
    aws.policy = {"Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}, listing]}
    [optional] = each_fails(
        host,
        [
            *(({"fetch": f"s3://b/{k}", "to": "WORK/to", "extract": True}, said) for k, (_, said) in archives.items()),
            ({"fetch": "s3://b/prefix/", "to": "WORK/to"}, "outside the target"),
            ({"fetch": "s3://b/nothing/", "to": "WORK/to"}, "there is nothing under"),
            ({"fetch": "s3://b/parent", "to": "WORK/to/file", "sha256": "0" * 64}, sha256(archives["parent"][0])),
            ({"fetch": "s3://b/absent", "to": "WORK/to/file"}, "s3://b/absent: NoSuchKey"),
            ({"fetch": "s3://typo/k", "to": "WORK/to/file", "optional": True}, "NoSuchBucket"),
            ({"fetch": "s3://unlisted/k", "to": "WORK/to/file"}, "either the key is missing or the permission is"),
            ({"fetch": "s3://b/parent?versionId={{ '' }}", "to": "WORK/to/file"}, "has nothing after ?versionId="),
        ],
        {"steps": [{"fetch": "s3://unlisted/k", "to": "WORK/to/file", "optional": True}]},
    )
    assert optional["state"] == "skipped"
    assert sorted(str(p.relative_to(host.work)) for p in host.work.rglob("*")) == [
        "outside",
        "to",
        "to/file",
        "to/link",
    ]
    assert host.lines("to/file") == ["old"]


@pytest.fixture
def web(tmp_path):
    authority, served = trustme.CA(), []
    body = gzip.compress(b"steps: [{name: from the web, directory: /}]", mtime=0)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.append(self.path)
            redirect = {"/moved": "/flaky", "/downgrade": "http://127.0.0.1:9/"}.get(self.path)
            first = self.path == "/flaky" and served.count("/flaky") == 1
            self.send_response(302 if redirect else 404 if self.path == "/absent" else 200)
            for header in [("Location", redirect), ("Content-Encoding", "gzip"), ("Content-Length", len(body))]:
                if header[1]:
                    self.send_header(*header)
            self.end_headers()
            self.wfile.write(body[:5] if first else body)

        def log_message(self, *_):
            pass

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.url, server.body = f"https://127.0.0.1:{server.server_port}", body
        server.trust = {"AWS_CA_BUNDLE": str(tmp_path / "ca.pem")}
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def test_https_follows_redirects_counts_the_bytes_keeps_them_as_stored_and_says_why_it_refuses(offline, web):
    config = {"include": f"{web.url}/base", "steps": [{"fetch": f"{web.url}/moved", "to": "WORK/"}]}
    cases = [
        ({"fetch": f"{web.url}/absent", "to": "WORK/x"}, "HTTP 404"),
        ({"fetch": f"{web.url}/downgrade", "to": "WORK/x"}, "not https"),
    ]
    assert each_fails(offline, cases, config, env=web.trust)[0]["name"] == "from the web"
    assert (offline.work / "moved").read_bytes() == web.body


def test_downloads_start_early_with_no_change_of_meaning_and_show_their_progress(host, aws):
    aws.s3.put("b", "large", LARGE)
    seen = threading.Event()
    aws.on_call = lambda call, _: call.params.get("Range", "").startswith(f"bytes={16 << 20}-") and seen.wait(120)
    for key in ("kept", "rewritten", "shut out", "conf/a"):
        aws.s3.put("b", key, b"old")
    aws.inject(Fault("reset", "s3", when=lambda call: call.params.get("Key") == "shut out"))
    runner = host.start(
        """
        steps:
          - wait: WORK/go
          - {fetch: s3://b/kept, to: WORK/disk/}
          - {fetch: s3://b/rewritten, to: WORK/disk/}
          - {fetch: s3://b/made, to: WORK/disk/}
          - {fetch: s3://b/shut out, to: WORK/disk/}
          - {fetch: s3://b/conf/, to: WORK/disk/}
          - {fetch: s3://b/never, to: WORK/disk/, when: "ssm('/absent', default=false)"}
          - {fetch: "s3://b/{{ ssm('/absent', default='large') }}", to: WORK/}
        """
    )
    until(lambda: all(gets(aws, key) for key in ("kept", "rewritten", "made", "shut out", "conf/a")))
    until(lambda: staged_sizes(host) == [3, 3, 3])
    assert list(host.work.iterdir()) == []
    for key in ("rewritten", "made", "conf/a"):
        aws.s3.put("b", key, b"new")
    aws.clear_faults()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other_disk:
        (host.work / "disk").symlink_to(other_disk)
        (host.work / "go").touch()
        until(lambda: [step["state"] for step in host.published()["steps"]][-1] == "running")
        until(lambda: "16 of 19 MiB" in host.agent("status").stdout)
        seen.set()

        assert runner.wait() == 0

        found = {path.name: path.read_text() for path in Path(other_disk).iterdir()}
    assert found == {"kept": "old", "rewritten": "new", "made": "new", "shut out": "old", "a": "new"}
    assert len(gets(aws, "kept")) == 1


NAMES = st.lists(st.sampled_from(["a", "b", "..", ".", ""]), min_size=1, max_size=3).map("/".join).filter(bool)
LINKS = st.sampled_from(["..", "../outside", "../outside/file", "a", "OUTSIDE", "OUTSIDE/file"])
MEMBERS = st.tuples(NAMES, st.just(b"new") | LINKS.map("-> {}".format) | NAMES.map("=> {}".format))


@given(
    archives=st.lists(
        st.tuples(st.sampled_from([tar, zipped]), st.lists(MEMBERS, max_size=4), st.integers(0, 1)), max_size=3
    )
)
def test_no_run_of_archives_writes_outside_the_target(archives):
    # In memory, as each extraction syncs its filesystem.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as top, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # zipfile's, about repeated names
        outside = Path(top, "outside")
        outside.mkdir()
        (outside / "file").write_text("old")
        for pack, members, strip in archives:
            data = pack(*((n, c.replace("OUTSIDE", str(outside)) if isinstance(c, str) else c) for n, c in members))
            with contextlib.suppress(AgentError), staged_tree(Path(top, "to"), None) as tree:
                extract(io.BytesIO(data), "test", tree, strip, None, Deadline())
                tree.commit()
        assert set(os.listdir(top)) <= {"outside", "to"}
        assert [(p.name, p.read_text(), p.stat().st_nlink) for p in outside.iterdir()] == [("file", "old", 1)]
