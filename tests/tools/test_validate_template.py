"""`validate` checks a CloudFormation template's userdata, hooks, timeouts and role against each other."""

import base64
import json
import re
import textwrap
from pathlib import Path

import pytest

PUBLIC_TEMPLATES = Path(__file__).parents[3] / "shared/cfn-templates"
LINE = "bootstrap-agent run --after-cloud-init"
CALL = f"{LINE} --stack ${{AWS::StackName}} --resource Group"
SOUND = f"""\
Parameters:
  Given: {{Type: String}}
  Short: {{Type: String, Default: PT10M}}
  Stage: {{Type: String, Default: test}}
  Stored: {{Type: "AWS::SSM::Parameter::Value<String>", Default: PT1M}}
Mappings:
  Times: {{test: {{Pause: PT3M}}}}
Conditions:
  IsProd: !Equals [!Ref Stage, prod]
  IsTest: !Not [!Condition IsProd]
Resources:
  Role:
    Type: AWS::IAM::Role
    Properties:
      Policies:
        - PolicyName: agent
          PolicyDocument:
            Statement:
              - {{Effect: Allow, Action: "autoscaling:Describe*", Resource: "*"}}
              - Effect: Allow
                Action:
                  - autoscaling:CompleteLifecycleAction
                  - autoscaling:RecordLifecycleActionHeartbeat
                  - autoscaling:SetInstanceHealth
                Resource: arn:aws:autoscaling:*:*:autoScalingGroup:*
  Profile:
    Type: AWS::IAM::InstanceProfile
    Properties: {{Roles: [!Ref Role]}}
  Template:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateData:
        IamInstanceProfile: {{Arn: !GetAtt Profile.Arn}}
        UserData:
          Fn::Base64: !Sub |
            #!/bin/bash -e
            {CALL}
  Group:
    Type: AWS::AutoScaling::AutoScalingGroup
    CreationPolicy:
      ResourceSignal: {{Count: 2, Timeout: PT40M}}
    UpdatePolicy:
      AutoScalingRollingUpdate:
        WaitOnResourceSignals: true
        PauseTime: PT45M
    Properties:
      MinSize: 2
      LaunchTemplate: {{LaunchTemplateId: !Ref Template}}
      LifecycleHookSpecificationList:
        - LifecycleHookName: bootstrap-launch
          LifecycleTransition: autoscaling:EC2_INSTANCE_LAUNCHING
          HeartbeatTimeout: 300
          DefaultResult: ABANDON
"""
HOOKS = SOUND[SOUND.index("      LifecycleHookSpecificationList") :]
WAITS = SOUND[SOUND.index("    CreationPolicy") : SOUND.index("    Properties:\n      MinSize")]
POLICIES = SOUND[SOUND.index("      Policies") : SOUND.index("  Profile:")]
USERDATA = SOUND[SOUND.index("          Fn::Base64") : SOUND.index("  Group:")]
USES_TEMPLATE = "LaunchTemplate: {LaunchTemplateId: !Ref Template}"
COMPLETE = "                  - autoscaling:CompleteLifecycleAction\n"
GROUPS = "Resource: arn:aws:autoscaling:*:*:autoScalingGroup:*"
READS = '{Effect: Allow, Action: "autoscaling:Describe*", Resource: "*"}'
NO_COMPLETE = (COMPLETE, "")
NO_NAMES = (CALL, LINE)
ERROR = ""
WARNING = "warning: "
UNCHECKED = "warning: not checked: "


def edited(*edits, text=SOUND):
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


def flags(added):
    return CALL, f"{CALL} {added}"


def resource(text):
    return "Resources:\n", f"Resources:\n  {text}\n"


def statement(text):
    return READS, f"{READS}\n              - {text}"


def condition(text):
    return GROUPS, f"{GROUPS}\n                Condition: {text}"


def group_property(text):
    return "MinSize: 2", f"MinSize: 2\n      {text}"


