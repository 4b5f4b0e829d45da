"""`run` takes a plain script in place of a config."""

import gzip
import sys

import pytest
from harness.cfn import cfn_signal
from harness.verdicts import FAILURE, SUCCESS, heard

from agent.config.loader import Document, Loader
from agent.config.text import decode
from agent.tools.simulator import Fault

# With bash's -e, -u or pipefail it would stop early; and the braces are not ours.
LENIENT = b'#!/bin/bash\nfalse\nfalse | true\necho "$UNSET{{ instance.id }} caf\xe9" > "$WORK/ran"\n'


def test_a_script_from_s3_runs_as_it_was_written(host, fleet):
    fleet.s3.put("boot", "old.sh", gzip.compress(LENIENT + b"exit\n\0\xff an archive"))

    assert host.agent("run", "s3://boot/old.sh").code == 0

    assert heard(fleet) == SUCCESS
    assert [step["name"] for step in host.published()["steps"]] == ["script"]
    assert (host.work / "ran").read_bytes() == b"{{ instance.id }} caf\xe9\n"
    local = host.config(fleet.s3.get("boot", "old.sh"), "old.sh")
    assert host.published()["fingerprint"] == host.agent("fingerprint", local).stdout.strip()
    assert host.agent("drift").code == 0


def test_any_language_and_the_files_beside_it(offline):
    offline.config("WORD = 'beside'", "library.py")
    script = f"#!{sys.executable}\nimport library, sys\nsys.exit(library.WORD)\n"

    assert offline.fail(script)["message"] == "exit 1"
    assert "| beside" in offline.agent("status").stdout


def test_last_lines_that_are_still_with_a_slow_tee_reach_the_status_and_the_evidence(host, fleet):
    fleet.s3.create("logs")
    # It is busy until the script has gone, as a tee may be that has yet to get its turn.
    slow = "while kill -0 $$ 2>/dev/null; do :; done; for i in {1..30000}; do :; done; tee -a $WORK/log"
    host.config(f"#!/bin/bash\nexec > >({slow}) 2>&1\necho the cause\nexit 3\n", "old.sh")

    assert host.run("evidence: s3://logs/\nsteps: [{run: [bash, WORK/../old.sh]}]").code == 1
    assert any(b"the cause" in fleet.s3.get("logs", key) for key in fleet.s3.keys("logs"))

    assert host.agent("run", "--again", "-", input=(host.directory / "old.sh").read_text()).code == 1
    assert "| the cause" in host.agent("status").stdout.partition("rerun")[2]


def test_a_script_whose_own_cfn_signal_sends_failure_has_failed(host, fleet):
    signal = cfn_signal(fleet, "-e $?")
    assert "sent FAILURE" in host.fail(f"#!/bin/sh\nexport TZ=EST5\nfalse\n{signal}\n")["message"]
    assert heard(fleet) == FAILURE
    assert fleet.stack.signals == ["FAILURE"]


@pytest.mark.parametrize(("code", "expected"), [(0, SUCCESS), (1, FAILURE)])
def test_a_signal_that_went_astray_still_counts_and_the_stack_hears_ours(host, fleet, code, expected):
    fleet.inject(Fault("deny", "cloudformation", "SignalResource", times=1))
    signal = cfn_signal(fleet, f"-e {code} --id web-1")
    assert host.run(f"#!/bin/sh\n! {signal}\n").code == code
    assert heard(fleet) == expected
    assert fleet.stack.signals == expected[:1]


TOUCHES_A_FILE = "#!/bin/sh\n# Resources: [\ntouch $WORK/ran\n"


def test_validate_takes_a_script_and_does_not_run_it(offline):
    script = offline.config(TOUCHES_A_FILE, "old.sh")

    assert offline.agent("validate", script).stdout == f"{script}: valid\n"
    assert list(offline.work.iterdir()) == []


def test_rehearse_shows_a_script_and_does_not_run_it(offline):
    rehearsal = offline.agent("rehearse", offline.config(TOUCHES_A_FILE, "old.sh"))

    assert rehearsal.code == 0, rehearsal.output
    assert "touch $WORK/ran" in rehearsal.stdout
    assert list(offline.work.iterdir()) == []


@pytest.mark.parametrize(
    ("saved", "script"),
    [
        (b"#!/bin/sh\r\necho\r\n", "#!/bin/sh\necho\n"),
        (b"#!/bin/sh\nprintf 'a\r\n'\n", "#!/bin/sh\nprintf 'a\r\n'\n"),
        (b"\xef\xbb\xbf\n  #!/bin/sh\n", "#!/bin/sh\n"),
        ("#!/bin/sh\r\n".encode("utf-16"), "#!/bin/sh\n"),
        (b"#!/opt/bootstrap-agent/bin/python3 -u\n", "#!/opt/bootstrap-agent/bin/python3 -u\n"),
        (b"#!/usr/bin/env bootstrap-agent\r\nsteps: []\r\n", None),
        (b"#!/usr/bin/env -S bootstrap-agent run --after-cloud-init\nsteps: []\n", None),
    ],
)
def test_what_is_a_script_however_it_was_saved(saved, script):
    steps = Loader(lambda *_: None).load(Document("old", decode(saved, "old"))).sections["steps"]
    assert [step.options["script"] for step in steps] == ([script] if script else [])
