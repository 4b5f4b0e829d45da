"""What only systemd can show of a failure."""

import json

from .harness.verdicts import assert_failure

UNIT = "[Service]\nEnvironmentFile=/etc/app.env\nExecStart=/bin/sh /etc/app.sh\n[Install]\nWantedBy=multi-user.target\n"
APP = 'until [ -e /run/go ]; do sleep 0.1; done; echo "FATAL: bad password $PASSWORD"; exit 1'
DIE = "touch /run/go; until journalctl -u app | grep -q 'Failed with result'; do sleep 0.1; done"


def test_a_daemon_that_dies_after_its_step_is_shown_under_the_failed_wait(machine, aws):
    aws.s3.create("logs")
    aws.secrets.put("db", "correct-horse")
    machine.write("/etc/systemd/system/app.service", UNIT)
    machine.write("/etc/app.sh", APP)
    steps = [
        {"file": "/etc/app.env", "content": "PASSWORD={{ secret('db') }}"},
        {"service": "app"},
        {"run": DIE},
        {"wait": "tcp://127.0.0.1:8080", "timeout": "1s"},
    ]
    machine.configure(json.dumps({"evidence": "s3://logs/", "steps": steps}))
    machine.boot()
    assert_failure(machine, aws)
    machine.run("bootstrap-agent clean")

    keys = " ".join(f"{name}={value}" for name, value in aws.user_credentials.items())
    shown = machine.run(f"{keys} bootstrap-agent fleet s3://logs/ {aws.instance.id}").stdout

    assert "Connection refused" in shown
    assert "app.service is failed (failed, exit-code, status 1):" in shown
    assert "  | FATAL: bad password ***" in shown
