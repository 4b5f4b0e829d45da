"""Lookups, and the secrets that come of them."""

import json

from harness import until

from agent.tools.simulator import Fault, imds

KEY = "-----BEGIN KEY-----\nMIIEvQIBADANBg\nkqhkiG9w0BAQEF\n-----END KEY-----"


def test_lookups(host, aws, monkeypatch):
    several_domains = {"local-hostname": "ip-10-0-0-5.a.example b.example"}
    monkeypatch.setattr(imds, "_meta_data", lambda aws, usual=imds._meta_data: {**usual(aws), **several_domains})
    aws.instance.tags.update({"Stage": "{{ 1 + 1 }}", "k8s.io/role": "node"})
    aws.parameters.put("/app/size", "3")
    aws.secrets.put("db", json.dumps({"port": 5432}))
    aws.inject(Fault("throttle", "ssm", times=2))
    runner = host.start(
        """
        vars: {given: config, items: [1, 2], nested: {size: "{{ ssm('/app/size') }}"}}
        steps:
          - file: WORK/out
            content: |
              {{ tag('Stage') }} {{ tag('k8s.io/role') }} {{ tag('Absent', default='none') }} {{ tag('Late') }}
              {{ vars.nested.size }} {{ ssm('/absent', default=7) }} {{ secret('db', 'port') }} {{ vars.given }}
              {{ vars.items }} {{ vars.other | default(true) }} ${#list[@]} {{ instance.zone }}
              {{ instance.hostname }}
        """,
        "--var",
        "given=flag",
    )
    until(lambda: 'no tag \\"Late' in host.read_log())
    aws.instance.tags["Late"] = "came"
    assert runner.wait() == 0, host.status()
    assert host.lines("out") == [
        "{{ 1 + 1 }} node none came",
        "3 7 5432 flag",
        f"[1, 2] true ${{#list[@]}} {aws.instance.zone}",
        "ip-10-0-0-5.a.example",
    ]


def test_parameters_are_read_together_where_allowed_but_never_across_a_command(host, aws):
    for name in "abcdefg":
        aws.parameters.put(name, name)
    denial = aws.inject(Fault("deny", "ssm", "GetParameters", when=lambda call: "e" in call.params["Names"]))
    runner = host.start(
        """
        vars: {b: "{{ ssm('b') }}", f: "{{ ssm('f') }}"}
        steps:
          - {file: WORK/1, content: "{{ ssm('a') }}{{ vars.b }}{{ ssm('absent', default='-') }}"}
          - {file: WORK/2, content: "{{ ssm('c') }}"}
          - {file: WORK/never, content: "{{ ssm('d') }}", when: "false"}
          - wait: WORK/go
          - {file: WORK/3, content: "{{ ssm('a') }}"}
          - run: "true"
          - {file: WORK/4, content: "{{ ssm('e') }}{{ vars.f }}{{ ssm('absent', default='-') }}"}
          - {file: WORK/5, content: "{{ ssm('g') }}"}
        """
    )
    host.wait_for_file("2")
    aws.parameters.put("a", "new")
    (host.work / "go").touch()
    assert (runner.wait(), [host.lines(name) for name in "12345"]) == (0, [["ab-"], ["c"], ["new"], ["ef-"], ["g"]])
    alone = [call.params["Name"] for call in aws.calls if call.action == "GetParameter"]
    assert (alone[:2], alone[2:6], bool(denial.hits)) == (["absent", "a"], ["e", "f", "absent", "g"], True)


def test_a_value_that_cannot_be_had_says_why_and_a_default_does_not_hide_a_denial(host, aws):
    aws.parameters.put("/app/ports", "80, 443")
    aws.s3.put("releases", "app.tgz", b"")
    aws.inject(Fault("deny", "s3", "GetObject"))
    aws.inject(Fault("deny", "ssm", when=lambda call: "/a" in call.params.get("Names", [call.params.get("Name")])))
    failing = {
        "from_json: ssm:/app/ports is not JSON": {
            "file": "WORK/x",
            "content": "{{ '[1]' | from_json }} {{ ssm('/app/ports') | from_json }}",
        },
        "{{ 'x' * 2 ** 60 }} ran out of memory": {"file": "WORK/y", "content": "{{ 'x' * 2 ** 60 }}"},
        "cannot read s3://releases/app.tgz: AccessDenied": {"fetch": "s3://releases/app.tgz", "to": "WORK/app"},
    }
    ignored = [{**step, "ignore_errors": True} for step in failing.values()]

    reason = host.fail({"steps": [*ignored, {"file": "WORK/z", "content": "{{ ssm('/a', default='') }}"}]})

    assert (reason["code"], "parameter /a:" in reason["message"]) == ("access_denied", True)
    for expected, step in zip(failing, host.status()["steps"]):
        assert expected in step["reason"]["message"]


