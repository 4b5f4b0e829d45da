"""The `run` and `wait` kinds, and the options of every step."""

import errno
import http.server
import os
import pwd
import signal
import socket
import ssl
import threading

import pytest
import trustme
from harness import until

from agent.deadline import Deadline
from agent.host import process


def test_shell_text_is_never_expanded_and_values_never_become_commands(offline):
    offline.succeed(
        r"""
        env: {EVERYWHERE: shared}
        steps:
          - run: |
              list=(a b); echo "${#list[@]} {{.Id}} $VALUE $EVERYWHERE $PWD" > $WORK/script
            env: {VALUE: "{{ vars.value }}"}
            cwd: /usr
          - run: [sh, -c, 'printf "%s\n" "$1" > $WORK/argv', sh, "{{ vars.value }}"]
          - run: |
              #!/usr/bin/env python
              import os; open(os.environ["WORK"] + "/python", "w").write("own interpreter")
          - {run: "echo '{{ vars.value }}' > $WORK/raw", raw: true}
          - run: cat > $WORK/stdin; echo "$HOME $USER $PATH" > $WORK/login; env > $WORK/env
        """,
        "--var",
        "value=$(touch $WORK/pwned); {{ 1 + 1 }}",
        env={"NOTIFY_SOCKET": "/nonexistent"},
    )
    value, account = "$(touch $WORK/pwned); {{ 1 + 1 }}", pwd.getpwuid(os.geteuid())
    assert offline.lines("script") == [f"2 {{{{.Id}}}} {value} shared /usr"]
    assert (offline.lines("argv"), offline.lines("raw")) == ([value], ["{{ vars.value }}"])
    assert (offline.lines("python"), offline.lines("stdin")) == (["own interpreter"], [])
    assert offline.lines("login")[0].startswith(f"{account.pw_dir} {account.pw_name} ")
    assert "/usr/sbin" in offline.lines("login")[0]
    assert not [line for line in offline.lines("env") if line.startswith("NOTIFY_SOCKET")]
    assert "NEEDRESTART_SUSPEND=1" in offline.lines("env")
    assert not (offline.work / "pwned").exists()


def test_each_failure_is_explained(offline):
    (offline.work / "dos.sh").write_bytes(b"#!/bin/sh\r\necho hi\r\n")
    (offline.work / "dos.sh").chmod(0o755)
    cases = {
        "invalid output": ({"run": r"printf '\377'; exit 3"}, "exit 3"),
        "errexit": ({"run": "false; true"}, "exit 1"),
        "pipefail": ({"run": "yes | head -1"}, "141 is SIGPIPE"),
        "killed": ({"run": "kill -9 $$"}, "out-of-memory"),
        "no program": ({"run": ["no-such-program"]}, "no-such-program: command not found"),
        "crlf": ({"run": "WORK/dos.sh"}, "CRLF"),
        "no cwd": ({"run": "true", "cwd": "WORK/absent"}, "is not a directory"),
        "no user": ({"run": "true", "as": "no-such-user"}, 'there is no user "no-such-user"'),
        "undefined": ({"run": "true", "env": {"A": "{{ vars.absent }}"}}, "vars.absent is not defined"),
        "sandbox": ({"file": "WORK/x", "content": "{{ ''.__class__ }}"}, "unsafe"),
        "relative": ({"directory": "{{ 'a/b' }}"}, "must be an absolute path"),
        "cycle": ({"file": "WORK/x", "content": "{{ vars.a }}"}, "a -> b -> a"),
    }
    steps = [{"name": name, "ignore_errors": True, **step} for name, (step, _) in cases.items()]
    steps.append({"when": "vars.flag", "run": "true"})  # last, as a bad condition cannot be ignored
    config = {"vars": {"a": "{{ vars.b }}", "b": "{{ vars.a }}"}, "steps": steps}

    assert "bool" in offline.fail(config, "--var", "flag=false")["hint"]

    done = {step["name"]: step for step in offline.published()["steps"]}
    for name, (_, expected) in cases.items():
        assert expected in done[name]["reason"]["message"] + done[name]["reason"]["hint"], name


