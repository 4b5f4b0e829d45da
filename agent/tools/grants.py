"""What the `aws` and `attach` steps need of IAM. botocore's models do not say, so the differences are listed here."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

from agent.aws import operations
from agent.aws.claims import KINDS
from agent.inputs.names import ANY

# Services whose prefix in IAM is not the name that their requests are signed for.
_PREFIXES = {"monitoring": "cloudwatch", "tagging": "tag"}
_ACTIONS = {
    "dynamodb.TransactGetItems": ("GetItem",),
    "dynamodb.TransactWriteItems": ("ConditionCheckItem", "DeleteItem", "PutItem", "UpdateItem"),
    "lambda.Invoke": ("InvokeFunction",),
    **{f"s3.{name}": ("PutObject",) for name in ("CreateMultipartUpload", "UploadPart", "CompleteMultipartUpload")},
    "s3.CopyObject": ("GetObject", "PutObject"),
    "s3.DeleteObjects": ("DeleteObject",),
    "s3.GetBucketEncryption": ("GetEncryptionConfiguration",),
    "s3.GetBucketLifecycleConfiguration": ("GetLifecycleConfiguration",),
    "s3.HeadBucket": ("ListBucket",),
    "s3.HeadObject": ("GetObject",),
    "s3.ListBuckets": ("ListAllMyBuckets",),
    "s3.ListObjects": ("ListBucket",),
    "s3.ListObjectsV2": ("ListBucket",),
    "s3.ListObjectVersions": ("ListBucketVersions",),
    "sns.PublishBatch": ("Publish",),
    "sqs.DeleteMessageBatch": ("DeleteMessage",),
    "sqs.SendMessageBatch": ("SendMessage",),
}
# For the calls that match, the parameter that names the one resource, and that resource's ARN after its account.
_RESOURCES = (
    (r"ec2\.(Create|Replace|Delete)Route", "RouteTableId", "route-table/{}"),
    (r"ec2\.ModifyInstance(Attribute|MetadataOptions)", "InstanceId", "instance/{}"),
    (r"ec2\.ModifyNetworkInterfaceAttribute", "NetworkInterfaceId", "network-interface/{}"),
    (r"autoscaling\.(?!Describe)\w+", "AutoScalingGroupName", "autoScalingGroup:*:autoScalingGroupName/{}"),
    (r"dynamodb\.(Get|Put|Update|Delete)Item", "TableName", "table/{}"),
    (r"ssm\.(Get|Put|Delete)Parameter", "Name", "parameter/{}"),
    (r"secretsmanager\.(?!Create)\w+", "SecretId", "secret:{}-??????"),
    (r"lambda\.Invoke", "FunctionName", "function:{}"),
    (r"sns\.Publish\w*", "TopicArn", "{}"),
    (r"elbv2\.(Der|R)egisterTargets", "TargetGroupArn", "{}"),
    (r"sts\.AssumeRole", "RoleArn", "{}"),
)
_TAKES_NO_RESOURCE = re.compile(r"(ec2|autoscaling|elb|elbv2)\.Describe\w+|sts\.GetCallerIdentity")
_ALSO_ON_OTHERS = {"groups", "blockdevicemappings"}  # with these, the call also acts on a group or a volume

Patterns = Callable[[Any], list[str]]  # the names that a value can have, with ANY for what is not known
Arn = Callable[[str, str], str]  # from a service and a resource


class Grant(NamedTuple):
    actions: tuple[str, ...]
    resources: tuple[str, ...] = ("*",)
    tags: Mapping[str, list[str]] = {}  # that the resources must have
    notes: tuple[str, ...] = ()


def grants_of(kind: str, options: Mapping[str, Any], patterns: Patterns, arn: Arn) -> list[Grant]:
    return [_of_call(options, patterns, arn)] if kind == "aws" else _of_claim(options, patterns, arn)


def _of_call(options: Mapping[str, Any], patterns: Patterns, arn: Arn) -> Grant:
    operation = operations.find(options["aws"])
    signed_as = operation.model.service_model.signing_name
    prefix, names = _PREFIXES.get(signed_as, signed_as), _ACTIONS.get(str(operation), (operation.name,))
    given = options.get("with")
    given = {re.sub("[-_]", "", key).lower(): value for key, value in given.items()} if isinstance(given, dict) else {}
    if prefix == "s3" and "versionid" in given:
        names = tuple(name.replace("Object", "ObjectVersion") for name in names)
    actions = tuple(f"{prefix}:{name}" for name in names)
    notes = [] if actions == (f"{operation.service}:{operation.name}",) else [f"IAM calls it {' and '.join(actions)}"]
    if prefix in ("apigateway", "execute-api"):
        notes.append("this service's actions are not named for its operations: check this one")
    resources = _resources(str(operation), prefix, given, patterns, arn)
    if not (resources or _TAKES_NO_RESOURCE.fullmatch(str(operation))):
        notes.append("its resource cannot be told here, so it is allowed on all: narrow that")
    elif any(ANY in resource for resource in resources):
        notes.append("its resource has a wildcard for what is not known here")
    return Grant(actions, tuple(resources or ["*"]), notes=tuple(f"{operation}: {note}" for note in notes))


def _resources(call: str, prefix: str, given: Mapping[str, Any], patterns: Patterns, arn: Arn) -> list[str]:
    if prefix == "s3" and "bucket" in given and "copysource" not in given:
        keys = [f"/{key}" for key in patterns(given.get("key", ANY))] if {"key", "delete"} & {*given} else [""]
        partition = arn("s3", "").split(":")[1]
        return [f"arn:{partition}:s3:::{bucket}{key}" for bucket in patterns(given["bucket"]) for key in keys]
    for calls, parameter, form in _RESOURCES:
        if re.fullmatch(calls, call) and parameter.lower() in given and not _ALSO_ON_OTHERS & {*given}:
            names = patterns(given[parameter.lower()])
            if form == "{}" and not all(name.startswith("arn:") for name in names):
                return []
            arns = [name if name.startswith("arn:") else arn(prefix, form.format(name.lstrip("/"))) for name in names]
            return [one for found in arns for one in _as_iam_sees(found, prefix, given, patterns)]
    return []


def _as_iam_sees(arn: str, prefix: str, given: Mapping[str, Any], patterns: Patterns) -> list[str]:
    if prefix == "ssm":  # with no version or label
        return [":".join(arn.split(":")[:6])]
    if prefix == "lambda" and "qualifier" in given:
        return [f"{arn}:{qualifier}" for qualifier in patterns(given["qualifier"])]
    if prefix == "secretsmanager" and not arn.endswith("??????"):  # it may have been given without its ending
        return [arn, f"{arn}-??????"]
    return [arn]


def _of_claim(options: Mapping[str, Any], patterns: Patterns, arn: Arn) -> list[Grant]:
    """The call names both the thing and the instance. Only the thing has the tags."""
    kind, ids, tags = KINDS[options["attach"]], options.get("id"), options.get("tags") or {}
    names = [name for one in (ids if isinstance(ids, list) else [ids]) for name in patterns(one)] if ids else [ANY]
    # One expression may yield a whole list.
    names = [name if name.startswith(kind.id_prefix) else ANY for name in names]
    wanted = {key: patterns(value) for key, value in tags.items()} if isinstance(tags, dict) else {}
    notes = (
        () if wanted or ANY not in names else (f"attach: any {options['attach']} is allowed, as none is known here",)
    )
    ours = ["instance/*", "network-interface/*"] if options["attach"] == "address" else ["instance/*"]
    return [
        Grant((f"ec2:{kind.describe}",)),
        Grant((f"ec2:{kind.claim}",), tuple(arn("ec2", f"{kind.resource}/{name}") for name in names), wanted, notes),
        Grant((f"ec2:{kind.claim}",), tuple(arn("ec2", resource) for resource in ours)),
    ]