def test_no_secret_reaches_anything_that_is_shown_or_sent(host, fleet):
    fleet.secrets.put("db", json.dumps({"password": "it's-hunter2"}))
    fleet.secrets.put("key", KEY)
    fleet.parameters.put("/token", "tok-3141592", secure=True)
    fleet.s3.create("logs")
    (host.root / "dev").mkdir(parents=True)
    (host.root / "dev/console").touch()
    handle = fleet.wait_handle()
    result = host.run(
        f"""
        evidence: s3://logs/
        vars: {{password: "{{{{ secret('db', 'password') }}}}"}}
        steps:
          - {{name: settings, file: WORK/settings, content: "{{{{ vars.password | upper }}}}"}}
          - run: cat /proc/$PPID/cmdline > $WORK/argv
          - {{run: echo minted-271828; echo loud-161803 >&2, sensitive: true, capture: minted}}
          - run: |
              set -x; : "$PASSWORD" "$KEY"; set +x
              printf %s "${{TOKEN:0:5}}"; sleep 0.2; echo "${{TOKEN:5}}"
              echo "$KEY" | sed 's/^/  /'; cat $WORK/settings; echo " $MINTED visible"
              echo "https://b.s3.amazonaws.com/k?X-Amz-Signature=feedface01"
            env:
              PASSWORD: "{{{{ vars.password }}}}"
              KEY: "{{{{ secret('key') }}}}"
              TOKEN: "{{{{ ssm('/token') }}}}"
              MINTED: "{{{{ vars.minted }}}}"
          - {{name: argv, run: [echo, "{{{{ vars.password }}}}"], ignore_errors: true}}
          - {{fetch: "{fleet.url}/logs/absent?X-Amz-Signature=deadbeef02", to: WORK/x, ignore_errors: true}}
          - directory: "{{{{ ssm('/token') }}}}"
        """,
        "--wait-handle",
        handle,
    )

    shown = [
        result.output,
        host.agent("status").output,
        host.agent("logs").output,
        json.dumps(fleet.wait_handle_signals),
    ]
    shown += [fleet.s3.get("logs", key).decode() for key in fleet.s3.keys("logs")]
    public = [
        *host.root.glob("var/log/**/*.*"),
        *host.state.glob("runs/*/steps.jsonl"),
        host.state / "status.json",
        host.root / "dev/console",
    ]
    everything = "\n".join([*shown, *(path.read_text() for path in public)])
    secrets = [
        "hunter2",
        "HUNTER2",
        "MIIEvQ",
        "kqhkiG",
        "3141592",
        "271828",
        "161803",
        "feedface",
        "deadbeef",
        handle[-20:],
    ]
    assert [secret for secret in secrets if secret in everything] == []
    assert (result.code, everything.count("visible") >= 4) == (1, True)
    assert handle.partition("?")[0] + "?***" in (host.work / "argv").read_text()
    assert len(fleet.wait_handle_signals) == 1
    assert "process list" in host.steps()["argv"]["reason"]["message"]
    assert ((host.work / "settings").read_text(), (host.work / "settings").stat().st_mode & 0o777) == (
        "IT'S-HUNTER2",
        0o600,
    )


def test_secrets_stay_masked_after_a_reboot_without_being_stored(host, aws):
    aws.secrets.put("db", "hunter2-again")
    host.succeed("steps: [{file: WORK/s, content: \"{{ secret('db') }}\"}]\non_boot: [{name: show, run: cat $WORK/s}]")
    host.cut_power()
    assert host.agent("resume").code == 0
    assert host.agent("logs", "show").stdout == "***"
    host.kill_everything()  # the guard goes on writing while it looks for a late stack
    assert not [path for path in host.state.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
