"""What `validate`, `policy` and `rehearse` catch with no instance."""

import json
import shlex

import pytest

SIZE = {"aws": "autoscaling.DescribeAutoScalingGroups", "query": "length(AutoScalingGroups)", "capture": "size"}


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("- aws: ec2.DescribeTgas", ':2:3: aws: ec2 has no "DescribeTgas"; did you mean "DescribeTags"?'),
        ("- {aws: ec2.DescribeTags, with: {Filtres: []}}", 'did you mean "Filters"?'),
        ("- aws: ec2.AttachVolume", 'needs "Device"'),
        ("- {aws: ec2.DescribeTags, with: {MaxResults: many}}", "MaxResults must be of the type integer"),
        ("- {aws: ec2.DescribeTags, waiter: VolumeInUse}", "polls DescribeVolumes"),
        ("- {aws: ec2.DescribeTags, query: 'a['}", "query: "),
        ("- {aws: ec2.DescribeTags, query: 'lenght(Tags)'}", "no function lenght()"),
        ("- attach: address", "needs tags or an id"),
        ("- {attach: volume, id: vol-1}", "needs a device"),
        ("- {file: /a, content: '{{ item }}'}", "needs `each`"),
        ("- {run: 'echo {{ item }}', each: [a]}", "env"),
    ],
)
def test_validate_refuses(in_process, host, steps, expected):
    result = in_process("validate", host.config(f"steps:\n{steps}\n"))
    assert result.code == 1, result.output
    assert expected in result.output, result.output


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("- run: |\n    true\n    if true; fi", ":4:1: warning: the script's line 2: syntax error"),
        ("- {edit: /etc/a.ini, merge: {a: 1}}", ":2:29: warning: merge takes JSON or YAML"),
        ("- {directory: /a, owner: app}\n- user: app", ':2:26: warning: user "app" is made only by a later step'),
    ],
)
def test_validate_warns(in_process, host, steps, expected):
    result = in_process("validate", host.config(f"steps:\n{steps}\n"))
    assert result.code == 0, result.output
    assert expected in result.output


@pytest.mark.parametrize(
    "steps",
    [
        "- user: app\n- {directory: /a, owner: 'app:app'}",
        "- run: |\n    #!/usr/bin/python3\n    print(1)",
        "- run: |\n    true\n    exit 0\n    a (payload",
        "- run: touch $WORK/ran",
    ],
)
def test_validate_passes_sound_steps_without_running_them(in_process, host, steps):
    result = in_process("validate", host.config(f"steps:\n{steps}\n"))
    assert result.code == 0, result.output
    assert "warning" not in result.output
    assert not (host.work / "ran").exists()


def test_policy_narrows_what_it_can_and_says_what_it_cannot(in_process, host):
    steps = [
        {"aws": "s3api.head-object", "with": {"Bucket": "b", "Key": "{{ item }}"}, "each": ["k", "l"]},
        {"aws": "sqs.ListQueues"},
        {"attach": "volume", "tags": {"Cluster": "search"}, "device": "/dev/xvdh"},
    ]

    result = in_process("policy", host.config({"steps": steps}), "--region=eu-west-1", "--account=111122223333")

    calls = [statement for statement in json.loads(result.stdout)["Statement"] if statement["Sid"].startswith("Call")]
    arn = "arn:aws:ec2:eu-west-1:111122223333"
    assert [(statement["Action"], statement["Resource"], statement.get("Condition")) for statement in calls] == [
        (["s3:GetObject"], ["arn:aws:s3:::b/k", "arn:aws:s3:::b/l"], None),
        (["sqs:ListQueues"], ["*"], None),
        (["ec2:DescribeVolumes"], ["*"], None),
        (["ec2:AttachVolume"], [f"{arn}:volume/*"], {"StringLike": {"aws:ResourceTag/Cluster": ["search"]}}),
        (["ec2:AttachVolume"], [f"{arn}:instance/*"], None),
    ]
    assert "IAM calls it s3:GetObject" in result.stderr
    assert "sqs.ListQueues: its resource cannot" in result.stderr


