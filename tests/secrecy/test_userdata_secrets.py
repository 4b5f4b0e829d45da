"""Secrets that only the userdata has, which the agent learns from its text and its trace."""

import pytest
from harness.cloud_init import start_cloud_init
from harness.leaks import EVIDENCE, Generator, exits, leaks, prepare
from harness.verdicts import FAILURE, heard

LINE = f"bootstrap-agent run --after-cloud-init --evidence {EVIDENCE}"
TRACED = """
TOKEN=$(cat $WORK/token)
seq 300
export DB_PASSWORD="$(cat $WORK/other)"
false join "$TOKEN" "$DB_PASSWORD"
"""
TRACING_USERDATA = {
    "bash": f"{LINE}\nbash -x $WORK/traced",
    "sh": f"{LINE}\nsh -x $WORK/traced",
    "redirected": f"{LINE}\nexec >LOG 2>&1\nbash -x $WORK/traced",
    "redirected-group": f"{LINE}\n{{\nbash -x $WORK/traced\n}} >LOG 2>&1",
    "run-script": f"bootstrap-agent run --evidence {EVIDENCE} $WORK/traced",
}


@pytest.fixture
def generator(host, fleet):
    prepare(host, fleet)
    return Generator(7)


def summary_line(texts):
    [line] = [text for name, text in texts.items() if name.endswith("-launch-failed.json")]
    return line


@pytest.mark.parametrize("way", TRACING_USERDATA)
def test_a_value_that_userdata_traces_is_masked_long_after_its_assignment(host, fleet, generator, way):
    (host.work / "token").write_text(generator.plain())
    (host.work / "other").write_text(generator.plain())
    (host.work / "traced").write_text(f"#!/bin/bash -x{TRACED}")

    start_cloud_init(host, TRACING_USERDATA[way].replace("LOG", str(host.work / "user-data.log")))

    assert heard(fleet) == FAILURE
    texts = exits(host, fleet)
    assert leaks(generator, texts) == {}
    assert "+ false join *** ***" in summary_line(texts)


def test_a_secret_that_any_part_writes_out_is_masked_where_a_script_prints_it(host, fleet, generator):
    in_config = generator.plain()
    (host.work / "stored").write_text(in_config)
    script = f"{LINE}\nTOKEN={generator.plain()}\necho refused $TOKEN $(cat $WORK/stored)\nexit 1"

    start_cloud_init(host, script, config={"password": in_config})

    assert heard(fleet) == FAILURE
    texts = exits(host, fleet)
    assert leaks(generator, texts) == {}
    assert "refused *** ***" in summary_line(texts)


def test_a_plain_runs_diagnostics_mask_what_the_userdata_printed_before_it(host, fleet, generator):
    config = host.config({"evidence": EVIDENCE, "steps": [{"run": "exit 1"}]})

    start_cloud_init(host, f"TOKEN={generator.plain()}\necho joined $TOKEN\nbootstrap-agent run {config}")

    assert heard(fleet) == FAILURE
    texts = exits(host, fleet)
    assert leaks(generator, texts) == {}
    diagnostics = texts[f"s3:boot/{fleet.instance.id}/diagnostics.txt"]
    assert "joined ***" in diagnostics or "as it took over" in diagnostics


@pytest.mark.parametrize(("opening", "closing"), [("{", "} >"), ("(", ") >>")])
def test_a_file_that_a_group_of_commands_writes_is_not_taken_for_the_scripts_log(
    host, fleet, generator, opening, closing
):
    (host.work / "fetched").write_text(generator.plain())
    lines = [LINE, opening, "cat $WORK/fetched", f"{closing} {host.work}/app.key", "echo the cause", "exit 1"]

    start_cloud_init(host, "\n".join(lines))

    assert heard(fleet) == FAILURE
    texts = exits(host, fleet)
    assert leaks(generator, texts) == {}
    assert "the cause" in summary_line(texts)
