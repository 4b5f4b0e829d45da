"""A launch template that names a version of its config can be rolled back to."""

import json

from harness import Host

RELEASE = """
include: ["base.yaml?versionId={base}"]
steps:
  - {{fetch: "s3://boot/app.conf?versionId={conf}", to: WORK/, template: true}}
  - run: grep -x good $WORK/app.conf
"""


def publish(host, aws, conf):
    """Every release overwrites the same three keys."""
    base = aws.s3.put("boot", "base.yaml", json.dumps({"vars": {"word": conf}}).encode())
    template = aws.s3.put("boot", "app.conf", b"{{ vars.word }}{{ ssm('/%s') }}" % conf.encode())
    aws.parameters.put(f"/{conf}", "\n")
    with open(host.config(RELEASE.format(base=base.version, conf=template.version)), "rb") as file:
        config = aws.s3.put("boot", "web.yaml", file.read())
    return f"s3://boot/web.yaml?versionId={config.version}"


def test_a_rollback_boots_the_old_config_with_the_role_of_the_new(host, aws, tmp_path):
    aws.s3.versioned.add("boot")
    good = publish(host, aws, "good")
    broken = publish(host, aws, "broken")
    aws.policy = json.loads(host.agent("policy", broken, env=aws.user_credentials).stdout)
    actions = {statement["Sid"]: statement["Action"] for statement in aws.policy["Statement"]}
    s3_actions = [names for names in actions.values() if names[0].startswith("s3:")]
    assert s3_actions == [["s3:GetObjectVersion"]]
    aws.policy["Statement"].append({"Effect": "Allow", "Action": "ssm:GetParameter", "Resource": "*/good"})

    aws.add_stack()
    with Host(tmp_path / "replaced", {**aws.environment(), "WORK": str(host.work)}) as first:
        assert first.agent("run", broken).code == 1
        assert aws.stack.signals == ["FAILURE"]
    assert host.lines("app.conf") == ["broken"]

    aws.add_stack()
    assert host.agent("run", good).code == 0
    assert aws.stack.signals == ["SUCCESS"]
    assert host.lines("app.conf") == ["good"]


def test_a_rehearsal_takes_a_version_from_its_flag_or_else_from_the_key(offline):
    config = offline.config(
        """
        steps:
          - {fetch: "s3://b/k?versionId=one", to: /a, template: true}
          - {fetch: "s3://b/k?versionId=two", to: /b, template: true}
        """
    )
    objects = {
        "s3://b/web.yaml?versionId=a=b": config,
        "s3://b/k": offline.config("the newest", "new"),
        "s3://b/k?versionId=one": offline.config("the first", "old"),
    }
    flags = [f"--object={url}={path}" for url, path in objects.items()]

    result = offline.agent("rehearse", "s3://b/web.yaml?versionId=a=b", *flags)

    assert result.code == 0, result.output
    assert 0 < result.stdout.index("the first") < result.stdout.index("the newest")