@pytest.mark.parametrize(
    ("call", "given", "action", "ending"),
    [
        ("s3.GetObject", {"Bucket": "b", "Key": "k", "VersionId": "1"}, "s3:GetObjectVersion", ":b/k"),
        ("s3.CreateMultipartUpload", {"Bucket": "b", "Key": "k"}, "s3:PutObject", ":b/k"),
        ("ssm.GetParameter", {"Name": "/a/b:3"}, "ssm:GetParameter", ":parameter/a/b"),
        ("lambda.Invoke", {"FunctionName": "f", "Qualifier": "live"}, "lambda:InvokeFunction", ":function:f:live"),
        ("secretsmanager.DescribeSecret", {"SecretId": "arn:aws:a:b:1:secret:s"}, "secretsmanager:DescribeSecret", "?"),
    ],
)
def test_policy_names_a_call_as_iam_does(in_process, host, call, given, action, ending):
    result = in_process("policy", host.config({"steps": [{"aws": call, "with": given}]}))

    statement = json.loads(result.stdout)["Statement"][-1]
    assert statement["Action"] == [action]
    assert statement["Resource"][-1].endswith(ending)


def test_strict_fails_each_step_that_lacks_a_value_and_the_flags_that_it_suggests_work_when_pasted(offline):
    branches = {
        "when": {"run": "true", "when": "vars.x != 'a'"},
        "each": {"run": "true", "each": "{{ ['a'] if vars.x == 'a' else [] }}"},
        "if": {"file": "/a", "content": "{% if vars.x == 'a' %}b{% endif %}"},
        "branch": {"run": "true", "when": "vars.size == 1"},
    }
    lookups = {
        "user": {"file": "/a", "content": "{{ secret('db', 'user') }}"},
        "password": {"file": "/a", "content": "{{ secret('db', 'password') }}"},
        "tag": {"file": "/a", "content": "{{ tag('A b') }}"},
    }
    cases = [{**step, "name": name, "always": True} for name, step in {**branches, **lookups}.items()]
    config = offline.config({"steps": [{"run": "true", "capture": "x"}, SIZE, *cases]})

    lacking = offline.agent("rehearse", config, "--strict", "--json")

    report = json.loads(lacking.stdout)
    failed = {step["name"]: step["reason"]["code"] for step in report["status"]["steps"] if step["state"] == "failed"}
    assert lacking.code == 1
    assert set(failed) == {*branches, *lookups}
    assert [name for name in failed if failed[name] == "input_unknown"] == list(branches)
    suggested = report["not_supplied"]
    assert suggested[:2] == ["--var x=VALUE", "--reply autoscaling.DescribeAutoScalingGroups=FILE"]

    reply = offline.config('{"AutoScalingGroups": [{}]}', "reply.json")
    suggested[1] = f"--reply autoscaling.describe-auto-scaling-groups={shlex.quote(reply)}"
    supplied = offline.agent("rehearse", config, "--strict", *shlex.split(" ".join(suggested)))

    assert supplied.code == 0, supplied.output
    assert 'would run step "branch"' in supplied.stdout, supplied.output


def test_rehearse_enforces_a_policy_and_answers_in_json(offline):
    statement = {"Effect": "Allow", "NotAction": "autoscaling:DescribeAutoScalingGroups", "Resource": "*"}
    policy = offline.config({"Statement": statement}, "policy.json")

    result = offline.agent("rehearse", offline.config({"steps": [SIZE]}), "--policy", policy, "--json")

    report = json.loads(result.stdout)
    assert result.code == 1
    assert report["exit_code"] == 1
    assert report["heard"]["cloudformation"] == ["FAILURE"]
    assert report["status"]["reason"]["code"] == "access_denied"