def config(text):
    """Make a config the userdata."""
    first_line = "#!/usr/bin/env -S bootstrap-agent run --stack ${AWS::StackName} --resource Group"
    return USERDATA, "          Fn::Base64: !Sub |\n" + textwrap.indent(f"{first_line}\n{text}\n", " " * 12)


def separate_hook(name="LifecycleHookName: bootstrap-launch, ", more=""):
    transition = "LifecycleTransition: autoscaling:EC2_INSTANCE_LAUNCHING"
    properties = f"{{{name}AutoScalingGroupName: !Ref Group, {transition}}}"
    return resource(f"Hook: {{Type: AWS::AutoScaling::LifecycleHook, {more}Properties: {properties}}}")


def separate_policy(on):
    document = f"{{Statement: {{Effect: Allow, Action: autoscaling:CompleteLifecycleAction, Resource: {on}}}}}"
    return resource(
        f"Extra: {{Type: AWS::IAM::Policy, Properties: {{Roles: [!Ref Role], PolicyDocument: {document}}}}}"
    )


READS_TAGS = statement("{Effect: Allow, Action: 'ec2:DescribeTags', Resource: '*'}")


@pytest.fixture
def check(in_process, host):
    """Asserts the whole output. Each expected problem is its level, the text at its position, and some of its words."""

    def call(template, *expected, arguments=()):
        (host.directory / "stack").write_bytes(template.encode())
        result = in_process("validate", "stack", *arguments)
        problems = re.findall(r"(?m)^stack:(\d+):(\d+): ((?:warning: )?(?:not checked: )?)(.*)", result.stdout)

        assert len(problems) == len(expected), result.output
        for (line, column, level, message), (wanted_level, place, words) in zip(problems, expected):
            assert level == wanted_level, result.stdout
            assert template.split("\n")[int(line) - 1][int(column) - 1 :].startswith(place), result.stdout
            assert words in message
        has_error = any(level == ERROR for level, _, _ in expected)
        assert result.code == int(has_error)
        return result.stdout

    return call


def cases(**rows):
    return pytest.mark.parametrize(("edits", "expected"), rows.values(), ids=list(rows))


def test_a_sound_template_is_valid(offline):
    path = offline.config(SOUND.encode())

    assert offline.agent("validate", path) == (0, f"{path}: valid\n", "")


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_seven_mistakes_are_each_named_with_their_position(check, saved):
    template = edited(
        ("bootstrap-launch", "launch"),
        ("ABANDON", "CONTINUE"),
        ("PT40M", "PT5M"),
        ("Signals: true", "Signals: false"),
        ("--resource Group", "--resource Asg --redy nginx.service"),
        NO_COMPLETE,
    )

    output = check(
        saved(template),
        (WARNING, "Role:", "lacks autoscaling:CompleteLifecycleAction"),
        (ERROR, LINE, 'did you mean "--ready"?'),
        (ERROR, "--resource Asg", "no resource Asg to signal: write --resource Group"),
        (WARNING, "PT5M", "set it to PT35M"),
        (WARNING, "false", "set WaitOnResourceSignals: true"),
        (WARNING, "launch", "rename it, or give `run` --lifecycle-hook launch"),
        (WARNING, "CONTINUE", "set it to ABANDON"),
    )

    assert "stack: valid" not in output


