"""The `fetch` kind: S3, the web, archives, and downloads that start early."""

import contextlib
import gzip
import hashlib
import http.server
import io
import os
import random
import ssl
import struct
import tempfile
import threading
import warnings
from pathlib import Path

import pytest
import trustme
from harness import until
from harness.archives import tar, zipped
from harness.one_run import mode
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
    except FileNotFoundError:  # A download that failed has just removed its file.
        return None


def gets(aws, key):
    return [call for call in aws.calls if call.action == "GetObject" and call.params["Key"] == key]


APP = [("app/bin/run", b"#!/bin/sh\n", 0o4777), ("app/python", "-> /usr/bin/python3"), ("app/né", b"x")]
ODD_OBJECTS = {"a b": b"space", "a+b": b"plus", "a%20b?x": b"odd", "empty": b""}
OBJECTS = {
    **ODD_OBJECTS,
    "large": LARGE,
    "app.zip": zipped(*APP),
    "app.txz": tar(*APP, ("app/hard", "=> app/né"), compression="xz"),
    "conf/": b"",
    "conf/a": b"{{ instance.region }}\r\n{# note #}",
    "conf/deep/b?versionId=1": b"b",
    "confetti": b"no",
}
FETCHES = [
    *({"fetch": f"s3://b/{key}", "to": "WORK/files/"} for key in ODD_OBJECTS),
    {"fetch": "s3://b/large", "to": "WORK/large", "sha256": sha256(LARGE).upper(), "mode": "0600"},
    {"fetch": "s3://far/zipped.gz", "to": "WORK/zipped.gz"},
    {"fetch": "s3://b/app.zip", "to": "WORK/zip", "extract": True, "strip": 1},
    {"fetch": "s3://b/app.txz", "to": "WORK/tar", "extract": True, "strip": 1},
    {"name": "edited", "fetch": "s3://b/app.txz", "to": "WORK/edited", "extract": True, "strip": 1},
    {"fetch": "s3://b/conf/", "to": "WORK/conf", "template": True},
]


def put_objects(aws):
    for key, data in OBJECTS.items():
        aws.s3.put("b", key, data)
    aws.s3.put("far", "zipped.gz", gzip.compress(b"stored", mtime=0), content_encoding="gzip")
    aws.s3.regions["far"] = "eu-west-1"
    aws.s3.page_size = 2


