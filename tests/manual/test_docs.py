"""The manual agrees with the product."""

import re
from pathlib import Path

import pytest

from agent.cli.main import COMMANDS

REPOSITORY = Path(__file__).parents[2]
PAGES = [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md"), *REPOSITORY.glob("cloud-init/*.md")]
PUBLIC_COMMANDS = [name for name, (_, summary) in COMMANDS.items() if summary]
# These end a command other than `run`, so no status ever holds them.
NOT_REASONS = {"bad_flags", "busy", "input_unknown", "no_such_step", "not_applied", "never_ran", "os_error"}


def test_every_config_in_the_docs_is_valid(offline):
    paths = []
    for page in PAGES:
        for block in re.findall(r"(?ms)^```yaml\n(.*?)^```", page.read_text()):
            is_config = re.search(r"(?m)^(steps|signals|on_\w+|health):", block)
            if is_config:
                paths.append(offline.config(block, f"{len(paths)}.yaml"))
    assert len(paths) >= 6

    result = offline.agent("validate", *paths)

    assert result.code == 0, result.output


def anchors_of(page):
    """Return the anchor that GitHub gives each heading."""
    anchors = []
    for heading in re.findall(r"(?m)^#+ (.*)", page.read_text()):
        words = re.sub(r"[^\w -]", "", heading)
        anchors.append(words.lower().replace(" ", "-"))
    return anchors


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in anchors_of(target)


def test_the_readme_lists_every_page():
    readme = (REPOSITORY / "README.md").read_text()
    assert [page.name for page in REPOSITORY.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_every_reason_code_is_explained():
    modules = [path for path in REPOSITORY.glob("agent/**/*.py") if "rehearsal" not in path.parts]
    source = "".join(path.read_text() for path in modules)
    raised = set(re.findall(r"\b(?:AgentError|Stopped|Transient|Denied|Missing|Reason)\(\s*\"([a-z_]+)\"", source))
    page = (REPOSITORY / "docs/troubleshooting.md").read_text()
    assert len(raised) > 20
    assert sorted(code for code in raised - NOT_REASONS if f"`{code}`" not in page) == []


@pytest.mark.parametrize("command", PUBLIC_COMMANDS)
def test_every_command_is_in_the_manual(command):
    assert f"`{command}" in (REPOSITORY / "docs/commands.md").read_text()


@pytest.mark.parametrize("command", PUBLIC_COMMANDS)
def test_every_command_has_help_with_examples_and_asking_for_it_changes_nothing(offline, command):
    result = offline.agent(command, "--help")

    assert result.code == 0
    assert "examples:" in result.stdout
    assert not offline.root.exists()


def test_each_file_and_function_that_the_architecture_names_is_there():
    text = (REPOSITORY / "docs/architecture.md").read_text()
    places = re.findall(r"`(\w+/\w+\.py)(?::([\w.]+))?`(?:: ((?:`[\w.]+`,? ?)+))?", text)
    assert places

    for path, name, more_names in places:
        source = (REPOSITORY / "agent" / path).read_text()
        for word in re.findall(r"\w+", f"{name} {more_names}"):
            assert re.search(rf"\b(def|class) {word}\b", source), f"{path} has no {word}"
