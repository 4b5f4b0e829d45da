"""`wait` on a server that the system does not trust, and `directory` on a whole tree."""

import http.server
import os
import ssl
import threading

import pytest
import trustme


@pytest.fixture
def url(offline):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(offline.work / "ca.pem")
    trustme.CA().cert_pem.write_to_path(offline.work / "other.pem")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_wait_trusts_what_it_is_told_to_and_nothing_else(offline, url):
    refused = {"timeout": 1, "ignore_errors": True, "needs": []}
    steps = {
        "ca": {"ca": "WORK/ca.pem"},
        "insecure": {"insecure": True},
        "system": refused,
        "other": {"ca": "WORK/other.pem", **refused},
    }

    found = offline.succeed({"steps": [{"name": name, "wait": url, **more} for name, more in steps.items()]})

    assert [step["state"] == "succeeded" for step in found.values()] == [True, True, False, False]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_a_tree_is_given_away_and_no_link_is_followed(offline):
    tree, outside = offline.work / "tree", offline.work / "outside"
    for folder in (tree / "deep", outside):
        folder.mkdir(parents=True)
        (folder / "file").touch(0o600)
    (tree / "to-folder").symlink_to(outside)
    (tree / "deep/to-file").symlink_to(outside / "file")
    step = {"directory": str(tree), "owner": "4242:4243", "mode": "0750", "recursive": True}

    steps = offline.succeed({"steps": [step, step]})

    inside = [tree, tree / "deep", tree / "deep/file", tree / "to-folder", tree / "deep/to-file"]
    assert {(path.lstat().st_uid, path.lstat().st_gid) for path in inside} == {(4242, 4243)}
    assert {path.stat().st_uid for path in (outside, outside / "file")} == {0}
    assert (tree / "deep/file").stat().st_mode & 0o777 == 0o600
    assert [step["changed"] for step in steps.values()] == [True, False]
