"""Works out the least IAM policy with which the agent can run a config, with notes on what it cannot see."""

from __future__ import annotations

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from agent.aws.parameters import SECRET_REFERENCE
from agent.aws.s3_names import VERSION_MARK, Object
from agent.config.blocks import is_expression
from agent.config.plan import Step
from agent.config.settings import Signals
from agent.config.sources import beside
from agent.errors import AgentError
from agent.inputs.configs import Config
from agent.inputs.names import ANY, Names
from agent.inputs.survey import OBJECT, PARAMETER, PREFIX, SECRET, TAG, Gap, Survey
from agent.inputs.template_names import TemplateNames
from agent.state.boot_line import FOLDER
from agent.steps.options import Expression, options_of
from agent.tools.grants import Grant, grants_of, without_version

LARGEST_MANAGED_POLICY = 6144
DIRECTORY_BUCKET = "--x-s3"
# S3 keeps these endings for names that stand for something other than a bucket.
_ALIASES = ("-s3alias", "--ol-s3", "--op-s3", "--xa-s3", "--table-s3", ".mrap")
_PARTITIONS = {
    "cn-": "aws-cn",
    "us-gov-": "aws-us-gov",
    "us-iso-": "aws-iso",
    "us-isob-": "aws-iso-b",
    "us-isof-": "aws-iso-f",
    "eu-isoe-": "aws-iso-e",
    "eusc-": "aws-eusc",
}


def partition_of(region: str) -> str:
    for prefix, partition in _PARTITIONS.items():
        if region.startswith(prefix):
            return partition
    return "aws"


class Fleet(NamedTuple):
    """Where the config will run."""

    partition: str = "aws"
    region: str = "*"
    account: str = "*"
    groups: tuple[str, ...] = ()  # These are names or globs.
    group_tags: tuple[tuple[str, str], ...] = ()
    spot_balancers: tuple[str, ...] = ()  # A Spot instance may leave these. They are names or globs.
    in_group: bool = True
    tags_in_imds: bool = False
    other_stack: str = ""
    source: str = ""  # Instances read the config here, if that is not where it was read just now.
    evidence: str = ""  # This is the URL that is given to `run --evidence`.
    report_only: bool = False

    def arn(self, service: str, resource: str) -> str:
        return f"arn:{self.partition}:{service}:{self.region}:{self.account}:{resource}"