def test_conditions_captures_retries_and_creates(offline):
    steps = offline.succeed(
        """
        vars: {flag: "false", count: 2, never: "{{ ssm('/not/looked/up') }}"}
        steps:
          - {name: no, when: vars.flag | bool, file: "{{ vars.never }}", content: x, timeout: "{{ vars.never }}"}
          - {name: size, run: "echo noise >&2; echo '  3 '", capture: size}
          - {name: yes, when: vars.size | int > vars.count and host.cpus, file: WORK/size, content: "{{ vars.size }}"}
          - {name: flaky, run: 'echo x >> $WORK/tries; test $(wc -l < $WORK/tries) = 3', retries: 5, retry_delay: 0}
          - {name: made, run: exit 1, creates: WORK/size}
        """
    )
    assert [step["state"] for step in steps.values()] == ["skipped", "succeeded", "succeeded", "succeeded", "skipped"]
    assert (offline.lines("size"), steps["flaky"]["attempts"]) == (["3"], 3)


def test_a_daemon_outlives_its_step_and_the_run_and_can_still_write(offline):
    daemon = "until test -e $WORK/go; do sleep 0.05; done; seq 100000; seq 100000 >&2; touch $WORK/alive"
    offline.succeed({"steps": [{"run": f"({daemon}) &"}]})
    assert offline.agent("clean").code == 0  # so it holds no lock of ours
    (offline.work / "go").touch()
    offline.wait_for_file("alive")
    until(lambda: not offline.processes())


# Each child leaves the step's process group in its own way. Then the step hangs.
ESCAPES = """
hang() { echo "echo \\$\\$ >>$WORK/children; $1 exec sleep 600"; }
timeout 600 sh -c "$(hang)" &
(set -m; sh -c "$(hang)" &)
setsid env -i TEST_HOST="$TEST_HOST" sh -c "$(hang "trap '' TERM;")" &
setsid --fork sh -c "$(hang)" >/dev/null 2>&1
sleep 600
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["by the runner", "by the guard"])
def test_a_step_that_is_stopped_is_stopped_whole_and_an_earlier_daemon_is_not(host, fleet, number):
    runner = host.start({"steps": [{"run": "setsid sleep 601 & sleep 601 &"}, {"run": ESCAPES}]})
    until(lambda: len(host.lines("children")) == 4)

    runner.send_signal(number)

    until(lambda: fleet.stack.signals)
    until(lambda: not host.processes("600"))
    assert len(host.processes("601")) == 2


def test_a_command_that_has_ended_is_not_failed_for_want_of_a_process_or_a_thread(monkeypatch, tmp_path):
    def refuse(*_, **__):
        raise BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")

    leaves_a_daemon = ["sh", "-c", f"echo done; while [ ! -e {tmp_path}/go ]; do sleep 0.05; done &"]
    try:
        monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("it needs no thread"))
        assert process.read(leaves_a_daemon, Deadline(60)) == (0, "done\n", "")
        monkeypatch.setattr(process, "start_detached", refuse)
        assert process.read(leaves_a_daemon, Deadline(60)) == (0, "done\n", "")
    finally:
        (tmp_path / "go").touch()


def test_a_flood_of_output_keeps_its_head_and_its_tail(offline):
    result = offline.run("steps: [{name: flood, run: printf head; head -c 200M /dev/zero | tr '\\0' x; printf tail}]")
    kept = offline.agent("logs", "flood").stdout
    assert (result.code, kept[:5], kept[-5:]) == (0, "headx", "xtail")
    assert (len(kept) < 2.1 * 2**20, len(result.output) < 10_000) == (True, True)
    assert "output was left out here" in kept


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_command_runs_as_another_user(offline):
    offline.succeed("steps: [{name: who, run: 'echo $(id -un) $USER $HOME > /dev/stdout', as: nobody}]")
    assert offline.agent("logs", "who").stdout == f"nobody nobody {pwd.getpwnam('nobody').pw_dir}\n"


@pytest.fixture
def private_url(offline):
    """A server whose certificate is signed by ca.pem, which the system does not trust."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(offline.work / "ca.pem")
    trustme.CA().cert_pem.write_to_path(offline.work / "other.pem")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_wait_passes_only_when_the_thing_is_up_and_trusted(offline, private_url):
    statuses = [503, 302, 204]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404 if self.path == "/gone" else statuses.pop(0))
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server, socket.socket() as closed:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{server.server_port}"
        steps = offline.succeed(
            f"""
            env: {{http_proxy: "http://127.0.0.1:9"}}
            steps:
              - wait: http://{address}/health
              - wait: tcp://{address}
              - wait: {{run: 'echo x >> $WORK/$NAME; test $(wc -l < $WORK/$NAME) = 3'}}
                env: {{NAME: looks}}
                every: 0.01
              - {{name: http, wait: "http://{address}/gone", timeout: 1.5, ignore_errors: true}}
              - {{name: tcp, wait: "tcp://127.0.0.1:{closed.getsockname()[1]}", timeout: 0.3, ignore_errors: true}}
              - {{wait: "{private_url}", ca: WORK/ca.pem}}
              - {{wait: "{private_url}", insecure: true}}
              - {{name: system, wait: "{private_url}", timeout: 1, ignore_errors: true}}
              - {{name: other, wait: "{private_url}", ca: WORK/other.pem, timeout: 1, ignore_errors: true}}
            """
        )
        server.shutdown()
    assert (statuses, len(offline.lines("looks"))) == ([], 3)
    assert steps["http"]["reason"]["message"] == "timed out after 1.5s: the last answer was: HTTP 404"
    assert "refused" in steps["tcp"]["reason"]["message"]
    assert [name for name, step in steps.items() if step["state"] != "succeeded"] == ["http", "tcp", "system", "other"]