@cases(
    named_by_flag=([("bootstrap-launch", "web-launch"), flags("--lifecycle-hook 'web-*'")], []),
    named_by_config=([("bootstrap-launch", "web"), config("signals: {lifecycle: {hook: web}}")], []),
    named_wrongly=([flags("--lifecycle-hook launch")], [(ERROR, "bootstrap-launch", "told to answer launch")]),
    partly_unknown=([("bootstrap-launch", "!Sub ${Given}-Bootstrap")], []),
    unknown=([("bootstrap-launch", "!Ref Given")], [(UNCHECKED, "!Ref Given", "whether the agent answers")]),
    same_parameter=([("bootstrap-launch", "!Ref Given"), flags("--lifecycle-hook ${Given}")], []),
    none=([(HOOKS, "")], [(WARNING, "Group:", "serves before its verdict")]),
    another_owners=(
        [("bootstrap-launch", "dns\n          NotificationTargetARN: !Ref Given")],
        [(WARNING, "Group:", "no launch hook for the agent")],
    ),
    abandons_by_default=([("          DefaultResult: ABANDON\n", "")], []),
    short_heartbeat=([("Timeout: 300", "Timeout: 30")], [(WARNING, "30", "while the instance starts")]),
    whole_wait=([(WAITS, ""), (CALL, f"{LINE} --deadline 9h"), READS_TAGS], [(WARNING, "300", "100 times")]),
    separate=([(HOOKS, ""), separate_hook()], []),
    separate_and_unnamed=([(HOOKS, ""), separate_hook(name="")], [(UNCHECKED, "{Auto", "made up at deployment")]),
    turned_off=([config("signals: {lifecycle: false}")], [(ERROR, "bootstrap-launch", "every launch is abandoned")]),
    no_call=([(CALL, "true"), (WAITS, ""), READS_TAGS], [(WARNING, "!Sub", "unless the image was made with")]),
    drain=([config("on_terminate: [{run: 'true'}]")], [(WARNING, "Group:", "nothing waits for on_terminate")]),
)
def test_hooks(check, edits, expected):
    check(edited(*edits), *expected)


def test_a_grace_period_must_cover_a_boot_that_no_hook_holds(check):
    template = edited((HOOKS, ""), group_property("HealthCheckType: ELB\n      HealthCheckGracePeriod: 200"))

    check(template, (WARNING, "Group:", "no launch hook"), (WARNING, "200", "still booting"))


WITH_HANDLE = [f"#!/bin/sh\n{CALL} --wait-handle ${{Url}}", {"Url": {"Fn::Base64": {"Ref": "Handle"}}}]
ENCODED_HANDLE = (USERDATA, f"          Fn::Base64: !Sub {json.dumps(WITH_HANDLE)}\n")
WAIT_CONDITION = (
    "Handle: {Type: AWS::CloudFormation::WaitConditionHandle}\n"
    "  Wait: {Type: AWS::CloudFormation::WaitCondition, Properties: {Handle: !Ref Handle, Timeout: 600}}"
)


@cases(
    no_time_to_start=([("PT45M", "PT30M")], [(WARNING, "PT30M", "the deadline of 30m")]),
    deadline_by_flag=([("PT45M", "PT15M"), flags("--deadline 10m")], []),
    deadline_by_config=([config("deadline: 40m")], [(WARNING, "PT40M", "set it to PT45M")]),
    default_pause=([("        PauseTime: PT45M\n", "")], [(WARNING, "WaitOn", "(left at its default) is 5m")]),
    pause_too_long=([("PT45M", "PT2H")], [(ERROR, "PT2H", "1h at most")]),
    unknown_pause=([("PT45M", "!Ref Given")], [(UNCHECKED, "!Ref Given", "PauseTime")]),
    stored_pause=([("PT45M", "!Ref Stored")], [(UNCHECKED, "!Ref Stored", "PauseTime")]),
    dynamic_pause=([("PT45M", "'{{resolve:ssm:pause}}'")], [(UNCHECKED, "'{{", "PauseTime")]),
    default_of_parameter=([("PT45M", "!Ref Short")], [(WARNING, "!Ref Short", "with the parameters' defaults")]),
    mapping=([("PT45M", "!FindInMap [Times, !Ref Stage, Pause]")], [(WARNING, "PT3M", "PauseTime is 3m")]),
    wait_handle=([resource(WAIT_CONDITION), flags("--wait-handle '${Handle}'")], [(WARNING, "600", "set it to 2100")]),
    encoded_wait_handle=([resource(WAIT_CONDITION), ENCODED_HANDLE], [(WARNING, "600", "set it to 2100")]),
    unknown_in_config=([config("deadline: ${Given}")], [(UNCHECKED, "#!", "a value that is not known here")]),
    replaced_whole=([("PT45M", "PT1M\n      AutoScalingReplacingUpdate: {WillReplace: true}")], []),
    count=([("Count: 2", "Count: 3")], [(WARNING, "3", "can time out")]),
)
def test_waits(check, edits, expected):
    check(edited(*edits), *expected)


