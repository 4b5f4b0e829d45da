"""cfn-init writes `files` as templates rely on AWS's helper to do. One run writes them all."""

import os
import re
from types import SimpleNamespace

import pytest
from harness.cfn import metadata_file
from init_support import init_steps, mode_of

# Each name has its entry in the template, and then the text and the mode that the file must get under a umask of 027.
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


@pytest.fixture(scope="module")
def run(shared_offline):
    host = shared_offline
    work = host.work
    for name in ("was-file", "was-same", "was-same-with-backup", "target", "bystander"):
        (work / name).write_text("old")
        (work / name).chmod(0o604)
    (work / "was-same-with-backup.bak").write_text("older")
    (work / "was-directory/inside").mkdir(parents=True)
    for name in ("was-link", "z-right-link"):
        (work / name).symlink_to("bystander")

    entries = {f"WORK/{name}": entry for name, (entry, _, _) in FILES.items()}
    path = metadata_file(host, {"config": {"files": entries}})
    path.chmod(0o444)

    result = host.agent("cfn-init", path, "-c", "", umask=0o027)

    assert result.code == 0, result.output
    return SimpleNamespace(host=host, work=work, metadata_path=path, result=result)


@pytest.mark.parametrize("name", FILES)
def test_a_file_gets_its_text_and_mode(run, name):
    _, text, mode = FILES[name]
    assert (run.work / name).read_bytes().decode() == text
    assert mode_of(run.work / name) == mode


def test_the_only_output_is_a_warning_of_the_ignored_encoding(run):
    assert run.result.stdout == ""
    assert re.fullmatch('warning: .*: the encoding "utf-8" is ignored: only "base64" is decoded\n', run.result.stderr)


@pytest.mark.parametrize(
    ("name", "text"), [("was-file", "old"), ("was-same", "old"), ("was-same-with-backup", "older")]
)
def test_a_file_is_backed_up_unless_it_is_unchanged_and_has_a_backup(run, name, text):
    assert (run.work / f"{name}.bak").read_text() == text


def test_a_directory_in_the_way_becomes_the_backup(run):
    assert (run.work / "was-directory.bak/inside").is_dir()


def test_a_link_in_the_way_becomes_the_backup(run):
    assert os.readlink(run.work / "was-link.bak") == "bystander"


def test_a_mode_that_starts_with_120_makes_a_link(run):
    assert os.readlink(run.work / "z-link") == "target"


def test_only_what_was_right_already_counts_as_unchanged(run):
    unchanged = {os.path.basename(name) for name, step in init_steps(run.host).items() if not step["changed"]}
    assert unchanged == {"was-same", "was-same-with-backup", "z-right-link"}


def test_the_metadata_is_saved_privately(run):
    saved = run.host.root / "var/lib/cfn-init/data/metadata.json"
    assert saved.read_text() == run.metadata_path.read_text()
    assert mode_of(saved) == 0o600


def test_the_callers_umask_does_not_close_the_runs_own_directory(run):
    assert mode_of(run.host.state / "runs/cfn_init") == 0o755
