"""Configs are read as people write and save them, and each mistake is reported with its place."""

import contextlib
import gzip
import json
import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.config.loader import Document, Loader
from agent.config.problems import ConfigError
from agent.config.reader import Reader
from agent.config.settings import Controls, HealthCheck, HookSignal, Settings, Signals
from agent.config.text import decode
from agent.durations import parse_duration
from agent.steps.kinds import KINDS, action_of
from agent.steps.options import options_of

# Each case is a config, and the start of each problem that `validate` must list for it, in order.
MISTAKES = {
    "all at once": (
        "dedline: 5m\nsteps:\n  - file: etc/x\n    content: x\n    mode: 0400\n"
        "  - fech: s3://b/k\n  - run: x\n    run: y\n",
        [
            '1:1: unknown key "dedline"; did you mean "deadline"?',
            '3:11: file: "etc/x" must be an absolute path',
            '5:11: mode: must be quoted, as YAML tools disagree on such numbers: mode: "0400"',
            '6:5: unknown step kind "fech"; did you mean "fetch"?',
            '8:5: "run" is repeated (first on line 7)',
        ],
    ),
    "tab": ("steps:\n\t- run: x\n", ["2:1: this line is indented with a tab"]),
    "fence": ("```yaml\nsteps: []\n```\n", ["1:1: this is a Markdown fence"]),
    "pasted": ("deadline:\u00a05m\nsteps: []\n", ["2:6: there is a no-break space"]),
    "cloud-config": ("#cloud-config\nruncmd: ls\n", ["2:9: runcmd is not a list"]),
    "script": ("#!\nyum install -y x\n", ["1:1: the #! line must name an interpreter"]),
    "list": ("- run: x\n", ["1:1: a config is a mapping with a key `steps`, but this is a list"]),
    "latin-1": ("steps: []\n# café\n".encode("latin-1"), ["2:6: byte 0xE9 is not UTF-8 text"]),
    "empty": (b"", ["1:1: the config is empty"]),
    "binary": (b"\x7fELF\0\0\1", ["1:1: this is binary"]),
    "control": ("steps: []\n# \x07\n", ["2:3: control character U+0007"]),
    "two documents": ("steps: []\n---\nsteps: []\n", ["3:1: a second YAML document"]),
    "bare braces": ("steps:\n  - directory: {{ vars.x }}\n", ["2:16: a value that starts with {{ needs quotes"]),
    "colon": ("steps:\n  - run: echo a: b\n", ["2:16: not valid YAML"]),
    "negation": ("steps:\n  - run: ! grep -q x /f\n", ["2:10: YAML reads ! as a tag"]),
    "test": ("steps:\n  - run: [ -f /x ]\n", ["2:10: run: as a list must start with a program"]),
    "expression in shell": ("steps:\n  - run: echo {{ instance.id }}\n", ["2:10: shell text is never expanded"]),
    "expressions": (
        "vars: {stage: a}\nsteps:\n- directory: /{{ instance.regoin }}\n"
        "- directory: /{{ vars.stgae }}\n- directory: /{{ .Id }}\n",
        [
            '3:14: there is no instance.regoin; did you mean "region"?',
            '4:14: vars.stgae is not declared; did you mean "stage"?',
            "5:14: bad expression",
        ],
    ),
    "computed mappings": (
        "vars: '{{ ssm(\"a\") | from_json }}'\nenv: '{{ ssm(\"b\") | from_json }}'\n",
        ["1:7: vars: cannot be one expression", "2:6: env: cannot be one expression"],
    ),
    "when": ("steps:\n- {run: x, when: '{{ true }}'}\n", ["2:18: when: is a bare expression"]),
    "options": (
        "steps:\n- {fetch: 'http://example.com/x', to: /x}\n- {link: /x}\n"
        "- {run: x, timeout: 5 min, retries: -1}\n- {file: /x, content: }\n",
        ["2:4: fetch: anyone on the path", '3:3: "to" is missing', "4:21: timeout:", "4:37: retries:", "5:2"],
    ),
    "names": (
        "steps:\n- {name: a, run: x}\n- {name: a, run: x}\n- {name: b, run: x, needs: [aa]}\n",
        ['3:3: the name "a" is taken', '4:3: step "b" refers to "aa"'],
    ),
    "cycle": (
        "steps:\n- {name: a, run: x, needs: [b]}\n- {name: b, run: x}\n",
        ['2:3: the steps form a cycle: "a" waits for "b" waits for "a"'],
    ),
    "signals": (
        "signals: {lifecycle: {hok: x}, codedeploy: 3}\n",
        ['1:23: unknown key "hok"', "1:44: codedeploy: must be true"],
    ),
    "self-include": ("include: self-include.yaml\n", ["1:10: the includes form a cycle"]),
    "too deep": ("vars: {a: " + "[" * 900 + "]" * 900 + "}", ["1:60: nesting may be 50 levels deep"]),
    "too large": (gzip.compress(b"#" * 50_000_000), ["1:1: a config may be 4 MiB at most"]),
    "too many aliases": (
        "x-0: &a0 [x]\n" + "".join(f"x-{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 30)),
        ["7:21: with its aliases expanded"],
    ),
    "too many steps": ("steps:\n" + "- run: x\n" * 10_001, ["10002:3: steps may hold 10,000 steps at most"]),
}


@pytest.fixture(scope="module")
def validated(shared_offline):
    """The result of one `validate` that is given every mistaken config, and a file that does not exist."""
    for name, (text, _) in MISTAKES.items():
        data = text if isinstance(text, bytes) else text.encode()
        shared_offline.config(data, f"{name}.yaml")
    files = [f"{name}.yaml" for name in MISTAKES]
    return shared_offline.agent("validate", *files, "absent.yaml")


@pytest.mark.parametrize("name", MISTAKES)
def test_validate_lists_every_problem_with_its_place(validated, name):
    _, expected_starts = MISTAKES[name]

    problems = re.findall(rf"^{name}\.yaml:(.*)", validated.stdout, re.MULTILINE)

    assert len(problems) == len(expected_starts), problems
    for problem, start in zip(problems, expected_starts):
        assert problem.startswith(start)


def test_validate_reports_a_file_that_does_not_exist(validated):
    assert "absent.yaml:1:1: there is no config" in validated.stdout


def test_validate_exits_1_after_any_error(validated):
    assert validated.code == 1


@pytest.mark.parametrize(
    "config",
    ["include: s3://b/base.yaml\nsteps: [{run: x, needs: [theirs]}]", "steps: [{directory: '/{{ vars.stage }}'}]"],
    ids=["a remote include", "an undeclared var"],
)
def test_validate_only_warns_of_what_it_cannot_know_offline(offline, config):
    result = offline.agent("validate", offline.config(config))

    assert result.code == 0
    assert result.stdout.count(": warning: ") == 1
    assert result.stdout.count(": valid\n") == 1


@pytest.mark.parametrize(
    ("region", "step", "is_warned"),
    [("eu-west-3", {}, True), ("eu-west-3", {"region": "eu-west-3"}, False), ("{{ instance.region }}", {}, False)],
)
def test_validate_warns_that_env_does_not_move_an_aws_step(offline, region, step, is_warned):
    config = {"env": {"AWS_DEFAULT_REGION": region}, "steps": [{"aws": "sts.GetCallerIdentity", **step}]}
    result = offline.agent("validate", offline.config(config))
    assert result.code == 0
    assert ("goes to the instance's region" in result.stdout) is is_warned


@pytest.mark.parametrize("key", ["env", "vars"])
def test_a_launch_whose_mapping_is_one_expression_fails_as_an_invalid_config(offline, key):
    reason = offline.fail({key: "{{ {'A': 'b'} }}", "steps": [{"run": "true"}]})

    assert reason["code"] == "config_invalid"
    assert f"{key}: cannot be one expression" in reason["message"]


def test_a_config_gives_the_same_result_however_it_was_saved(offline):
    # Other YAML readers would give most of these a type, and so change their text.
    words = ["on", "no", "1.10", "0644", "22:22", "2024-01-02", "1e3", "0x1F", "1_000", "né 日本 😀"]
    env = {f"V{index}": word for index, word in enumerate(words)}
    references = " ".join(f"${name}" for name in env)
    script = f"#!/bin/sh\necho {references} >> $WORK/né\n"

    variables = "".join(f"      {name}: {word}\n" for name, word in env.items())
    block = "".join(f"      {line}\n" for line in script.splitlines())
    text = f"steps:\n  - run: |\n{block}    env:\n{variables}"
    as_data = {"steps": [{"run": script, "env": env}]}
    forms = [
        text.encode(),
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.replace("\n", "\r\n").encode("utf-16"),
        b"\xfe\xff" + text.encode("utf-16-be"),
        gzip.compress(f"---\n{text}...\n".encode()),
        f"x-base: &base\n    env:\n{variables}steps:\n  - <<: *base\n    run: |\n{block}".encode(),
        json.dumps(as_data, indent="\t").encode(),
    ]
    for index, form in enumerate(forms):
        offline.config(form, f"{index}.yaml")

    ascii_locale = {"LC_ALL": "POSIX", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    offline.succeed({"include": [f"{index}.yaml" for index in range(len(forms))]}, env=ascii_locale)

    assert offline.lines("né") == [" ".join(words)] * len(forms)


def test_includes_nest_come_first_and_are_overridden(host, aws):
    def config(name, **settings):
        return json.dumps({"steps": [{"name": name, "run": "echo $A$B >> $WORK/env"}], **settings}).encode()

    aws.instance.tags["Role"] = "web"
    aws.s3.put("boot", "base.yaml", config("base", env={"A": "base", "B": "base"}, on_failure="keep"))
    aws.s3.put("boot", "roles/web.yaml", config("web", include="../base.yaml", env={"B": "web"}))
    steps = host.succeed(
        config("own", include=["s3://boot/roles/{{ tag('Role') }}.yaml", "s3://boot/base.yaml"], env={"A": "own"})
    )
    assert list(steps) == ["base", "web", "own"]
    assert host.lines("env") == ["ownweb"] * 3


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("90s", 90), ("5m", 300), ("1h30m", 5400), ("PT5M", 300), ("0.5", 0.5)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


TEXT = st.text(max_size=8)
DATA = st.recursive(
    TEXT, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3), max_leaves=8
)


@given(
    data=st.dictionaries(TEXT, DATA, min_size=1, max_size=3),
    write=st.sampled_from([json.dumps, yaml.safe_dump, lambda data: json.dumps(data, indent="\t")]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    ending=st.sampled_from(["\n", "\r\n"]),
    pack=st.sampled_from([bytes, gzip.compress]),
)
def test_the_reader_gives_back_what_was_written(data, write, encoding, ending, pack):
    saved = pack(write(data).replace("\n", ending).encode(encoding))
    assert Reader(decode(saved, "test"), "test").read() == data


BLOCKS = [Settings, Signals, HookSignal, HealthCheck, Controls]
OPTION_KEYS = {key for block in BLOCKS for key in options_of(block)}
WORDS = st.sampled_from(sorted(OPTION_KEYS.union(KINDS)))
SCALARS = st.sampled_from(
    [None, True, 1, "", "/x", "s3://b/", "tcp://[", "https://x:y", "{{ vars.a }}", "{{", "(", "\0"]
)
SHAPES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3), max_leaves=6
)


def steps_of_kind(kind):
    """Give the kind's subject, and any of its other options, a value of any shape."""
    other_keys = [key for key in options_of(action_of(kind)) if key != kind]
    optional = dict.fromkeys([*other_keys, "needs", "when"], SHAPES)
    return st.fixed_dictionaries({kind: SHAPES}, optional=optional)


STEPS = st.sampled_from(KINDS).flatmap(steps_of_kind)


@settings(max_examples=200)
@given(
    top=st.dictionaries(WORDS, SHAPES, max_size=2),
    steps=st.lists(STEPS | SHAPES, max_size=2),
)
def test_any_shape_is_a_plan_or_a_list_of_problems(top, steps):
    loader = Loader(include=lambda item, parent, settings: None)
    plan = None
    with contextlib.suppress(ConfigError):
        plan = loader.load(Document("test", yaml.safe_dump({"steps": steps, **top})))

    has_errors = any(not problem.warning for problem in loader.problems)
    assert (plan is None) == has_errors