def contents_by_name(directory):
    return {path.name: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def fetched(new_host, shared_aws):
    """A host that has made each of FETCHES."""
    put_objects(shared_aws)
    host = new_host(shared_aws)
    host.succeed({"steps": FETCHES})
    return host


def test_a_first_fetch_is_a_change(fetched):
    assert all(step["changed"] for step in fetched.published()["steps"])


def test_a_key_is_taken_as_written(fetched):
    assert contents_by_name(fetched.work / "files") == ODD_OBJECTS


def test_a_large_object_arrives_in_parts(fetched, shared_aws):
    assert sha256((fetched.work / "large").read_bytes()) == sha256(LARGE)
    assert mode(fetched.work / "large") == "0600"
    ranges = [call.params["Range"] for call in gets(shared_aws, "large")]
    assert ranges.count(f"bytes={16 << 20}-{len(LARGE) - 1}") == 1


def test_an_object_in_another_region_arrives_as_it_is_stored(fetched):
    assert gzip.decompress((fetched.work / "zipped.gz").read_bytes()) == b"stored"


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_is_unpacked_with_safe_modes(fetched, kind):
    directory = fetched.work / kind
    assert mode(directory / "bin/run") == "0755"
    assert os.readlink(directory / "python") == "/usr/bin/python3"
    assert (directory / "né").read_bytes() == b"x"


def test_a_hard_link_stays_one(fetched):
    assert (fetched.work / "tar/hard").samefile(fetched.work / "tar/né")


def test_each_object_of_a_prefix_is_expanded(fetched):
    assert contents_by_name(fetched.work / "conf") == {"a": b"us-east-1\r\n", "b?versionId=1": b"b"}


def test_a_second_run_puts_back_only_what_was_edited(host, aws):
    put_objects(aws)
    host.succeed({"steps": FETCHES})
    (host.work / "edited/bin/run").write_text("edited")
    (host.work / "edited/bin/mine").touch()

    steps = host.succeed({"steps": FETCHES}, "--again")

    assert [name for name, step in steps.items() if step["changed"]] == ["edited"]
    assert (host.work / "edited/bin/run").read_text() == "#!/bin/sh\n"
    assert (host.work / "edited/bin/mine").exists()
    assert list(host.work.rglob(".*")) == []
    assert list(host.state.glob("staging/*/*")) == []


def extracting(key):
    return {"fetch": f"s3://bad/{key}", "to": "WORK/to", "extract": True}


ESCAPING_TAR = tar(("file", b"new"), ("../outside/x", b"x"))
# Each is a step, and what the message or the hint of its failure must say.
FAILURES = {
    "parent": (extracting("parent"), "outside the target"),
    "absolute": (extracting("absolute"), "outside the target"),
    "own link": (extracting("own link"), "through a link"),
    "old link": (extracting("old link"), "is a link"),
    "hard link": (extracting("hard link"), "outside the target"),
    "cut at a header": (extracting("cut at a header"), "cut short"),
    "cut gzip": (extracting("cut gzip"), "cannot unpack"),
    "no archive": (extracting("no archive"), "cannot unpack"),
    "escaping key": ({"fetch": "s3://bad/prefix/", "to": "WORK/to"}, "outside the target"),
    "empty prefix": ({"fetch": "s3://bad/nothing/", "to": "WORK/to"}, "there is nothing under"),
    "wrong digest": ({"fetch": "s3://bad/parent", "to": "WORK/to/file", "sha256": "0" * 64}, sha256(ESCAPING_TAR)),
    "no key": ({"fetch": "s3://bad/absent", "to": "WORK/to/file"}, "s3://bad/absent: NoSuchKey"),
    "no bucket": ({"fetch": "s3://typo/k", "to": "WORK/to/file", "optional": True}, "NoSuchBucket"),
    "unlisted": ({"fetch": "s3://unlisted/k", "to": "WORK/to/file"}, "either the key is missing or the permission is"),
    "no version": (
        {"fetch": "s3://bad/parent?versionId={{ '' }}", "to": "WORK/to/file"},
        "has nothing after ?versionId=",
    ),
}


def put_bad_objects(aws, work):
    whole = tar(("file", b"new"), ("other", random.Random(1).randbytes(5000)), compression="")
    objects = {
        "parent": ESCAPING_TAR,
        "absolute": zipped(("file", b"new"), (f"{work}/outside/x", b"x")),
        "own link": tar(("l", "-> ../outside"), ("l/x", b"x")),
        "old link": tar(("file", b"new"), ("link/x", b"x")),
        "hard link": tar(("h", "=> ../outside/x")),
        "cut at a header": whole[:1024],
        "cut gzip": gzip.compress(whole)[:-6],
        "no archive": b"<html>" * 200,
        "prefix/../../outside/x": b"x",
    }
    for key, data in objects.items():
        aws.s3.put("bad", key, data)

    aws.s3.create("unlisted")
    no_listing = {"Effect": "Deny", "Action": "s3:ListBucket", "Resource": "arn:aws:s3:::unlisted"}
    aws.policy = {"Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}, no_listing]}


@pytest.fixture(scope="module")
def after_failures(new_host, shared_aws):
    """A host that has tried each of FAILURES, and its steps by name."""
    host = new_host(shared_aws)
    (host.work / "outside").mkdir()
    (host.work / "to").mkdir()
    (host.work / "to/file").write_text("old")
    (host.work / "to/link").symlink_to("../outside")
    put_bad_objects(shared_aws, host.work)

    steps = [{"name": "optional", "fetch": "s3://unlisted/k", "to": "WORK/to/file", "optional": True}]
    for name, (step, _) in FAILURES.items():
        steps.append({**step, "name": name, "ignore_errors": True})
    return host, host.succeed({"steps": steps})


@pytest.mark.parametrize("name", FAILURES)
def test_a_failed_fetch_says_why(after_failures, name):
    _, steps = after_failures
    _, explanation = FAILURES[name]
    reason = steps[name]["reason"]
    assert explanation in f"{reason['message']} {reason['hint']}"


def test_a_failed_fetch_leaves_what_was_there(after_failures):
    host, _ = after_failures
    paths = sorted(str(path.relative_to(host.work)) for path in host.work.rglob("*"))
    assert paths == ["outside", "to", "to/file", "to/link"]
    assert host.lines("to/file") == ["old"]


def test_an_optional_object_is_skipped_where_s3_hides_its_absence(after_failures):
    _, steps = after_failures
    assert steps["optional"]["state"] == "skipped"


@pytest.fixture
def web(tmp_path):
    """An https server. Its one document is stored gzipped, and /flaky cuts it short the first time."""
    body = gzip.compress(b"steps: [{name: from the web, directory: /}]", mtime=0)
    redirects = {"/moved": "/flaky", "/downgrade": "http://127.0.0.1:9/"}
    served = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.append(self.path)
            if self.path in redirects:
                self.send_response(302)
                self.send_header("Location", redirects[self.path])
            else:
                self.send_response(404 if self.path == "/absent" else 200)
            self.send_header("Content-Encoding", "gzip")
            self.send_header("Content-Length", len(body))
            self.end_headers()

            is_cut_short = self.path == "/flaky" and served.count("/flaky") == 1
            self.wfile.write(body[:5] if is_cut_short else body)

        def log_message(self, *_):
            pass

    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.url = f"https://127.0.0.1:{server.server_port}"
        server.body = body
        server.trust = {"AWS_CA_BUNDLE": str(tmp_path / "ca.pem")}
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def test_https_follows_a_redirect_retries_a_short_body_and_keeps_the_bytes_as_stored(offline, web):
    offline.succeed({"steps": [{"fetch": f"{web.url}/moved", "to": "WORK/"}]}, env=web.trust)
    assert (offline.work / "moved").read_bytes() == web.body


def test_a_config_can_include_one_from_the_web(offline, web):
    steps = offline.succeed({"include": f"{web.url}/base", "steps": []}, env=web.trust)
    assert list(steps) == ["from the web"]


@pytest.mark.parametrize(("path", "explanation"), [("absent", "HTTP 404"), ("downgrade", "not https")])
def test_a_failed_fetch_from_the_web_says_why(offline, web, path, explanation):
    reason = offline.fail({"steps": [{"fetch": f"{web.url}/{path}", "to": "WORK/x"}]}, env=web.trust)
    assert explanation in reason["message"]


def test_a_download_shows_its_progress(host, aws):
    progress_was_seen = threading.Event()

    def hold_the_last_part(call, _moment):
        if call.params.get("Range", "").startswith(f"bytes={16 << 20}-"):
            progress_was_seen.wait(120)

    aws.s3.put("b", "large", LARGE)
    aws.on_call = hold_the_last_part
    runner = host.start("""steps: [{fetch: "s3://b/{{ ssm('/absent', default='large') }}", to: WORK/}]""")

    until(lambda: gets(aws, "large"))
    until(lambda: "16 of 19 MiB" in host.agent("status").stdout)
    progress_was_seen.set()
    assert runner.wait() == 0


@pytest.mark.parametrize("has_acl", ["staging", "target"])
def test_a_file_that_came_early_has_only_the_acl_of_its_target(host, aws, has_acl):
    # user::rwx, user:1234:r-x, group::r-x, mask::r-x, other::---
    rules = [(1, 7, -1), (2, 5, 1234), (4, 5, -1), (0x10, 5, -1), (0x20, 0, -1)]
    acl = b"\2\0\0\0" + b"".join(struct.pack("<HHi", *rule) for rule in rules)
    directory = host.state / "staging" if has_acl == "staging" else host.work
    directory.mkdir(parents=True, exist_ok=True)
    try:
        os.setxattr(directory, "system.posix_acl_default", acl)
    except OSError:
        pytest.skip("this filesystem has no ACLs")

    aws.s3.put("b", "single", b"new")
    aws.s3.put("b", "conf/a", b"new")
    runner = host.start(
        "steps: [{wait: WORK/go}, {fetch: 's3://b/single', to: WORK/}, {fetch: 's3://b/conf/', to: WORK/conf}]"
    )
    until(lambda: staged_sizes(host) == [3, 3])
    (host.work / "go").touch()

    assert runner.wait() == 0
    for name in ("single", "conf/a"):
        got_acl = "system.posix_acl_access" in os.listxattr(host.work / name)
        assert got_acl == (has_acl == "target")


def test_downloads_start_early_with_no_change_of_meaning(host, aws):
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

        assert runner.wait() == 0

        contents = {path.name: path.read_text() for path in Path(other_disk).iterdir()}
    assert contents == {"kept": "old", "rewritten": "new", "made": "new", "shut out": "old", "a": "new"}
    assert len(gets(aws, "kept")) == 1


NAMES = st.lists(st.sampled_from(["a", "b", "..", ".", ""]), min_size=1, max_size=3).map("/".join).filter(bool)
LINKS = st.sampled_from(["..", "../outside", "../outside/file", "a", "OUTSIDE", "OUTSIDE/file"])
MEMBERS = st.tuples(NAMES, st.just(b"new") | LINKS.map("-> {}".format) | NAMES.map("=> {}".format))


def aimed_at(outside, member):
    """Put the real path in a link that leads to OUTSIDE. A member's content is text only if it is a link."""
    name, content = member
    if isinstance(content, str):
        content = content.replace("OUTSIDE", str(outside))
    return name, content


@given(
    archives=st.lists(
        st.tuples(st.sampled_from([tar, zipped]), st.lists(MEMBERS, max_size=4), st.integers(0, 1)), max_size=3
    )
)
def test_no_run_of_archives_writes_outside_the_target(archives):
    # The directory is in memory, as each extraction syncs its filesystem.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as top, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # zipfile warns of repeated names.
        outside = Path(top, "outside")
        outside.mkdir()
        (outside / "file").write_text("old")
        for pack, members, strip in archives:
            data = pack(*[aimed_at(outside, member) for member in members])
            with contextlib.suppress(AgentError), staged_tree(Path(top, "to"), None) as tree:
                extract(io.BytesIO(data), "test", tree, strip, None, Deadline())
                tree.commit()
        assert set(os.listdir(top)) <= {"outside", "to"}
        assert os.listdir(outside) == ["file"]
        assert (outside / "file").read_text() == "old"
        assert (outside / "file").stat().st_nlink == 1
