"""`validate` checks the Init blocks of CloudFormation templates."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PUBLIC_TEMPLATES = ROOT.parent / "shared/cfn-templates"

# Each line with a comment must get that problem, and no other line may get any.
TEMPLATE = """\
Resources:
  Bucket: {Type: AWS::S3::Bucket}
  Unknown:
    Metadata:
      AWS::CloudFormation::Init: !If [Big, {config: {}}, !Ref AWS::NoValue]
  Fn::ForEach::Servers:  # warning: not checked: the groups, hooks and policies
    - Name
    - [A, B]
    - Server${Name}:
        Metadata:
          AWS::CloudFormation::Init: {}  # is empty
  Included:
    Metadata:
      AWS::CloudFormation::Init:
        configSets: {default: [elsewhere]}
        Fn::Transform: {Name: AWS::Include}
  Server:
    Metadata:
      AWS::CloudFormation::Authentication:
        role: {type: S3, roleName: !Ref Role, buckets: !Split [",", !Ref Buckets]}
        half: {type: basic, username: me}  # warning: the authentication "half" is ignored
      AWS::CloudFormation::Init:
        configSets:
          default: [good, !If [Big, bad, !Ref AWS::NoValue], {ConfigSet: !Ref Set}]
          typo: [god]  # no config "god"; did you mean "good"?
          loop: {ConfigSet: loop}  # a cycle: loop -> loop
          odd: [{Set: x}]  # a config set holds names
        good:
          packages: {yum: {a: [], b: !Ref Version, c: [!Ref Version]}, rpm: !If [Big, {}, {}]}
          users: {app: {uid: !Ref Uid, groups: [!Ref Group]}}
          sources: {/opt/app: !Sub "https://${Bucket}.s3.amazonaws.com/app.zip"}
          files:
            /a: {content: {Fn::Join: ["", ["{{ x", "{%"]]}, mode: 000644, encoding: base64}
            /b: {source: {Ref: Url}, mode: !Ref Mode, authentication: role, context: !Ref Context}
            /c: !If [Big, {content: x}, !Ref AWS::NoValue]
          commands:
            a: {command: [echo, !GetAtt Bucket.Arn], env: {A: !Ref A}, ignoreErrors: !Ref Lax}
          services: {systemd: {app: {files: [/a, !Ref Path], packages: {rpm: [maybe]}}}}
        bad:
          Commands: {}  # warning: the section "Commands" is ignored; did you mean "commands"?
          groups: [app]  # "groups" must be a mapping
          users: {app: {uid: many}}  # uid: must be a whole number
          packages: {apt: {--purge: []}}  # with no "-" first
          sources: {/opt: s3://bucket/app.zip}  # s3:// is not accepted
          files:
            relative: {content: x}  # must be the absolute path
            /nothing: {mode: "644"}  # content: is missing
            /mode: {content: x, mode: rw-r--r--}  # is not an octal mode
            /encoding: {content: x, encoding: gzip}  # warning: the encoding "gzip" is ignored
            /base64: {content: x, encoding: base64}  # is not base64
            /ftp: {source: ftp://host/file}  # must be an http:// or https:// URL
            /auth: {source: https://host/file, authentication: rol}  # warning: AWS::CloudFormation::Auth
            /tag: {content: !Embed file}  # warning: !Embed is not one of CloudFormation's own
            /tag: {content: x}  # warning: "/tag" is repeated
          commands:
            none: {test: "true"}  # command: is missing
            map: {command: {echo: x}}  # command: must be text or a list
          services: {sysvinit: {app: {files: [/a]}}}  # warning: "/a" never restarts app
"""


def test_each_fault_is_found_on_its_line_and_intrinsics_pass(offline):
    result = offline.agent("validate", offline.config(TEMPLATE))

    expected = {}
    for number, line in enumerate(TEMPLATE.splitlines(), start=1):
        _, _, comment = line.partition("  # ")
        if comment:
            expected[number] = comment
    problems = [re.match(r".*?:(\d+):\d+: (.*)", line).groups() for line in result.stdout.splitlines()]

    assert result.code == 1
    assert [int(number) for number, _ in problems] == list(expected), result.stdout
    for number, message in problems:
        assert expected[int(number)] in message
        assert message.startswith("warning") == expected[int(number)].startswith("warning")


def test_valid_templates_metadata_and_configs_exit_0(offline):
    metadata = {"AWS::CloudFormation::Init": {"config": {"files": {"/a": {"content": {"Ref": "A"}, "mode": 644}}}}}
    files = [
        ROOT / "tests/boot/every-section.yaml",
        offline.config(json.dumps({"Resources": {"A": {"Metadata": metadata}}}, indent="\t").encode(), "template.json"),
        offline.config(metadata, "metadata.json"),
        offline.config("steps: [{run: echo Resources}]"),
    ]

    result = offline.agent("validate", *files)

    assert (result.code, result.stderr) == (0, "")
    verdicts = [line for line in result.stdout.splitlines() if "does not call `bootstrap-agent run`" not in line]
    assert verdicts == [f"{file}: valid" for file in files]


@pytest.mark.skipif(not PUBLIC_TEMPLATES.is_dir(), reason="the public templates are not beside this checkout")
def test_public_templates_validate(offline):
    files = [*PUBLIC_TEMPLATES.glob("*.yaml"), *PUBLIC_TEMPLATES.glob("*.json")]

    lines = offline.agent("validate", *files).stdout.splitlines()

    assert not [line for line in lines if "nothing was checked" in line]
    assert len([line for line in lines if line.endswith(": valid")]) == len(files) - 1
    [fault] = [line for line in lines if not line.endswith(": valid") and ": warning: " not in line]
    assert re.search(r"aws-ec2-wait-condition.json:\d+:\d+: AWS::CloudFormation::Init is empty", fault)