@cases(
    stack_id=([("AWS::StackName", "AWS::StackId")], []),
    region=([("AWS::StackName", "AWS::Region")], [(ERROR, "--stack", "not the name of a stack")]),
    written_out=([("${AWS::StackName}", "web")], [(UNCHECKED, "--stack", "whether web is this stack")]),
    launch_template=([("resource Group", "resource Template")], [(ERROR, "--resource", "but Group waits")]),
    reference=([("resource Group", "resource ${Template}")], [(ERROR, "--resource", "takes a logical id")]),
    shell_variable=([("resource Group", "resource $NAME")], [(UNCHECKED, "--resource", "the resource to signal")]),
    nothing_waits=([(WAITS, "")], [(WARNING, "--resource", "give it a CreationPolicy")]),
    no_metadata=([(LINE, "bootstrap-agent run --init")], [(ERROR, "--init", "no AWS::CloudFormation::Init")]),
    flags_in_parameter=(
        [flags("${Given}"), ("resource Group", "resource Asg")],
        [(UNCHECKED, LINE, "any flags in"), (UNCHECKED, LINE, "the config"), (WARNING, "--resource", "no resource")],
    ),
)
def test_stack_and_resource(check, edits, expected):
    check(edited(*edits), *expected)


FATAL = (ERROR, "Role:", "cannot answer the launch hook")
LESSER = (WARNING, "Role:", "which `bootstrap-agent policy` asks for")
UNCLEAR = (UNCHECKED, "Role:", "whether the role Role allows")
BY_NAME = (GROUPS, f"{GROUPS}:autoScalingGroupName/web-*")
STACK_TAG = "autoscaling:ResourceTag/aws:cloudformation:stack-name"
SSM_CORE = "      ManagedPolicyArns: ['arn:aws:iam::aws:policy/AmazonSSMManagedInstanceCore']\n"
FETCH = config("steps: [{fetch: 's3://${Given}/app/1.tgz', to: /opt/app.tgz}]")


