"""Follows a section of the manual: applies the edits that each of its steps shows."""

import re
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
PLAIN = Path(__file__).with_name("plain")
BUCKET = "acme-logs"
EVIDENCE = f"s3://{BUCKET}/boot/"


def section(heading, page="existing-group.md"):
    text = (REPOSITORY / "docs" / page).read_text()
    return re.search(rf"(?ms)^#+ {re.escape(heading)}\n(.*?)(?=^##|\Z)", text)[1]


def blocks(text, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def follow(instructions, source):
    """Return the source as it is at first, under "plain", and after each step, under the step's name."""
    versions = {"plain": source}
    for step, text in re.findall(r"(?ms)^\*\*(\w+)\.\*\*(.*?)(?=^\*\*\w+\.\*\*|\Z)", instructions):
        for diff in blocks(text, "diff"):
            source = patched(source, diff)
        for stage in re.findall(r'Set `stage` to `"(\w+)"`', text):
            source = with_stage(source, stage)
        versions[step.lower()] = source
    return versions


def with_stage(source, stage):
    return re.sub(r'(stage\W+)"\w+"', rf'\1"{stage}"', source)


def patched(source, diff):
    """A diff that only adds lines, with none around them, adds them at the end."""
    lines = diff.splitlines(keepends=True)
    old = "".join(line[1:] for line in lines if not line.startswith("+"))
    new = "".join(line[1:] for line in lines if not line.startswith("-"))
    if not old:
        return f"{source}\n{new}"
    assert source.count(old) == 1, f"the page's diff does not fit:\n{diff}"
    return source.replace(old, new)
