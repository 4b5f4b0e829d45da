"""cfn-init does what templates rely on AWS's helper to do. Each table holds many quirks, and is one run."""

import base64
import gzip
import io
import json
import os
import re
import stat
import tarfile
import threading
import zipfile
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from harness import released, until
from harness.cfn import INIT, metadata, metadata_file, note
from harness.host import COMMAND

from agent.cfn.downloads import s3_object
from agent.cfn.metadata import parse
from agent.cfn.packages import keys_of
from agent.cfn.translate import Translation
from agent.config.loader import Document
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.host import process
from agent.host.layout import Layout
from agent.provision.tools import Tools
from agent.steps.options import options_of
from agent.tools.simulator import Fault


def init_steps(host):
    return {step["name"]: step for step in host.published()["phases"]["cfn_init"]["steps"]}


def plan_of(init, chosen=("default",)):
    return Translation(parse(Document("metadata.json", json.dumps({INIT: init})))).plan(chosen)


def action_of(config):
    """The one step that a config has, ready to be applied in this process."""
    [step] = plan_of({"config": config}).sections["steps"]
    types = options_of(step.action)
    return step.action(**{name: types[name].type.convert(value) for name, value in step.options.items()})


@pytest.fixture
def context(offline, monkeypatch):
    """As much of a step's context as these actions use."""
    for name in ("BOOTSTRAP_AGENT_ROOT", "WORK"):
        monkeypatch.setenv(name, offline.env[name])
    monkeypatch.setenv("PATH", f"{offline.work}:{offline.env['PATH']}")
    deadline, layout, output = Deadline(), Layout(), bytearray().extend

    def run(argv, env, output):
        return process.run(argv, deadline, output, env=process.environment(None, env))

    tools = Tools(layout, deadline, output, run, lambda _: None)
    return SimpleNamespace(
        name="step", layout=layout, deadline=deadline, output=output, register=None, tools=tools, captured={}
    )


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def tar_of(members):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:bz2") as tar:
        for name, mode in members.items():
            member = tarfile.TarInfo(name)
            member.mode, member.size, member.uid = mode, len(name), 4321
            tar.addfile(member, io.BytesIO(name.encode()))
    return archive.getvalue()