@cases(
    lacks_answer=([NO_COMPLETE], [FATAL]),
    lacks_heartbeat=([("RecordLifecycleActionHeartbeat", "Other")], [LESSER]),
    wildcard_and_case=([("autoscaling:CompleteLifecycleAction", "AutoScaling:complete*Actio?")], []),
    not_action=([NO_COMPLETE, statement("{Effect: Allow, NotAction: 'iam:*', Resource: '*'}")], []),
    denied=([statement("{Effect: Deny, Action: '*:Complete*', Resource: '*'}")], [FATAL]),
    perhaps_denied=([statement("{Effect: Deny, Action: '*:Complete*', Resource: !Ref Given}")], [UNCLEAR]),
    own_name=([BY_NAME, group_property("AutoScalingGroupName: web-1")], []),
    other_name=(
        [(GROUPS, f"{GROUPS}:autoScalingGroupName/api"), group_property("AutoScalingGroupName: web")],
        [FATAL, LESSER],
    ),
    other_prefix=([BY_NAME, group_property("AutoScalingGroupName: api-1")], [FATAL, LESSER]),
    made_up_name=([BY_NAME], [UNCLEAR]),
    stack_tag=([condition(f"{{StringEquals: {{'{STACK_TAG}': !Ref AWS::StackName}}}}")], []),
    other_tag=(
        [condition("{StringEquals: {'aws:ResourceTag/App': api}}"), group_property("Tags: [{Key: App, Value: web}]")],
        [FATAL, LESSER],
    ),
    other_condition=([condition("{IpAddress: {'aws:SourceIp': 10.0.0.0/8}}")], [UNCLEAR]),
    unread_policy=(
        [(POLICIES, SSM_CORE + POLICIES), NO_COMPLETE],
        [(WARNING, "Role:", "unless AmazonSSMManagedInstanceCore")],
    ),
    separate_policy=([NO_COMPLETE, separate_policy("'*'")], []),
    late_policy=(
        [
            NO_COMPLETE,
            separate_policy("!Sub 'arn:aws:autoscaling:*:*:autoScalingGroup:*:autoScalingGroupName/${Group}'"),
        ],
        [(WARNING, "{Effect", "the first instances lack")],
    ),
    outside=([("!GetAtt Profile.Arn", "!Ref Given")], [(UNCHECKED, "!Ref Given", "the role")]),
    cannot_find_stack=([NO_NAMES], [(ERROR, "Role:", "lacks ec2:DescribeTags")]),
    tags_in_imds=(
        [
            NO_NAMES,
            ("        UserData:", "        MetadataOptions: {InstanceMetadataTags: enabled}\n        UserData:"),
        ],
        [],
    ),
    target_group=(
        [group_property("TargetGroupARNs: [!Ref Given]")],
        [(WARNING, "Role:", "lacks elasticloadbalancing:DescribeTargetGroups, elasticloadbalancing:DescribeTargetH")],
    ),
    classic_balancer=(
        [group_property("LoadBalancerNames: [web]")],
        [(WARNING, "Role:", "lacks elasticloadbalancing:DescribeInstanceHealth on *")],
    ),
    evidence=([flags("--evidence s3://logs/boot/")], [(WARNING, "Role:", "s3:PutObject")]),
    reads_object=(
        [FETCH, statement("{Effect: Allow, Action: 's3:Get*', Resource: !Sub 'arn:aws:s3:::${Given}/app/*'}")],
        [],
    ),
    lacks_object=([FETCH], [(WARNING, "Role:", "s3:GetObject on arn:${AWS::Partition}:s3:::${Given}/app/1.tgz")]),
)
def test_role(check, edits, expected):
    check(edited(*edits), *expected)


def test_a_read_that_takes_no_resource_is_not_allowed_by_an_arn(check):
    template = edited((READS, READS.replace('Resource: "*"', 'Resource: "arn:aws:autoscaling:*"')))

    check(template, LESSER, (ERROR, "Role:", "cannot find its group"), (ERROR, "Role:", "cannot find the launch hook"))


def test_a_config_that_reads_from_aws_is_checked_without_a_call(check, aws):
    steps = "steps: [{fetch: 's3://b/t', to: /t, template: true}, {file: /p, content: \"{{ ssm('/p') }}\"}]"
    template = edited(config(steps), statement("{Effect: Allow, Action: 's3:*', Resource: '*'}"))

    check(template, (WARNING, "Role:", "ssm:GetParameter"), (UNCHECKED, "#!", "any lookups in the template"))

    assert not aws.calls


REPORT = (CALL, f"{LINE} --report-only --evidence s3://logs/boot/")
READS_AND_UPLOADS = "{Effect: Allow, Action: ['*:Describe*', 's3:PutObject'], Resource: '*'}"
NO_WRITES = (POLICIES, f"      Policies: [{{PolicyDocument: {{Statement: {READS_AND_UPLOADS}}}}}]\n")


