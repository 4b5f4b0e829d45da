"""The least IAM policy with which the agent can run a config, and what it cannot see."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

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
from agent.state.boot_line import FOLDER
from agent.steps.options import Expression, options_of

if TYPE_CHECKING:
    from agent.tools.grants import Grant

LARGEST_MANAGED_POLICY = 6144
DIRECTORY_BUCKET = "--x-s3"
# The endings that S3 keeps for names which stand for something other than a bucket.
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
    return next((name for prefix, name in _PARTITIONS.items() if region.startswith(prefix)), "aws")


class Fleet(NamedTuple):
    """Where the config will run."""

    partition: str = "aws"
    region: str = "*"
    account: str = "*"
    groups: tuple[str, ...] = ()  # names or globs
    group_tags: tuple[tuple[str, str], ...] = ()
    in_group: bool = True
    tags_in_imds: bool = False
    other_stack: str = ""
    source: str = ""  # where instances read the config, if not where it was read just now
    evidence: str = ""  # as `run --evidence` gives it

    def arn(self, service: str, resource: str) -> str:
        return f"arn:{self.partition}:{service}:{self.region}:{self.account}:{resource}"


class Policy:
    def __init__(self, config: Config, names: Names, fleet: Fleet) -> None:
        survey = Survey(config, names, patterns=True)
        self.statements: list[dict[str, Any]] = []
        self.notes: list[str] = []
        self.gaps = survey.gaps
        self._config, self._names, self._fleet = config, names, fleet
        self._named: dict[str, dict[str, str]] = defaultdict(dict)  # by kind, each name with its place
        for item, where in survey.inputs.items():
            self._named[item.kind][item.name] = where
        self._optional = {Object.parse(item.name) for item in survey.inputs if item.kind == OBJECT and item.optional}
        declared = config.plan.settings.get("signals") or {}
        self._signals = {key: o.type.convert(declared.get(key, o.default)) for key, o in _switches().items()}
        self._add_group()
        self._add_stack()
        self._add_s3()
        self._add_values()
        self._add_calls()
        self._note_the_unseen()

    @property
    def document(self) -> dict[str, Any]:
        return {"Version": "2012-10-17", "Statement": self.statements}

    def _allow(self, sid: str, actions: Iterable[str], resources: Iterable[str], **condition: Any) -> None:
        statement = {"Sid": sid, "Effect": "Allow", "Action": sorted(actions), "Resource": sorted(set(resources))}
        if statement["Action"] and statement["Resource"]:
            self.statements.append({**statement, **({"Condition": condition} if condition else {})})

    def _add_group(self) -> None:
        plan, fleet = self._config.plan, self._fleet
        hooks = fleet.in_group and self._signals["lifecycle"] is not False
        on_failure = plan.settings.get("on_failure")
        marks = fleet.in_group and (on_failure not in ("keep", "poweroff") or "health" in plan.settings)
        # Outside a group, the first is how the agent learns that there is none. None of these takes a resource.
        looks, acts = ["DescribeAutoScalingInstances"], []
        if hooks:
            looks.append("DescribeLifecycleHooks")
            acts += ["CompleteLifecycleAction", "RecordLifecycleActionHeartbeat"]
        if hooks or (fleet.in_group and plan.sections["on_service"]):
            looks.append("DescribeWarmPool")
        if marks:
            acts.append("SetInstanceHealth")
        self._allow("FindTheGroup", (f"autoscaling:{name}" for name in looks), "*", **self._in_region())
        groups = [f"autoScalingGroup:*:autoScalingGroupName/{name}" for name in fleet.groups or "*"]
        tags = {f"autoscaling:ResourceTag/{key}": value for key, value in fleet.group_tags}
        self._allow(
            "TellTheGroup",
            (f"autoscaling:{name}" for name in acts),
            (fleet.arn("autoscaling", group) for group in groups),
            **({"StringEquals": tags} if tags else {}),
        )
        if acts and not (fleet.groups or tags):
            self.notes.append("TellTheGroup reaches every group; narrow it with --group or --group-tag")

    def _add_stack(self) -> None:
        stack, fleet = self._signals["cloudformation"], self._fleet
        is_named = isinstance(stack, dict) and {"stack", "resource"} <= set(stack)
        if (self._named[TAG] or not (stack is False or is_named)) and not fleet.tags_in_imds:
            self._allow("ReadTags", ["ec2:DescribeTags"], "*", **self._in_region())
        if name := fleet.other_stack:
            arn = name if name.startswith("arn:") else fleet.arn("cloudformation", f"stack/{name}/*")
            self._allow("SignalTheStack", ["cloudformation:SignalResource"], [arn])
        elif isinstance(stack, dict) and "stack" in stack:
            self.notes.append("an instance signals its own stack without IAM; for any other, add --other-stack NAME")

    def _add_s3(self) -> None:
        written = self._config.plan.settings.get("evidence")
        evidence = self._fleet.evidence or (written.get("to") if isinstance(written, dict) else written)
        objects = self._in_s3({**self._config_sources(), **self._named[OBJECT]})
        prefixes = self._in_s3(self._named[PREFIX])
        folders = self._in_s3(dict.fromkeys(self._patterns(evidence, "evidence"), "evidence") if evidence else {})
        self._add_sessions({each.bucket for each in (*objects, *prefixes)}, {each.bucket for each in folders})
        objects, prefixes, folders = (
            [each for each in some if not each.bucket.endswith(DIRECTORY_BUCKET)]
            for some in (objects, prefixes, folders)
        )

        newest = [self._s3_arn(each) for each in objects if each.version_id is None]
        self._allow("ReadObjects", ["s3:GetObject"], [*newest, *(self._s3_arn(prefix) + "*" for prefix in prefixes)])
        # Any version, as a rollback boots an older launch template with today's role.
        versions = [self._s3_arn(each) for each in objects if each.version_id is not None]
        self._allow("ReadVersions", ["s3:GetObjectVersion"], versions)
        # Only a listing tells an optional object that is absent from one that is denied.
        listed = [*prefixes, *(each for each in objects if each in self._optional)]
        for number, bucket in enumerate(sorted({each.bucket for each in listed}), 1):
            keys = sorted({_pattern(each.key) for each in listed if each.bucket == bucket})
            limit = {} if "" in keys else {"StringLike": {"s3:prefix": keys}}
            self._allow(f"ListPrefixes{number}", ["s3:ListBucket"], [self._bucket_arn(bucket)], **limit)
        keys_written = (
            f"{self._s3_arn(folder).rstrip('/')}/{start}*" for folder in folders for start in ("i-", FOLDER)
        )
        self._allow("WriteEvidence", ["s3:PutObject"], keys_written)

    def _add_sessions(self, read: set[str], written: set[str]) -> None:
        """A directory bucket has one permission for all its objects. Its name fixes its zone, but not its account."""
        read_only = {"StringEquals": {"s3express:SessionMode": "ReadOnly"}}
        for sid, buckets, limit in (
            ("ReadDirectoryBuckets", read - written, read_only),
            ("WriteDirectoryBuckets", written, {}),
        ):
            names = [_pattern(bucket) for bucket in buckets if bucket.endswith(DIRECTORY_BUCKET)]
            arns = [f"arn:{self._fleet.partition}:s3express:*:*:bucket/{name}" for name in names]
            self._allow(sid, ["s3express:CreateSession"], arns, **limit)

    def _config_sources(self) -> dict[str, str]:
        """Where an instance will read the config and its includes."""
        documents = self._config.documents
        places = {documents[""].source: [self._fleet.source or documents[""].source]}
        for key, document in documents.items():
            parent, _, item = key.partition("\n")
            if item:
                items = self._patterns(Expression(item), "include") if is_expression(item) else [item]
                items = [document.source if each.startswith(ANY) else each for each in items]
                found = [beside(place, each) for place in places[parent] for each in items]
                places.setdefault(document.source, []).extend(found)
        if not places[documents[""].source][0].startswith(("s3://", "https://", "http://")):
            self.notes.append("if instances read this config from S3, say where with --source s3://BUCKET/KEY")
        return {place.partition("#sha256=")[0]: "include" for found in places.values() for place in found}

    def _add_values(self) -> None:
        secrets = [*self._named[SECRET]]
        secrets += [n.removeprefix(SECRET_REFERENCE) for n in self._named[PARAMETER] if n.startswith(SECRET_REFERENCE)]
        env = self._config.plan.settings.get("env")
        region = isinstance(env, dict) and (env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION"))
        fleet = self._fleet._replace(region=_pattern(self._patterns(region, "env")[0])) if region else self._fleet
        parameters = [_parameter_arn(name, fleet) for name in self._named[PARAMETER]]
        several = len(parameters) > 1 or any(ANY in name for name in self._named[PARAMETER])
        actions = ["ssm:GetParameter", "ssm:GetParameters"] if several else ["ssm:GetParameter"]
        self._allow("ReadParameters", actions, parameters)
        # DescribeSecret lets the fingerprint and `drift` learn a version without reading the value.
        actions = ["secretsmanager:DescribeSecret", "secretsmanager:GetSecretValue"]
        self._allow("ReadSecrets", actions, (arn for name in secrets for arn in _secret_arns(name, fleet)))

    def _add_calls(self) -> None:
        grants: dict[tuple[tuple[str, ...], str], set[str]] = {}
        for step in (step for section in self._config.plan.sections.values() for step in section):
            if step.kind in ("aws", "attach"):
                for grant in self._grants(step):
                    tags = json.dumps({f"aws:ResourceTag/{k}": [*map(_pattern, v)] for k, v in grant.tags.items()})
                    grants.setdefault((grant.actions, tags), set()).update(grant.resources)
                    self.notes += [
                        said for note in grant.notes if (said := f"{step.position}: {note}") not in self.notes
                    ]
        for number, ((actions, tags), resources) in enumerate(grants.items(), 1):
            limit = {"StringLike": json.loads(tags)} if json.loads(tags) else {}
            self._allow(f"Call{number}", actions, (re.sub(f"{ANY}+", "*", arn) for arn in resources), **limit)

    def _grants(self, step: Step) -> list[Grant]:
        from agent.tools.grants import grants_of

        def patterns(value: Any) -> list[str]:
            return self._patterns(value, str(step.position))

        self._names.turn_to(step)
        region = step.options.get("region")
        fleet = self._fleet._replace(region=patterns(region)[0]) if region else self._fleet
        return grants_of(step.kind, step.options, patterns, fleet.arn)

    def _note_the_unseen(self) -> None:
        steps = [step for section in self._config.plan.sections.values() for step in section]
        probes = [step.options.get("wait") for step in steps] + [
            self._config.plan.settings.get("health", {}).get("check")
        ]
        if any(step.kind == "run" for step in steps) or any(isinstance(probe, dict) for probe in probes):
            self.notes.append("commands are not looked into: add whatever AWS calls they make themselves")
        if any(statement["Sid"].startswith("Read") and statement["Sid"] != "ReadTags" for statement in self.statements):
            self.notes.append("whatever is encrypted with a customer managed KMS key also needs kms:Decrypt on it")
        if self._fleet.evidence or "evidence" in self._config.plan.settings:
            self.notes.append("an evidence bucket with a customer managed KMS key also needs kms:GenerateDataKey on it")
        for kind in (OBJECT, PREFIX, PARAMETER, SECRET):
            for name, where in self._named[kind].items():
                if ANY in name.partition(VERSION_MARK)[0]:
                    self.notes.append(
                        f"{where}: {_pattern(name)} has a wildcard for what is not known here, or can change"
                    )
        if len(json.dumps(self.document, separators=(",", ":"))) > LARGEST_MANAGED_POLICY:
            self.notes.append("this is over the 6,144 characters of a managed policy: split it, or merge names with *")

    def _patterns(self, value: Any, where: str) -> list[str]:
        try:
            return self._names.patterns_in(value)
        except AgentError as error:
            self.gaps.append(Gap(where, error))
            return [ANY]

    def _in_s3(self, urls: dict[str, str]) -> list[Object]:
        """Those that a statement can name. Each of the others leaves a gap."""
        found = []
        for url, where in urls.items():
            if url.startswith((ANY, "s3://")):
                source = Object.parse(url)
                if problem := _bucket_problem(source.bucket):
                    self.gaps.append(Gap(where, problem))
                else:
                    found.append(source)
        return found

    def _bucket_arn(self, bucket: str) -> str:
        return f"arn:{self._fleet.partition}:s3:::{_pattern(bucket)}"

    def _s3_arn(self, source: Object) -> str:
        return f"{self._bucket_arn(source.bucket)}/{_pattern(source.key)}"

    def _in_region(self) -> dict[str, Any]:
        return {} if self._fleet.region == "*" else {"StringEquals": {"aws:RequestedRegion": self._fleet.region}}


def _switches() -> dict[str, Any]:
    return {key: option for key, option in options_of(Signals).items() if option.type.block}


def _bucket_problem(bucket: str) -> AgentError | None:
    if not bucket.strip(ANY):  # it would be every bucket
        return AgentError("input_unknown", "the bucket is not known", "write it out, or give it with --var")
    if bucket.startswith("arn:") or bucket.endswith(_ALIASES):
        return AgentError(
            "input_unknown",
            f"{_pattern(bucket)} is an access point or an alias, and does not show the bucket behind it",
            "name the bucket itself, or add statements for the access point's ARN and for its bucket",
        )
    return None


def _pattern(name: str) -> str:
    """A name's own * ? and $ are escaped as IAM asks, so that they grant nothing more."""
    return re.sub(f"{ANY}+", "*", re.sub(r"[*?$]", r"${\g<0>}", name))


def _parameter_arn(name: str, fleet: Fleet) -> str:
    if name.startswith("arn:"):
        return _pattern(":".join(name.split(":")[:6]))  # without a version or a label
    if name.startswith("/aws/service/"):  # public ones belong to no account
        fleet = fleet._replace(account="")
    return fleet.arn("ssm", "parameter/" + _pattern(name.partition(":")[0].removeprefix("/")))


def _secret_arns(name: str, fleet: Fleet) -> list[str]:
    """AWS ends a secret's ARN with six random characters. A given ARN may have them, or only seem to."""
    if not name.startswith("arn:"):
        return [fleet.arn("secretsmanager", f"secret:{_pattern(name)}-??????")]
    return [_pattern(name), _pattern(name) + "-??????"]