@pytest.fixture
def web():
    """A proxy that answers for every host itself, from `pages`: a list of (status, body, headers) for each URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.heard[self.path] = self.headers["Authorization"]
            replies = server.pages[self.path]
            status, body, headers = replies.pop(0) if len(replies) > 1 else replies[0]
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pages, server.heard = {}, {}
        server.env = {"http_proxy": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


FILES = {
    "exact": ({"content": "é\u2028\x7f😀 no newline"}, "é\u2028\x7f😀 no newline", 0o640),
    "empty": ({"content": ""}, "", 0o640),
    "a/b/parents": ({"content": "x", "mode": "000644"}, "x", 0o644),
    "json": ({"content": {"n": 1, "s": "2", "l": [True, None]}}, '{"n": 1, "s": "2", "l": [true, null]}', 0o640),
    "list": ({"content": ["a"], "encoding": "base64"}, '["a"]', 0o640),
    "base64": ({"content": "e3t4\nfX0=", "encoding": "base64", "context": {"x": "1"}}, "{{x}}", 0o640),
    "braces": ({"content": "{{ instance.id }} {% if %} {{x}}"}, "{{ instance.id }} {% if %} {{x}}", 0o640),
    "mustache": (
        {
            "content": "{{x}} {{{x}}} [{{no}}{{>metadata.json}}] {{#l}}{{n}},{{/l}}{{^no}}!{{/no}}",
            "context": {"x": '<"&', "l": [{"n": 1}, {"n": "b"}]},
        },
        '&lt;&quot;&amp; <"& [] 1,b,!',
        0o640,
    ),
    "empty-context": ({"content": "[{{x}}]", "context": {}}, "[]", 0o640),
    "content-wins": ({"content": "here", "source": "http://127.0.0.1:9/"}, "here", 0o640),
    "number-mode": ({"content": 7, "mode": 550}, "7", 0o550),
    "long-mode": ({"content": "x", "mode": "104755"}, "x", 0o4755),
    "python-mode": ({"content": "x", "mode": "0o644", "encoding": "utf-8", "owner": "", "source": []}, "x", 0o644),
    "apostrophe": ({"content": "{{x}}", "context": {"x": "'"}}, "'", 0o640),
    "blank-context": ({"content": "[{{x}}]", "context": ""}, "[]", 0o640),
    "was-file": ({"content": "new"}, "new", 0o604),
    "was-same": ({"content": "old", "mode": "600"}, "old", 0o600),
    "was-same-with-backup": ({"content": "old"}, "old", 0o604),
    "was-link": ({"content": "new", "mode": "644"}, "new", 0o644),
    "was-directory": ({"content": "new"}, "new", 0o640),
    "z-link": ({"content": "target", "mode": "120711"}, "old", 0o711),
    "z-right-link": ({"content": "bystander", "mode": "120777"}, "old", 0o604),
}


def test_files(offline):
    work = offline.work
    for name in ("was-file", "was-same", "was-same-with-backup", "target", "bystander"):
        (work / name).write_text("old")
        (work / name).chmod(0o604)
    (work / "was-same-with-backup.bak").write_text("older")
    (work / "was-directory/inside").mkdir(parents=True)
    for name in ("was-link", "z-right-link"):
        (work / name).symlink_to("bystander")
    path = metadata_file(offline, {"config": {"files": {f"WORK/{name}": case[0] for name, case in FILES.items()}}})
    path.chmod(0o444)

    result = offline.agent("cfn-init", path, "-c", "", umask=0o027)

    assert (result.code, result.stdout) == (0, "")
    assert re.fullmatch('warning: .*: the encoding "utf-8" is ignored: only "base64" is decoded\n', result.stderr)
    found = {name: ((work / name).read_bytes().decode(), mode_of(work / name)) for name in FILES}
    assert found == {name: case[1:] for name, case in FILES.items()}
    backups = {name: (work / f"was-{name}.bak").read_text() for name in ("file", "same", "same-with-backup")}
    assert backups == {"file": "old", "same": "old", "same-with-backup": "older"}
    assert (work / "was-directory.bak/inside").is_dir()
    assert [os.readlink(work / name) for name in ("was-link.bak", "z-link")] == ["bystander", "target"]
    unchanged = {name.rpartition("/")[2] for name, step in init_steps(offline).items() if not step["changed"]}
    assert unchanged == {"was-same", "was-same-with-backup", "z-right-link"}
    saved = offline.root / "var/lib/cfn-init/data/metadata.json"
    assert (saved.read_text(), mode_of(saved)) == (path.read_text(), 0o600)
    assert mode_of(offline.state / "runs/cfn_init") == 0o755


COMMANDS = {
    "no -e": ({"command": "false; echo went on"}, "went on\n"),
    "argv": ({"command": ["echo", "$HOME", 3, "a  b"]}, "$HOME 3 a  b\n"),
    "not jinja": ({"command": ["echo", "{{ instance.id }}"], "env": {"X": "{{ nope }}"}}, "{{ instance.id }}\n"),
    "env replaces": ({"command": "env | grep -v '^PWD=\\|^_=\\|^SHLVL='", "env": {"ONLY": 1}}, "ONLY=1\n"),
    "empty env inherits": ({"command": "echo $INHERITED", "env": {}}, "yes\n"),
    "so does a blank one": ({"command": "echo $INHERITED", "env": "", "test": [], "cwd": ""}, "yes\n"),
    "own cwd": ({"command": "ls metadata.json"}, "metadata.json\n"),
    "tilde": ({"command": "basename $PWD", "cwd": "~"}, "work\n"),
    "test has env and cwd": (
        {"command": "echo ran", "test": 'test "$A $PWD" = "1 /usr"', "env": {"A": "1"}, "cwd": "/usr"},
        "ran\n",
    ),
    "test skips": ({"command": "echo ran", "test": ["false"]}, ""),
    **{
        f"ignoreErrors {value!r}": ({"command": "echo tried; exit 3", "ignoreErrors": value}, "tried\n")
        for value in (True, 1, "true", " YES ", "y", "1")
    },
    "no wait": ({"command": "echo done", "waitAfterCompletion": "forever"}, "done\n"),
    "both streams": ({"command": "echo out; echo err >&2"}, "out\nerr\n"),
    "background child": ({"command": "sleep 600 & echo left"}, "left\n"),
    "not utf-8": ({"command": "printf 'a\\377\\n'"}, "a\ufffd\n"),
    "defaults": (
        {"defaults": """echo '{"command": "echo $A $B", "env": {"A": 1, "B": 2}}'""", "env": {"B": "own"}},
        "1 own\n",
    ),
}


def test_commands(offline):
    path = metadata_file(offline, {"config": {"commands": {name: case[0] for name, case in COMMANDS.items()}}})

    result = offline.agent("cfn-init", "-", input=path.read_text(), env={"INHERITED": "yes", "HOME": str(offline.work)})

    assert result == (0, "", "")
    printed = dict(re.findall(r"(?s)==> config/commands/(.*?) <==\n(.*?)(?===>|\Z)", offline.agent("logs").stdout))
    assert printed == {name: case[1] for name, case in COMMANDS.items() if case[1]}
    assert init_steps(offline)["config/commands/test skips"]["state"] == "skipped"
    logs = offline.root / "var/log"
    assert b"output of config/commands/argv:\n$HOME 3 a  b\n" in (logs / "cfn-init-cmd.log").read_bytes()
    line = r"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} \[INFO\] step succeeded step=config/commands/argv"
    assert re.search(line, (logs / "cfn-init.log").read_text())


def test_order_of_sets_sections_and_keys_and_what_is_ignored(host, fleet):
    (host.work / "a.tar").write_bytes(tar_of({"f": 0o644}))
    init = {
        "configSets": {"one": "a", "two": [["b", {"ConfigSet": "one"}], "all"], "default": ["unused"]},
        "a": note("a"),
        "b": {**note("b"), "Files": {}, "packages": {"brew": {"x": []}}, "services": {"upstart": {}}},
        "unused": {"commands": {"lacks its command": {}}},
        "all": {
            "commands": {
                key: {"command": f"echo {key} >> WORK/order", "ignoreError": 1} for key in ("a", "2", "Z", "10")
            },
            "files": {"WORK/out/f": {"content": "from files"}},
            "sources": {"WORK/out": "WORK/a.tar"},
        },
    }
    fleet.stack.metadata["Template"] = metadata(host, init)
    log = host.root / "var/log/cfn-init.log"
    log.parent.mkdir(parents=True)
    log.write_bytes(bytes(5 << 20))

    result = host.agent("cfn-init", "-cwrong", "--sta=web", "-v", "--configset", "two,one", "-r", "Template")

    assert (result.code, result.stdout) == (0, ""), result.stderr
    assert host.lines("order") == ["b", "a", "10", "2", "Z", "a", "a"]
    assert (host.work / "out/f").read_text() == "from files"
    for ignored in ('"Files" is ignored; did you mean "files"', '"brew"', '"upstart"', 'did you mean "ignoreErrors"'):
        assert ignored in result.stderr
    assert "a (2)/commands/note" in init_steps(host)
    assert [(call.action, call.auth) for call in fleet.calls if call.service != "imds"] == [
        ("DescribeStackResource", "identity")
    ]
    assert (host.marker(), host.agent("status").code) == (None, 4)
    assert log.stat().st_size < log.with_name("cfn-init.log.1").stat().st_size
    assert '"GET / HTTP/1.1" 200' in log.with_name("cfn-wire.log").read_text()


def test_downloads_and_their_credentials(host, aws, web):
    keys, region = aws.user_credentials, aws.instance.region
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr(entry := zipfile.ZipInfo("from-windows"), "x")
        entry.create_system = 0
    tar = tar_of({"top/shared": 0o2775})
    aws.s3.put("by-role", "site.zip", zipped.getvalue())
    aws.s3.put("by-role", "a b+c", b"role {{x}}")
    aws.s3.versioned.add("by-keys")
    version = aws.s3.put("by-keys", "k", b"keys").version
    aws.s3.regions["by-keys"] = "ap-south-1"
    aws.inject(Fault("error", "s3", times=1))
    etag = {"ETag": '"9dd4e461268c8034f5c8564e155c67a6"'}  # of "x"
    web.pages = {
        "http://github.com/acme/app/tarball/main": [(200, tar, {})],
        "http://github.com/acme/app/archive/main.tar.gz": [(200, tar, {})],
        "http://private.test:81/f": [(200, b"basic", {})],
        "http://private.test/f": [(404, b"", {}), (503, b"", {}), (200, b"late", {})],
        "http://unlisted.s3.amazonaws.com/f": [(200, b"damaged", etag), (200, b"x", etag)],
        "http://unlisted.s3.amazonaws.com/kms": [(200, b"kms", {**etag, "x-amz-server-side-encryption": "aws:kms"})],
    }
    files = {
        "role": ({"source": f"https://by-role.s3.{region}.amazonaws.com/a+b%2Bc", "context": {"x": 1}}, "role 1"),
        "keys": ({"source": f"https://s3.amazonaws.com/by-keys/k?versionId={version}", "authentication": "k"}, "keys"),
        "basic": ({"source": "http://private.test:81/f", "authentication": "no such entry"}, "basic"),
        "late": ({"source": "http://private.test/f", "encoding": "base64"}, "late"),
        "anonymous": ({"source": "http://unlisted.s3.amazonaws.com/f"}, "x"),
        "kms": ({"source": "http://unlisted.s3.amazonaws.com/kms"}, "kms"),
    }
    config = {
        "files": {f"WORK/{name}": case[0] for name, case in files.items()},
        "sources": {
            "WORK/tarball": "http://github.com/acme/app/tarball/main",
            "WORK/archive": "http://github.com/acme/app/archive/main.tar.gz",
            "WORK/zip": f"https://s3-{region}.amazonaws.com/by-role/site.zip",
        },
        "commands": {"leak": {"command": "echo hunter2-password"}},
    }
    entries = {
        "r": {"type": "s3", "roleName": aws.instance.role, "buckets": "by-role"},
        "k": {"type": "S3", "accessKeyId": keys["AWS_ACCESS_KEY_ID"], "secretKey": keys["AWS_SECRET_ACCESS_KEY"]},
        "b": {"type": "Basic", "username": "me", "password": "hunter2-password", "uris": ["private.test:81"]},
        "useless": {"type": "S3", "buckets": ["unlisted"]},
    }

    result = host.agent("cfn-init", metadata_file(host, {"config": config}, Authentication=entries), env=web.env)

    assert result.code == 0, result.output
    assert {name: (host.work / name).read_text() for name in files} == {name: case[1] for name, case in files.items()}
    assert {(call.params["Bucket"], call.auth) for call in aws.calls if call.action == "GetObject"} == {
        ("by-role", "role"),
        ("by-keys", "user"),
    }
    assert any(call.params.get("versionId") == version for call in aws.calls)
    basic = "Basic " + base64.b64encode(b"me:hunter2-password").decode()
    assert {url: header for url, header in web.heard.items() if header} == {"http://private.test:81/f": basic}
    assert 'authentication "useless" is ignored' in result.stderr
    assert [mode_of(host.work / path) for path in ("tarball/shared", "archive/top/shared")] == [0o2775, 0o2775]
    assert (host.work / "tarball/shared").stat().st_uid == (os.geteuid() or 4321)
    assert mode_of(host.work / "zip/from-windows") == 0o644
    assert not [log for log in (host.root / "var/log").rglob("*.*") if b"hunter2" in log.read_bytes()]


def test_the_proxy_flag_is_for_cloudformation_alone(host, aws, web):
    detail = {"Metadata": json.dumps(metadata(host, {"config": note("[$http_proxy]")}))}
    reply = {"DescribeStackResourceResponse": {"DescribeStackResourceResult": {"StackResourceDetail": detail}}}
    web.pages = defaultdict(lambda: [(200, json.dumps(reply).encode(), {})])
    flags = ["-s", "web", "-r", "Group", "-u", "http://cloudformation.test", "--http-proxy", web.env["http_proxy"]]

    assert host.agent("cfn-init", *flags) == (0, "", "")

    [(url, authorization)] = web.heard.items()
    assert url.startswith("http://cloudformation.test/?Action=DescribeStackResource&")
    assert authorization.startswith("CFN_V1 ")
    assert host.lines("order") == ["[]"]


@pytest.mark.parametrize(
    ("host_name", "region"),
    [
        ("s3.amazonaws.com", ""),
        ("s3-external-1.amazonaws.com", ""),
        ("s3.eu-west-1.amazonaws.com", "eu-west-1"),
        ("s3-us-gov-west-1.amazonaws.com", "us-gov-west-1"),
        ("s3-fips.us-east-2.amazonaws.com", "fips-us-east-2"),
        ("s3.dualstack.eu-west-1.amazonaws.com", "eu-west-1"),
        ("s3.cn-north-1.amazonaws.com.cn", "cn-north-1"),
    ],
)
def test_every_form_of_s3_url(host_name, region):
    expected = ("my.s3.bucket", "a/b", region, "")
    assert s3_object(f"https://my.s3.bucket.{host_name}/a/b") == expected
    assert s3_object(f"https://{host_name}/my.s3.bucket/a/b") == expected
    assert s3_object(f"https://{host_name}.example.com/my.s3.bucket/a/b") is None


# It notes each change, and knows of one package and one gem that are there already.
FAKE_MANAGER = """#!/bin/sh
case "${0##*/} $*" in
  "rpm --query --all"*) echo "there noarch 0:1-1"; cat "$WORK/installed" ;;
  "rpm --query "*--package*) cat "$(echo "$*" | sed 's/.* //')" ;;
  "rpm --upgrade --nosignature -- "*old.rpm)
     echo "package a-2 (which is newer than a-1) is already installed"; exit 2 ;;
  "rpm --query "*"--whatprovides webserver") grep "^web " "$WORK/installed" ;;
  "rpm --query there" | "gem list --installed ^there$") ;;
  "rpm --query"* | "gem list"*) exit 1 ;;
  *) echo "${0##*/} $*" >> "$WORK/order"
     case $0 in *rpm) echo "agent noarch 0:2-1" ;; *dnf) echo "web noarch 0:1.10-1" ;; esac >> "$WORK/installed" ;;