@cases(
    needs_no_wiring=([REPORT, (HOOKS, ""), (WAITS, ""), NO_WRITES], []),
    hook=([REPORT, (WAITS, ""), NO_WRITES], [(ERROR, "bootstrap-launch", "every launch is abandoned")]),
    stack_waits=([REPORT, (HOOKS, ""), NO_WRITES], [(WARNING, "PT40M", "no cfn-signal is seen")]),
    own_signal=([(CALL, f"{REPORT[1]}\n            cfn-signal -e 0"), (HOOKS, ""), NO_WRITES], []),
    own_signal_in_a_comment=(
        [(CALL, f"{REPORT[1]}\n            # cfn-signal -e 0"), (HOOKS, ""), NO_WRITES],
        [(WARNING, "PT40M", "no cfn-signal is seen")],
    ),
    set_by_install=(
        [(CALL, f"bootstrap-agent install --report-only\n            {CALL}"), (WAITS, ""), NO_WRITES],
        [(ERROR, "bootstrap-launch", "every launch is abandoned")],
    ),
    with_a_dash=(
        [flags("\N{EM DASH}report-only"), (HOOKS, ""), (WAITS, ""), NO_WRITES],
        [(ERROR, "bootstrap-agent", "two hyphens")],
    ),
    undone_in_the_wrong_place=(
        [flags("--no-report-only"), (HOOKS, ""), (WAITS, ""), NO_WRITES],
        [(ERROR, "bootstrap-agent", "is a flag of `install`")],
    ),
)
def test_report_only(check, edits, expected):
    check(edited(*edits), *expected)


def version(text):
    return "!Ref Template}", f"!Ref Template, Version: {text}}}"


@cases(
    latest=([version("!GetAtt Template.LatestVersionNumber")], []),
    number=([version("3")], [(WARNING, "3", "launches version 3 of Template")]),
    default=([version("!GetAtt Template.DefaultVersionNumber")], [(WARNING, "!GetAtt", "may have older userdata")]),
    parameter=([version("!Ref Given")], [(WARNING, "!Ref Given", "may have older userdata")]),
)
def test_a_group_must_launch_the_version_that_was_checked(check, edits, expected):
    check(edited(*edits), *expected)


def test_a_call_that_is_commented_out_leaves_the_hook_unanswered(check):
    check(edited((CALL, f"# {CALL}"), READS_TAGS), (WARNING, "!Sub", "its userdata does not call it"))


def test_yes_is_true(check):
    check(edited(("WaitOnResourceSignals: true", "WaitOnResourceSignals: yes")))


def test_userdata_that_is_folded_into_one_line_is_an_error(in_process, host):
    result = in_process("validate", host.config(edited(("!Sub |", "!Sub >")).encode()))

    assert result.code == 1
    assert "the rest of a #! line as one word" in result.stdout


@pytest.mark.parametrize("body", [SOUND, {"Resources": {}}], ids=["yaml", "json"])
def test_the_reply_of_get_template_is_named(check, body):
    check(json.dumps({"TemplateBody": body}), (ERROR, '"TemplateBody"', "save only its TemplateBody"))


@cases(
    in_one_branch=([("PT45M", "!If [IsProd, PT2H, PT45M]")], [(WARNING, "PT2H", "when IsProd is true, ")]),
    whatever_the_branch=([("PT45M", "!If [IsProd, PT50M, PT45M]"), NO_COMPLETE], [FATAL]),
    of_a_group_that_may_not_exist=(
        [("    CreationPolicy", "    Condition: IsProd\n    CreationPolicy"), NO_COMPLETE],
        [FATAL],
    ),
    hook_in_one_branch=(
        [(HOOKS, ""), separate_hook(more="Condition: IsProd, ")],
        [(WARNING, "Group:", "when IsProd is false")],
    ),
    branches_agree=(
        [
            (HOOKS, ""),
            separate_hook(more="Condition: IsProd, "),
            (COMPLETE, "                  - !If [IsTest, !Ref AWS::NoValue, autoscaling:CompleteLifecycleAction]\n"),
        ],
        [(WARNING, "Role:", "when IsProd is false"), (WARNING, "Group:", "no launch hook")],
    ),
    macro=(
        [("Mappings:", "Transform: Acme\nMappings:"), NO_COMPLETE],
        [(UNCHECKED, "Acme", "processed template"), (WARNING, *FATAL[1:])],
    ),
)
def test_an_error_is_only_for_what_holds_in_every_deployment(check, edits, expected):
    check(edited(*edits), *expected)


