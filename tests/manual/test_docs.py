"""The manual agrees with the product."""

import os
import re
from pathlib import Path
from unittest import mock

import pytest

from agent.cli.main import COMMANDS, _dispatch

REPOSITORY = Path(__file__).parents[2]
PAGES = [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md"), *REPOSITORY.glob("cloud-init/*.md")]
# These end a command other than `run`, so no status ever holds them.
NOT_REASONS = {"bad_flags", "busy", "input_unknown", "no_such_step", "not_applied", "never_ran", "os_error"}


def test_every_config_in_the_docs_is_valid(offline):
    blocks = [block for page in PAGES for block in re.findall(r"^```yaml\n(.*?)^```", page.read_text(), re.M | re.S)]
    configs = [block for block in blocks if re.search(r"^(steps|signals|on_\w+|health):", block, re.M)]
    assert len(configs) >= 6
    result = offline.agent("validate", *(offline.config(text, f"{n}.yaml") for n, text in enumerate(configs)))
    assert result.code == 0, result.output


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], page.name


def test_the_readme_lists_every_page():
    readme = (REPOSITORY / "README.md").read_text()
    assert [page.name for page in REPOSITORY.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_every_reason_code_is_explained():
    source = "".join(p.read_text() for p in REPOSITORY.glob("agent/**/*.py") if "rehearsal" not in p.parts)
    raised = set(re.findall(r"\b(?:AgentError|Stopped|Transient|Denied|Missing|Reason)\(\s*\"([a-z_]+)\"", source))
    page = (REPOSITORY / "docs/troubleshooting.md").read_text()
    assert len(raised) > 20
    assert sorted(code for code in raised - NOT_REASONS if f"`{code}`" not in page) == []


@pytest.fixture
def keep_umask():
    """cfn-init sets its own."""
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize("command", [name for name, (_, summary) in COMMANDS.items() if summary])
def test_every_command_is_listed_and_has_help_with_examples(offline, capfd, keep_umask, command):
    with mock.patch.dict(os.environ, offline.env, clear=True), pytest.raises(SystemExit) as ended:
        _dispatch([command, "--help"])
    assert not ended.value.code and "examples:" in capfd.readouterr().out
    assert f"`{command}" in (REPOSITORY / "docs/commands.md").read_text()
    assert not offline.root.exists()


def test_asking_run_for_help_is_not_a_boot(offline):
    result = offline.agent("run", "--help")
    assert (result.code, "examples:" in result.stdout, offline.root.exists()) == (0, True, False)