esac
"""


@pytest.fixture
def managers(offline):
    for name in ("rpm", "dnf", "zypper", "pip3", "gem"):
        (offline.work / name).write_text(FAKE_MANAGER)
        (offline.work / name).chmod(0o755)
    (offline.work / "installed").touch()


def test_what_each_package_manager_is_asked(offline, web, managers):
    web.pages["http://vendor.test/latest"] = [(200, b"rpm", {})]
    packages = {
        "rubygems": {"there": [], "rake": ["1", "2"]},
        "python": {"b": "", "a": ["1.0"], "label": "https://vendor.test/c.tgz"},
        "zypper": {"there": "", "z": "3"},
        "yum": {"web": ["1.9", "1.10"], "there": [], "db": ""},
        "rpm": {"label": "http://vendor.test/latest"},
    }
    path = metadata_file(offline, {"config": {"packages": packages}})

    result = offline.agent("cfn-init", path, env={**web.env, "PATH": f"{offline.work}:{offline.env['PATH']}"})

    assert result.code == 0, result.output
    assert [re.sub(r" --setopt\S+|\S+/(?=0.rpm)", "", line) for line in offline.lines("order")] == [
        "rpm --upgrade --nosignature -- 0.rpm",
        "dnf -y install web-1.10 db",
        "zypper --non-interactive install --oldpackage z=3",
        "pip3 install b a==1.0 https://vendor.test/c.tgz",
        "gem install --no-document rake --version 1",
        "gem install --no-document rake --version 2",
    ]
    assert all(step["changed"] for step in init_steps(offline).values())


@pytest.mark.parametrize("key", ["web", "web-1.10", "web-1.10-1.noarch", "web.noarch", "web:amd64", "we*", "@tools"])
def test_a_key_stands_for_its_package_however_it_names_it(key):
    assert keys_of({"web", "libweb"}, [key, "web-devel", "webb", "web.py", "db-1.10"]) == {key}
    assert keys_of(set(), [key]) == set()


def test_services_are_told_the_keys_that_changed(context, managers):
    assert action_of({"packages": {"yum": {"web.noarch": [], "webserver": [], "there": []}}}).change(context)
    assert list(context.captured.values()) == ["web.noarch\nwebserver"]


def test_an_rpm_that_is_there_is_passed_over_and_an_older_one_fails(offline, context, managers):
    (offline.work / "there.rpm").write_text("there")
    (offline.work / "old.rpm").write_text("a-1")

    assert not action_of({"packages": {"rpm": {"a": f"{offline.work}/there.rpm"}}}).change(context)
    with pytest.raises(AgentError, match="which is newer than a-1"):
        action_of({"packages": {"rpm": {"a": f"{offline.work}/old.rpm"}}}).change(context)


@pytest.mark.parametrize(
    ("config", "attribute", "expected"),
    [
        ({"packages": {"yum": {"a": {}, "b": None, "c": [""]}}}, "wanted", {"a": (), "b": (), "c": ()}),
        ({"users": {"a": {"uid": " +7\n", "homeDir": []}}}, "uid", 7),
        ({"users": {"a": {"groups": {}}}}, "groups", ()),
        ({"groups": {"a": ""}, "files": [], "commands": ""}, "gid", None),
        ({"files": {"/a": {"content": "x", "mode": "1000644"}}}, "mode", 0o1000644),
        ({"services": {"systemd": {"a": {"packages": [], "files": ""}}}}, "packages", None),
    ],
)
def test_empty_and_loose_values_pass(config, attribute, expected):
    assert getattr(action_of(config), attribute) == expected


FAILURES = {
    "on is false": ({"commands": {"a": {"command": "exit 3", "ignoreErrors": "on"}}}, "exit 3"),
    "no cwd": ({"commands": {"a": {"command": "true", "cwd": "/no/such", "ignoreErrors": True}}}, "cwd /no/such"),
    "no program": ({"commands": {"a": {"command": ["no-such"], "ignoreErrors": True}}}, "no-such: command not found"),
    "no owner": ({"files": {"WORK/kept": {"content": "new", "owner": "no-such"}}}, 'there is no user "no-such"'),
    "no target": ({"files": {"WORK/kept": {"content": "no-such", "mode": "120644"}}}, "target no-such does not exist"),
    "open section": ({"files": {"WORK/kept": {"content": "a {{#b}} c", "context": {}}}}, "a section is not closed"),
    "no rpm": ({"packages": {"rpm": {"a": "/no/such.rpm"}}}, "there is no file /no/such.rpm"),
}


@pytest.mark.parametrize("case", FAILURES)
def test_a_step_that_fails_says_why_and_leaves_what_was_there(offline, context, case):
    config, message = FAILURES[case]
    (offline.work / "kept").write_text("old")

    with pytest.raises(AgentError, match=message):
        action_of(metadata(offline, config)[INIT]).change(context)

    assert [(entry.name, entry.read_text()) for entry in offline.work.iterdir()] == [("kept", "old")]


def test_the_first_failure_ends_it_and_nothing_is_signalled(host, fleet, web):
    (host.work / "kept").write_text("old")
    web.pages["http://b.s3.amazonaws.com/k"] = [(403, b"", {}), (200, b"a 403 is not retried", {})]
    config = {"files": {"WORK/kept": {"source": "http://b.s3.amazonaws.com/k"}}}
    path = metadata_file(host, {"configSets": {"default": ["bad", "later"]}, "bad": config, "later": note("later")})

    result = host.agent("cfn-init", path, env=web.env)

    assert (result.code, result.stdout) == (1, "")
    assert "buckets: [b]" in result.stderr  # the role is not used unasked
    assert f"{path}:" in result.stderr
    assert [(entry.name, entry.read_text()) for entry in host.work.iterdir()] == [("kept", "old")]
    assert fleet.calls == []


def test_bad_metadata_fails_before_any_work(offline):
    path = metadata_file(offline, {"configSets": {"a": "c"}, "c": note("c")})

    result = offline.agent("cfn-init", path, "-c", "a, a")

    assert result.code == 1
    assert 'no config set " a"' in result.stderr
    assert offline.lines("order") == []
    assert offline.published()["phases"]["cfn_init"]["state"] == "failed"


@pytest.mark.parametrize(
    ("init", "message"),
    [
        ({"configSets": {"default": "c", "x": {"ConfigSet": "x"}}, "c": note("c")}, "cycle: x -> x"),
        ({}, "or it is empty"),
        ({"config": {"files": {"/a": {"content": "x", "mode": "-644"}}}}, "not an octal mode"),
    ],
)
def test_bad_metadata_gives_no_plan(init, message):
    with pytest.raises(AgentError, match=message):
        plan_of(init)


def test_it_can_be_called_from_a_launch_and_from_itself_and_again(offline):
    call = f"{COMMAND} cfn-init {offline.directory}/metadata.json -c"
    init = {
        "configSets": {"outer": ["calls", "after"], "inner": "inner"},
        "calls": {"commands": {"call": {"command": f"{call} inner"}}},
        "inner": note("inner"),
        "after": note("after"),
    }
    path = metadata_file(offline, init)

    offline.succeed({"steps": [{"run": f"{call} outer"}]})
    nested = offline.published()["phases"]
    until(lambda: not offline.processes("cfn_init_2"))
    assert offline.agent("cfn-init", path, "-c", "inner").code == 0

    assert offline.lines("order") == ["inner", "after", "inner"]
    assert {name: run["state"] for name, run in nested.items()} == {"cfn_init": "succeeded", "cfn_init_2": "succeeded"}
    assert list(offline.published()["phases"]) == ["cfn_init"]


def test_a_reboot_ends_a_call_for_good(offline):
    released.restore(offline, released.FOLDER / "0.1.0/succeeded/state")
    commands = {"1": {"command": "touch WORK/begun; sleep 600"}, "2": {"command": "touch WORK/went-on"}}
    offline.spawn("cfn-init", metadata_file(offline, {"config": {"commands": commands}}))
    until((offline.work / "begun").exists)
    offline.cut_power()

    assert offline.agent("resume").code == 0

    result = offline.agent("status", "--wait", "--json")
    call = json.loads(result.stdout)["phases"]["cfn_init"]
    assert (result.code, call["state"], call["boots"]) == (0, "failed", 1)
    assert (call["reason"]["code"], call["reason"]["step"]) == ("interrupted", "config/commands/1")


def test_a_call_counts_as_a_start_for_require_run_and_clean_removes_its_metadata(host, fleet):
    host.agent("install", "--require-run", "0.5")
    host.cut_power()
    fleet.instance.id = "i-0fffffffffffffff1"
    assert host.agent("cfn-init", metadata_file(host, {"config": {}})).code == 0

    assert (host.agent("resume").code, fleet.stack.signals) == (0, [])

    assert host.agent("clean").code == 0
    assert [path for path in (host.root / "var/lib").rglob("*") if path.is_file()] == []


@pytest.mark.parametrize(
    ("body", "code", "lines"), [(gzip.compress(b"port=80"), 0, ["port=80"]), (b"port=80", 1, [])], ids=["gzip", "not"]
)
def test_a_file_that_a_web_server_has_compressed_is_never_stored_as_it_was_sent(host, web, body, code, lines):
    web.pages["http://cdn.example/app.conf"] = [(200, body, {"Content-Encoding": "gzip"})]
    init = {"config": {"files": {"WORK/app.conf": {"source": "http://cdn.example/app.conf"}}}}

    result = host.agent("cfn-init", metadata_file(host, init), env=web.env)

    assert (result.code, host.lines("app.conf")) == (code, lines), result.output