WRONG = "bootstrap-agent run --after-cloud-init --stack ${AWS::StackName} --resource Asg"
WRONG_RESOURCE = (ERROR, "--resource", "no resource Asg")
CONFIGURATION = (
    "Old: {Type: AWS::AutoScaling::LaunchConfiguration, Properties: {IamInstanceProfile: !Ref Profile, "
    f'UserData: {{Fn::Base64: !Sub "#!/bin/sh\\n{WRONG}"}}}}}}'
)
HOST = (
    "Host: {Type: AWS::EC2::Instance, CreationPolicy: {ResourceSignal: {Timeout: PT1H}}, "
    f"Properties: {{{USES_TEMPLATE}}}}}"
)
UNUSED = (UNCHECKED, "Template:", "no group or instance in this template uses it")
SPECIFICATION = "LaunchTemplateSpecification: {LaunchTemplateId: !Ref Template}"
ENCODED = base64.b64encode(f"#!/bin/sh\n{LINE} --redy x\n".encode()).decode()


@cases(
    configuration=(
        [resource(CONFIGURATION), (USES_TEMPLATE, "LaunchConfigurationName: !Ref Old")],
        [WRONG_RESOURCE, UNUSED],
    ),
    mixed=(
        [(CALL, WRONG), (USES_TEMPLATE, f"MixedInstancesPolicy: {{LaunchTemplate: {{{SPECIFICATION}}}}}")],
        [WRONG_RESOURCE],
    ),
    override=(
        [
            (CALL, WRONG),
            (USES_TEMPLATE, f"MixedInstancesPolicy: {{LaunchTemplate: {{Overrides: [{{{SPECIFICATION}}}]}}}}"),
        ],
        [WRONG_RESOURCE],
    ),
    imported=([("!Ref Template", "!ImportValue shared")], [UNUSED, (UNCHECKED, "{LaunchTemplateId", "from outside")]),
    instance=(
        [resource(HOST)],
        [(ERROR, "--resource", "but Host waits")],
    ),
    cloud_config=([("#!/bin/bash -e", "#cloud-config\n            runcmd:"), (CALL, f"  - {WRONG}")], [WRONG_RESOURCE]),
    encoded=([(USERDATA, f"          {ENCODED}\n")], [(ERROR, "Role:", "DescribeTags"), (ERROR, ENCODED, "--redy")]),
    not_run=(
        [("#!/bin/bash -e", "#/bin/bash -e")],
        [(ERROR, "#/bin", "#!"), (UNCHECKED, "Group:", "not one that can be read")],
    ),
)
def test_each_way_to_start_an_instance(check, edits, expected):
    check(edited(*edits), *expected)


def test_joined_userdata_in_json_has_the_positions_of_its_pieces(check):
    pieces = [f"#!/bin/bash -e\n{LINE} --stack ", {"Ref": "AWS::StackName"}, " --resource Other\n"]
    properties = {"UserData": {"Fn::Base64": {"Fn::Join": ["", pieces]}}, "IamInstanceProfile": {"Ref": "Profile"}}
    template = json.dumps({"Resources": {"Host": {"Type": "AWS::EC2::Instance", "Properties": properties}}}, indent=1)

    check(template, (ERROR, "--resource Other", "write --resource Host"), (UNCHECKED, '"Profile"', "the role"))


