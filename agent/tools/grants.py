"""What the `aws` and `attach` steps need of IAM. botocore's models do not say, so the differences are listed here."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

from agent.aws import operations
from agent.aws.claims import KINDS
from agent.inputs.names import ANY

# These services have a prefix in IAM that is not the name that their requests are signed for.
_PREFIXES = {"monitoring": "cloudwatch", "tagging": "tag"}
# These operations need actions that do not have the operation's own name.
_ACTIONS = {
    "dynamodb.TransactGetItems": ("GetItem",),
    "dynamodb.TransactWriteItems": ("ConditionCheckItem", "DeleteItem", "PutItem", "UpdateItem"),
    "lambda.Invoke": ("InvokeFunction",),
    "s3.CreateMultipartUpload": ("PutObject",),
    "s3.UploadPart": ("PutObject",),
    "s3.CompleteMultipartUpload": ("PutObject",),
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
# Each row has a pattern of calls, the parameter that names their one resource, and the end of that resource's ARN.
# Where the end is "{}", the parameter must be a whole ARN.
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
# With one of these parameters, a call also acts on a security group or a volume.
_ALSO_ON_OTHERS = {"groups", "blockdevicemappings"}
# An ARN has this many fields, before any version or label.
_ARN_FIELDS = 6

# This gives the names that a value can have, with ANY for what is not known.
Patterns = Callable[[Any], list[str]]
# This makes an ARN from a service and a resource.
Arn = Callable[[str, str], str]


class Grant(NamedTuple):
    actions: tuple[str, ...]
    resources: tuple[str, ...] = ("*",)
    tags: Mapping[str, list[str]] = {}  # The resources must have these tags.
    notes: tuple[str, ...] = ()


def grants_of(kind: str, options: Mapping[str, Any], patterns: Patterns, arn: Arn) -> list[Grant]:
    if kind == "aws":
        return [_grant_for_call(options, patterns, arn)]
    return _grants_for_attach(options, patterns, arn)


def without_version(parameter_arn: str) -> str:
    """IAM knows a parameter by its ARN without the version or label that may end it."""
    return ":".join(parameter_arn.split(":")[:_ARN_FIELDS])


def _grant_for_call(options: Mapping[str, Any], patterns: Patterns, arn: Arn) -> Grant:
    operation = operations.find(options["aws"])
    call = str(operation)
    signing_name = operation.model.service_model.signing_name
    prefix = _PREFIXES.get(signing_name, signing_name)
    parameters = _normalized_parameters(options.get("with"))

    names = _ACTIONS.get(call, (operation.name,))
    if prefix == "s3" and "versionid" in parameters:
        names = tuple(name.replace("Object", "ObjectVersion") for name in names)
    actions = tuple(f"{prefix}:{name}" for name in names)
    resources = _resources(call, prefix, parameters, patterns, arn)

    notes = []
    if actions != (f"{operation.service}:{operation.name}",):
        notes.append(f"IAM calls it {' and '.join(actions)}")
    if prefix in ("apigateway", "execute-api"):
        notes.append("this service's actions are not named for its operations: check this one")
    if not resources and not _TAKES_NO_RESOURCE.fullmatch(call):
        notes.append("its resource cannot be told here, so it is allowed on all: narrow that")
    if any(ANY in resource for resource in resources):
        notes.append("its resource has a wildcard for what is not known here")
    return Grant(actions, tuple(resources or ["*"]), notes=tuple(f"{call}: {note}" for note in notes))


def _normalized_parameters(written: Any) -> dict[str, Any]:
    """A config may write VersionId, version_id or version-id. Each becomes versionid."""
    if not isinstance(written, dict):
        return {}
    return {re.sub("[-_]", "", key).lower(): value for key, value in written.items()}


def _resources(call: str, prefix: str, parameters: Mapping[str, Any], patterns: Patterns, arn: Arn) -> list[str]:
    """Return the ARNs that the call acts on, or none if they cannot be told."""
    if prefix == "s3" and "bucket" in parameters and "copysource" not in parameters:
        return _s3_resources(parameters, patterns, arn)
    if _ALSO_ON_OTHERS.intersection(parameters):
        return []

    for calls, parameter, form in _RESOURCES:
        if not re.fullmatch(calls, call) or parameter.lower() not in parameters:
            continue
        resources = []
        for name in patterns(parameters[parameter.lower()]):
            if name.startswith("arn:"):
                resource = name
            elif form == "{}":
                return []
            else:
                resource = arn(prefix, form.format(name.lstrip("/")))
            resources += _as_iam_sees(resource, prefix, parameters, patterns)
        return resources
    return []


def _s3_resources(parameters: Mapping[str, Any], patterns: Patterns, arn: Arn) -> list[str]:
    endings = [""]
    acts_on_objects = "key" in parameters or "delete" in parameters
    if acts_on_objects:
        endings = [f"/{key}" for key in patterns(parameters.get("key", ANY))]

    # An ARN in S3 has a partition, but no region or account.
    partition = arn("s3", "").split(":")[1]
    resources = []
    for bucket in patterns(parameters["bucket"]):
        resources += [f"arn:{partition}:s3:::{bucket}{ending}" for ending in endings]
    return resources


def _as_iam_sees(arn: str, prefix: str, parameters: Mapping[str, Any], patterns: Patterns) -> list[str]:
    if prefix == "ssm":
        return [without_version(arn)]
    if prefix == "lambda" and "qualifier" in parameters:
        return [f"{arn}:{qualifier}" for qualifier in patterns(parameters["qualifier"])]
    if prefix == "secretsmanager" and not arn.endswith("??????"):
        # The ARN may have been given without the six random characters that end it.
        return [arn, f"{arn}-??????"]
    return [arn]


def _grants_for_attach(options: Mapping[str, Any], patterns: Patterns, arn: Arn) -> list[Grant]:
    """The call names both the attached resource and the instance. Only the resource has the tags."""
    kind = KINDS[options["attach"]]
    ids = _attached_ids(options.get("id"), kind.id_prefix, patterns)
    resources = tuple(arn("ec2", f"{kind.resource}/{resource_id}") for resource_id in ids)

    tags = {}
    if isinstance(options.get("tags"), dict):
        tags = {key: patterns(value) for key, value in options["tags"].items()}
    notes = []
    if ANY in ids and not tags:
        notes.append(f"attach: any {options['attach']} is allowed, as none is known here")

    targets = [arn("ec2", "instance/*")]
    if options["attach"] == "address":
        targets.append(arn("ec2", "network-interface/*"))

    attach_action = f"ec2:{kind.claim}"
    return [
        Grant((f"ec2:{kind.describe}",)),
        Grant((attach_action,), resources, tags, tuple(notes)),
        Grant((attach_action,), tuple(targets)),
    ]


def _attached_ids(written: Any, id_prefix: str, patterns: Patterns) -> list[str]:
    if not written:
        return [ANY]
    values = written if isinstance(written, list) else [written]
    ids = []
    for value in values:
        for pattern in patterns(value):
            # One expression may yield a whole list, and then its text is not an id.
            ids.append(pattern if pattern.startswith(id_prefix) else ANY)
    return ids