def test_steps_with_needs_run_side_by_side_with_their_output_apart(offline):
    meet = "echo {0}; touch $WORK/{0}; until test -e $WORK/{1}; do sleep 0.02; done; echo {0}"
    steps = [
        {"name": "last", "needs": ["left", "right"], "run": "cat $WORK/left $WORK/right"},
        {"name": "left", "needs": [], "run": meet.format("left", "right")},
        {"name": "right", "needs": [], "run": meet.format("right", "left")},
    ]
    offline.succeed({"deadline": 60, "steps": steps})
    assert [offline.agent("logs", name).stdout for name in ("left", "right")] == ["left\nleft\n", "right\nright\n"]
    assert [line.split()[0] for line in offline.agent("status", "--timings").stdout.splitlines()[2:5]] == [
        "last",
        "left",
        "right",
    ]


def test_a_failure_stops_its_siblings(offline):
    reason = offline.fail(
        """
        steps:
          - {name: slow, run: touch $WORK/begun; sleep 600}
          - {name: bad, needs: [], run: 'until test -e $WORK/begun; do sleep 0.02; done; exit 3'}
          - {name: after, needs: [slow], run: 'true'}
        """
    )
    steps = offline.steps()
    assert (reason["step"], steps["slow"]["reason"]["code"], steps["after"]["state"]) == ("bad", "stopped", "skipped")
    assert offline.processes("sleep") == []


def test_many_steps_take_their_names_from_their_subjects_not_their_positions(offline):
    first = [{"directory": "/"}, {"run": "#!/bin/sh\nset -u\necho hi"}, {"directory": "/"}]
    many = [{"directory": f"WORK/{n % 10}"} for n in range(200)]

    steps = offline.succeed({"steps": [*first, *many, {"reboot": True}]})

    names = list(steps)
    assert [*names[:3], names[-1]] == ["directory /", "run echo hi", "directory / (2)", "reboot"]
    assert (len(names[3:-1]), sum(steps[name]["changed"] for name in names[3:-1])) == (200, 10)