def multipart(body):
    """This has the form in which the CDK writes MultipartUserData."""
    head = (
        'Content-Type: multipart/mixed; boundary="+AWS+CDK+User+Data+Separator=="\nMIME-Version: 1.0\n\n'
        '--+AWS+CDK+User+Data+Separator==\nContent-Type: text/x-shellscript; charset="utf-8"\n'
        "Content-Transfer-Encoding: base64\n\n"
    )
    joined = {"Fn::Join": ["", [head, body, "\n--+AWS+CDK+User+Data+Separator==--\n"]]}
    return USERDATA, f"          Fn::Base64: {json.dumps(joined)}\n"


def encoded_script(call):
    return multipart({"Fn::Base64": {"Fn::Sub": f"#!/bin/bash -e\n{call}"}})


@cases(
    sound=([encoded_script(CALL)], []),
    wrong=([encoded_script(f"{WRONG} --redy x")], [(ERROR, LINE, "--redy"), WRONG_RESOURCE]),
    from_a_parameter=([multipart({"Ref": "Given"})], [(UNCHECKED, '{"Fn::Join', "its userdata is not known")]),
)
def test_a_mime_part_in_base64(check, edits, expected):
    check(edited(*edits), *expected)


REMOTE = (LINE, "bootstrap-agent run s3://boot/web.yaml")
READS_CONFIG = statement("{Effect: Allow, Action: 's3:GetObject', Resource: 'arn:aws:s3:::boot/*'}")


def test_a_config_that_is_elsewhere_is_named_and_the_default_deadline_stands_in(check):
    template = edited(REMOTE, READS_CONFIG, ("PT45M", "PT15M"))

    check(template, (UNCHECKED, "bootstrap-agent run", "--config FILE"), (WARNING, "PT15M", "unless the config sets"))


def test_a_copy_of_that_config_can_be_given(check, host):
    path = host.config("deadline: 10m\nsteps: [{file: /a, content: \"{{ secret('db') }}\"}]")
    template = edited(REMOTE, READS_CONFIG, ("PT45M", "PT15M"))

    check(template, (WARNING, "Role:", "secretsmanager:GetSecretValue"), arguments=["--config", path])


def test_a_given_config_that_cannot_be_read_is_an_error(in_process, host):
    result = in_process("validate", host.config(SOUND.encode()), "--config", "absent.yaml")

    assert result.code == 1
    assert "absent.yaml:1:1: there is no config at absent.yaml" in result.stdout


@pytest.mark.parametrize(
    "body",
    [
        "{Type: AWS::S3::Bucket}",
        "{Type: AWS::EC2::Instance}",
        "{Type: AWS::EC2::Instance, Properties: {UserData: !Ref Given}}",
        "{Type: AWS::EC2::Instance, Properties: {UserData: !Base64 '<powershell>dir</powershell>'}}",
        "{Type: AWS::EC2::Instance, Metadata: {AWS::CloudFormation::Init: !Ref Given}}",
        "{Type: AWS::AutoScaling::AutoScalingGroup, Properties: [wrong]}",
    ],
)
def test_a_file_of_which_nothing_was_checked_is_not_called_valid(in_process, host, body):
    result = in_process("validate", host.config(f"Resources:\n  Thing: {body}\n"))

    assert result.code == 0, result.output
    assert ": nothing was checked" in result.stdout
    assert ": valid" not in result.stdout


@pytest.mark.skipif(not PUBLIC_TEMPLATES.is_dir(), reason="the public templates are not beside this checkout")
def test_public_templates_get_no_false_error_once_they_have_the_line(in_process, host):
    files = []
    for template in PUBLIC_TEMPLATES.glob("*.yaml"):
        text, count = re.subn(r"(?m)^( +)#!/bin/bash.*$", rf"\g<0>\n\1{LINE}", template.read_text())
        if count:
            files.append(host.config(text.encode(), template.name))
    assert len(files) >= 15

    result = in_process("validate", *files)

    assert result.code == 0, result.output
    assert result.stdout.count(": valid\n") == len(files)