class Policy:
    """Making one works out the statements. Inputs that no statement can name are listed in `gaps`."""

    def __init__(self, config: Config, names: Names, fleet: Fleet) -> None:
        survey = Survey(config, names, patterns=True)
        self.statements: list[dict[str, Any]] = []
        self.notes: list[str] = []
        self.gaps = survey.gaps
        self._config = config
        self._settings = config.plan.settings
        self._names = names
        self._fleet = fleet

        self._steps: list[Step] = []
        for section in config.plan.sections.values():
            self._steps.extend(section)

        # For each kind of input, this has every name, with the place where the config names it.
        self._inputs: dict[str, dict[str, str]] = defaultdict(dict)
        self._optional_objects: set[Object] = set()
        for item, where in survey.inputs.items():
            self._inputs[item.kind][item.name] = where
            if item.kind == OBJECT and item.optional:
                self._optional_objects.add(Object.parse(item.name))

        self._add_group()
        self._add_balancers()
        self._add_stack()
        if fleet.report_only:
            self._keep_only_reads()
        self._add_s3()
        self._add_parameters_and_secrets()
        self._add_calls()
        self._add_notes()

    @property
    def document(self) -> dict[str, Any]:
        return {"Version": "2012-10-17", "Statement": self.statements}

    def _allow(
        self, sid: str, actions: Iterable[str], resources: Iterable[str], condition: dict[str, Any] | None = None
    ) -> None:
        """Add a statement, unless it would have no action or no resource."""
        statement: dict[str, Any] = {
            "Sid": sid,
            "Effect": "Allow",
            "Action": sorted(actions),
            "Resource": sorted(set(resources)),
        }
        if condition:
            statement["Condition"] = condition
        if statement["Action"] and statement["Resource"]:
            self.statements.append(statement)

    def _signal_setting(self, listener: str) -> Any:
        """Return the config's signals.LISTENER, or its default: True, False or a mapping."""
        option = options_of(Signals)[listener]
        written = self._settings.get("signals") or {}
        return option.type.convert(written.get(listener, option.default))

    def _add_group(self) -> None:
        fleet = self._fleet
        # Outside a group, this call is how the agent learns that there is none.
        reads = ["autoscaling:DescribeAutoScalingInstances"]
        writes = []
        if fleet.in_group:
            reads.append("autoscaling:DescribeAutoScalingGroups")
            answers_hooks = self._signal_setting("lifecycle") is not False
            if answers_hooks:
                reads.append("autoscaling:DescribeLifecycleHooks")
                writes.append("autoscaling:CompleteLifecycleAction")
                writes.append("autoscaling:RecordLifecycleActionHeartbeat")
            is_replaced_on_failure = self._settings.get("on_failure") not in ("keep", "poweroff")
            if is_replaced_on_failure or "health" in self._settings:
                writes.append("autoscaling:SetInstanceHealth")

        # None of the reads takes a resource.
        self._allow("FindTheGroup", reads, ["*"], self._region_condition())

        names = fleet.groups or ["*"]
        groups = [fleet.arn("autoscaling", f"autoScalingGroup:*:autoScalingGroupName/{name}") for name in names]
        tags = {f"autoscaling:ResourceTag/{key}": value for key, value in fleet.group_tags}
        condition = {"StringEquals": tags} if tags else None
        self._allow("TellTheGroup", writes, groups, condition)
        if writes and not fleet.groups and not tags:
            self.notes.append("TellTheGroup reaches every group; narrow it with --group or --group-tag")

    def _add_balancers(self) -> None:
        if not self._fleet.in_group:
            return

        reads = []
        if self._signal_setting("load_balancer") is not False:
            reads.append("elasticloadbalancing:DescribeInstanceHealth")
            reads.append("elasticloadbalancing:DescribeTargetGroups")
            reads.append("elasticloadbalancing:DescribeTargetHealth")
            self._allow_leaving_balancers()
        drain_waits = self._config.plan.sections["on_terminate"] and self._signal_setting("lifecycle") is not False
        if drain_waits:
            reads.append("elasticloadbalancing:DescribeLoadBalancerAttributes")
            reads.append("elasticloadbalancing:DescribeTargetGroupAttributes")
        self._allow("AskTheBalancers", reads, ["*"], self._region_condition())

    def _allow_leaving_balancers(self) -> None:
        """IAM cannot keep these actions to the instance itself, so only the named balancers get them."""
        fleet = self._fleet
        if not fleet.spot_balancers:
            self.notes.append("if Spot instances serve behind a load balancer, name it with --spot-balancer")
            return

        target_groups = [fleet.arn("elasticloadbalancing", f"targetgroup/{name}/*") for name in fleet.spot_balancers]
        self._allow("LeaveTargetGroups", ["elasticloadbalancing:DeregisterTargets"], target_groups)
        classic = [fleet.arn("elasticloadbalancing", f"loadbalancer/{name}") for name in fleet.spot_balancers]
        self._allow("LeaveClassicBalancers", ["elasticloadbalancing:DeregisterInstancesFromLoadBalancer"], classic)

    def _add_stack(self) -> None:
        fleet = self._fleet
        setting = self._signal_setting("cloudformation")
        names_stack = isinstance(setting, dict) and "stack" in setting
        names_resource = isinstance(setting, dict) and "resource" in setting
        finds_stack_by_tags = setting is not False and not (names_stack and names_resource)
        reads_tags = finds_stack_by_tags or bool(self._inputs[TAG])
        if reads_tags and not fleet.tags_in_imds:
            self._allow("ReadTags", ["ec2:DescribeTags"], ["*"], self._region_condition())

        if fleet.other_stack:
            arn = fleet.other_stack
            if not arn.startswith("arn:"):
                arn = fleet.arn("cloudformation", f"stack/{fleet.other_stack}/*")
            self._allow("SignalTheStack", ["cloudformation:SignalResource"], [arn])
        elif names_stack:
            self.notes.append("an instance signals its own stack without IAM; for any other, add --other-stack NAME")

    def _keep_only_reads(self) -> None:
        """The statements so far are for the agent's own dealings with the group and the stack."""
        reading = []
        for statement in self.statements:
            reads = [action for action in statement["Action"] if ":Describe" in action]
            if reads:
                reading.append({**statement, "Action": reads})
        self.statements = reading
        # Their notes were about the actions that are now gone.
        self.notes = ["this is enough only for --report-only: print the policy again before you drop that flag"]

    def _add_s3(self) -> None:
        objects = self._parse_s3_urls(self._config_sources() | self._inputs[OBJECT])
        prefixes = self._parse_s3_urls(self._inputs[PREFIX])
        evidence = self._parse_s3_urls(self._evidence_urls())

        # A directory bucket has one permission for all its objects.
        written_buckets = {folder.bucket for folder in evidence}
        read_buckets = {source.bucket for source in objects + prefixes} - written_buckets
        read_only = {"StringEquals": {"s3express:SessionMode": "ReadOnly"}}
        self._allow_sessions("ReadDirectoryBuckets", read_buckets, read_only)
        self._allow_sessions("WriteDirectoryBuckets", written_buckets)

        objects = _in_general_buckets(objects)
        prefixes = _in_general_buckets(prefixes)
        self._allow_reading(objects, prefixes)
        # Only a listing tells an optional object that is absent from one that is denied.
        self._allow_listing(prefixes + [source for source in objects if source in self._optional_objects])
        self._allow_writing_evidence(_in_general_buckets(evidence))

    def _allow_sessions(self, sid: str, buckets: set[str], condition: dict[str, Any] | None = None) -> None:
        names = [_iam_pattern(bucket) for bucket in buckets if bucket.endswith(DIRECTORY_BUCKET)]
        # A directory bucket's name fixes its zone, but not its account.
        arns = [f"arn:{self._fleet.partition}:s3express:*:*:bucket/{name}" for name in names]
        self._allow(sid, ["s3express:CreateSession"], arns, condition)

    def _allow_reading(self, objects: list[Object], prefixes: list[Object]) -> None:
        newest = [self._object_arn(source) for source in objects if source.version_id is None]
        below_prefixes = [self._object_arn(prefix) + "*" for prefix in prefixes]
        self._allow("ReadObjects", ["s3:GetObject"], newest + below_prefixes)

        # Any version is allowed, because a rollback boots an older launch template with today's role.
        versioned = [self._object_arn(source) for source in objects if source.version_id is not None]
        self._allow("ReadVersions", ["s3:GetObjectVersion"], versioned)

    def _allow_listing(self, prefixes: list[Object]) -> None:
        buckets = sorted({prefix.bucket for prefix in prefixes})
        for number, bucket in enumerate(buckets, 1):
            keys = sorted({_iam_pattern(prefix.key) for prefix in prefixes if prefix.bucket == bucket})
            is_whole_bucket = "" in keys
            condition = None if is_whole_bucket else {"StringLike": {"s3:prefix": keys}}
            self._allow(f"ListPrefixes{number}", ["s3:ListBucket"], [self._bucket_arn(bucket)], condition)

    def _allow_writing_evidence(self, folders: list[Object]) -> None:
        arns = []
        for folder in folders:
            folder_arn = self._object_arn(folder).rstrip("/")
            arns.append(f"{folder_arn}/i-*")
            arns.append(f"{folder_arn}/{FOLDER}*")
        self._allow("WriteEvidence", ["s3:PutObject"], arns)

    def _evidence_urls(self) -> dict[str, str]:
        written = self._settings.get("evidence")
        if isinstance(written, dict):
            written = written.get("to")
        url = self._fleet.evidence or written
        if not url:
            return {}
        return dict.fromkeys(self._patterns(url, "evidence"), "evidence")

    def _config_sources(self) -> dict[str, str]:
        """Return the URLs from which an instance will read the config and its includes."""
        documents = self._config.documents
        root = documents[""]
        root_url = self._fleet.source or root.source
        if not root_url.startswith(("s3://", "https://", "http://")):
            self.notes.append("if instances read this config from S3, say where with --source s3://BUCKET/KEY")

        # For each document as it was read here, this has the URLs that it may have for an instance.
        urls = {root.source: [root_url]}
        for key, document in documents.items():
            # An include's key is the source of the document that includes it, and then the include as it is written.
            parent, _, include = key.partition("\n")
            if include:
                include_urls = self._include_urls(include, document.source, urls[parent])
                urls.setdefault(document.source, []).extend(include_urls)

        sources = {}
        for url in itertools.chain.from_iterable(urls.values()):
            without_checksum, _, _ = url.partition("#sha256=")
            sources[without_checksum] = "include"
        return sources

    def _include_urls(self, include: str, source_here: str, parent_urls: list[str]) -> list[str]:
        patterns = [include]
        if is_expression(include):
            patterns = self._patterns(Expression(include), "include")

        urls = []
        for parent_url in parent_urls:
            for pattern in patterns:
                # When even the start is not known, the best guess is where the include was read just now.
                name = source_here if pattern.startswith(ANY) else pattern
                urls.append(beside(parent_url, name))
        return urls

    def _add_parameters_and_secrets(self) -> None:
        fleet = self._fleet
        region = _region_in(self._settings.get("env"))
        if region:
            fleet = fleet._replace(region=_iam_pattern(self._patterns(region, "env")[0]))

        parameters = list(self._inputs[PARAMETER])
        actions = ["ssm:GetParameter"]
        may_read_several = len(parameters) > 1 or any(ANY in name for name in parameters)
        if may_read_several:
            actions.append("ssm:GetParameters")
        self._allow("ReadParameters", actions, [_parameter_arn(name, fleet) for name in parameters])

        secrets = list(self._inputs[SECRET])
        secrets += [name.removeprefix(SECRET_REFERENCE) for name in parameters if name.startswith(SECRET_REFERENCE)]
        secret_arns = []
        for name in secrets:
            secret_arns += _secret_arns(name, fleet)
        # DescribeSecret lets the fingerprint and `drift` learn a version without reading the value.
        self._allow("ReadSecrets", ["secretsmanager:DescribeSecret", "secretsmanager:GetSecretValue"], secret_arns)

    def _add_calls(self) -> None:
        # Grants with the same actions and the same condition share a statement. The condition is JSON, to be a key.
        resources: dict[tuple[tuple[str, ...], str], set[str]] = defaultdict(set)
        for step in self._steps:
            for grant in self._grants(step):
                condition = json.dumps(_tag_condition(grant))
                resources[grant.actions, condition].update(grant.resources)
                for note in grant.notes:
                    self._note_once(f"{step.position}: {note}")

        for number, (actions, condition) in enumerate(resources, 1):
            arns = [_with_wildcards(arn) for arn in resources[actions, condition]]
            self._allow(f"Call{number}", actions, arns, json.loads(condition))

    def _grants(self, step: Step) -> list[Grant]:
        if step.kind not in ("aws", "attach"):
            return []

        def patterns(value: Any) -> list[str]:
            return self._patterns(value, str(step.position))

        self._names.turn_to(step)
        fleet = self._fleet
        region = step.options.get("region")
        if region:
            fleet = fleet._replace(region=patterns(region)[0])
        return grants_of(step.kind, step.options, patterns, fleet.arn)

    def _note_once(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _add_notes(self) -> None:
        if self._runs_commands():
            self.notes.append("commands are not looked into: add whatever AWS calls they make themselves")

        sids = [statement["Sid"] for statement in self.statements]
        reads_data = any(sid.startswith("Read") and sid != "ReadTags" for sid in sids)
        if reads_data:
            self.notes.append("whatever is encrypted with a customer managed KMS key also needs kms:Decrypt on it")
        if self._fleet.evidence or "evidence" in self._settings:
            self.notes.append("an evidence bucket with a customer managed KMS key also needs kms:GenerateDataKey on it")

        for kind in (OBJECT, PREFIX, PARAMETER, SECRET):
            for name, where in self._inputs[kind].items():
                without_version_id, _, _ = name.partition(VERSION_MARK)
                if ANY in without_version_id:
                    pattern = _iam_pattern(name)
                    self.notes.append(f"{where}: {pattern} has a wildcard for what is not known here, or can change")

        size = len(json.dumps(self.document, separators=(",", ":")))
        if size > LARGEST_MANAGED_POLICY:
            self.notes.append("this is over the 6,144 characters of a managed policy: split it, or merge names with *")

    def _runs_commands(self) -> bool:
        if any(step.kind == "run" for step in self._steps):
            return True
        probes = [step.options.get("wait") for step in self._steps]
        probes.append(self._settings.get("health", {}).get("check"))
        # A probe that runs a command is written as a mapping.
        return any(isinstance(probe, dict) for probe in probes)

    def _patterns(self, value: Any, where: str) -> list[str]:
        """Return the names that a value can have, with ANY for what is not known."""
        try:
            return TemplateNames(self._names).patterns_in(value)
        except AgentError as error:
            self.gaps.append(Gap(where, error))
            return [ANY]

    def _parse_s3_urls(self, urls: dict[str, str]) -> list[Object]:
        """Return the objects in S3 that a statement can name. Each of the others in S3 leaves a gap."""
        objects = []
        for url, where in urls.items():
            if not url.startswith((ANY, "s3://")):
                continue
            source = Object.parse(url)
            problem = _bucket_problem(source.bucket)
            if problem:
                self.gaps.append(Gap(where, problem))
            else:
                objects.append(source)
        return objects

    def _bucket_arn(self, bucket: str) -> str:
        return f"arn:{self._fleet.partition}:s3:::{_iam_pattern(bucket)}"

    def _object_arn(self, source: Object) -> str:
        return f"{self._bucket_arn(source.bucket)}/{_iam_pattern(source.key)}"

    def _region_condition(self) -> dict[str, Any] | None:
        if self._fleet.region == "*":
            return None
        return {"StringEquals": {"aws:RequestedRegion": self._fleet.region}}


def _region_in(env: Any) -> Any:
    if not isinstance(env, dict):
        return None
    return env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION")


def _tag_condition(grant: Grant) -> dict[str, Any] | None:
    if not grant.tags:
        return None
    tests = {}
    for key, values in grant.tags.items():
        tests[f"aws:ResourceTag/{key}"] = [_iam_pattern(value) for value in values]
    return {"StringLike": tests}


def _in_general_buckets(objects: list[Object]) -> list[Object]:
    return [source for source in objects if not source.bucket.endswith(DIRECTORY_BUCKET)]


def _bucket_problem(bucket: str) -> AgentError | None:
    if not bucket.strip(ANY):
        # A wildcard alone would grant every bucket.
        return AgentError("input_unknown", "the bucket is not known", "write it out, or give it with --var")
    if bucket.startswith("arn:") or bucket.endswith(_ALIASES):
        return AgentError(
            "input_unknown",
            f"{_iam_pattern(bucket)} is an access point or an alias, and does not show the bucket behind it",
            "name the bucket itself, or add statements for the access point's ARN and for its bucket",
        )
    return None


def _iam_pattern(name: str) -> str:
    """A name's own * ? and $ are escaped as IAM asks, so that they grant nothing more."""
    escaped = re.sub(r"[*?$]", r"${\g<0>}", name)
    return _with_wildcards(escaped)


def _with_wildcards(name: str) -> str:
    return re.sub(f"{ANY}+", "*", name)


def _parameter_arn(name: str, fleet: Fleet) -> str:
    if name.startswith("arn:"):
        return _iam_pattern(without_version(name))
    if name.startswith("/aws/service/"):
        # Public parameters belong to no account.
        fleet = fleet._replace(account="")
    path, _, _ = name.partition(":")
    return fleet.arn("ssm", "parameter/" + _iam_pattern(path.removeprefix("/")))


def _secret_arns(name: str, fleet: Fleet) -> list[str]:
    """AWS ends a secret's ARN with six random characters. A given ARN may have them, or only seem to."""
    if not name.startswith("arn:"):
        return [fleet.arn("secretsmanager", f"secret:{_iam_pattern(name)}-??????")]
    return [_iam_pattern(name), _iam_pattern(name) + "-??????"]
