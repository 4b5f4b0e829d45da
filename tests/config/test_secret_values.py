"""A secret that a lookup gives reaches its step, and nothing that is shown or sent."""

import json
from types import SimpleNamespace

import pytest

from agent.tools.simulator import Hook

KEY = "-----BEGIN KEY-----\nMIIEvQIBADANBg\nkqhkiG9w0BAQEF\n-----END KEY-----"


@pytest.fixture(scope="module")
def boot(shared_host, shared_aws):
    """One failing launch, which lets secrets out in every way that it can."""
    host = shared_host
    aws = shared_aws
    aws.add_stack()
    aws.add_group(hooks=[Hook("bootstrap-launch")])
    aws.secrets.put("db", json.dumps({"password": "it's-hunter2"}))
    aws.secrets.put("key", KEY)
    aws.parameters.put("/token", "tok-3141592", secure=True)
    aws.s3.create("logs")
    (host.root / "dev").mkdir(parents=True)
    (host.root / "dev/console").touch()
    handle = aws.wait_handle()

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
          - {{fetch: "{aws.url}/logs/absent?X-Amz-Signature=deadbeef02", to: WORK/x, ignore_errors: true}}
          - directory: "{{{{ ssm('/token') }}}}"
        """,
        "--wait-handle",
        handle,
    )

    assert result.code == 1
    return SimpleNamespace(host=host, aws=aws, handle=handle, public_text=all_public_text(host, aws, result))


def all_public_text(host, aws, result):
    texts = [
        result.output,
        host.agent("status").output,
        host.agent("logs").output,
        json.dumps(aws.wait_handle_signals),
    ]
    texts += [aws.s3.get("logs", key).decode() for key in aws.s3.keys("logs")]

    files = [host.state / "status.json", host.root / "dev/console"]
    files += host.root.glob("var/log/**/*.*")
    files += host.state.glob("runs/*/steps.jsonl")
    texts += [path.read_text() for path in files]
    return "\n".join(texts)


@pytest.mark.parametrize(
    "piece", ["hunter2", "HUNTER2", "MIIEvQ", "kqhkiG", "3141592", "271828", "161803", "feedface", "deadbeef"]
)
def test_no_piece_of_a_secret_is_shown_or_sent(boot, piece):
    assert piece not in boot.public_text


def test_the_output_around_the_secrets_is_shown(boot):
    assert boot.public_text.count("visible") >= 4


def test_the_wait_handle_is_signalled_and_its_signature_is_not_shown(boot):
    assert len(boot.aws.wait_handle_signals) == 1
    assert boot.handle[-20:] not in boot.public_text


def test_the_wait_handles_signature_is_masked_in_the_process_list(boot):
    address, _, _ = boot.handle.partition("?")
    assert f"{address}?***" in (boot.host.work / "argv").read_text()


def test_a_secret_in_a_commands_arguments_is_refused(boot):
    assert "process list" in boot.host.steps()["argv"]["reason"]["message"]


def test_a_file_that_is_made_from_a_secret_is_private(boot):
    path = boot.host.work / "settings"
    assert path.read_text() == "IT'S-HUNTER2"
    assert path.stat().st_mode & 0o777 == 0o600


def test_secrets_stay_masked_after_a_reboot_without_being_stored(host, aws):
    aws.secrets.put("db", "hunter2-again")
    host.succeed("steps: [{file: WORK/s, content: \"{{ secret('db') }}\"}]\non_boot: [{name: show, run: cat $WORK/s}]")
    host.cut_power()
    assert host.agent("resume").code == 0
    assert host.agent("logs", "show").stdout == "***"
    host.kill_everything()  # The guard goes on writing while it looks for a late stack.
    assert not [path for path in host.state.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
