"""The instance metadata service, with IMDSv2 required."""

from __future__ import annotations

import json
import time
import uuid

from .account import Account
from .instance import Instance, sign_document
from .replies import AwsError, timestamp
from .request import Request
from .server import Reply

_TTL_HEADER = "x-aws-ec2-metadata-token-ttl-seconds"
_LONGEST_TTL = 21600
_MAC = "02:00:00:00:00:01"


def serve(aws: Account, request: Request) -> Reply:
    path = request.call.action
    if path == "token":
        return _issue_token(aws.instance, request)

    token = request.http.headers.get("x-aws-ec2-metadata-token", "")
    token_expires = aws.instance.tokens.get(token, 0.0)
    if token_expires <= time.monotonic():
        raise AwsError(401, "Unauthorized", "")
    if request.http.method not in ("GET", "HEAD"):
        raise AwsError(405, "MethodNotAllowed", "")

    items = _items(aws)
    if path in items:
        return _text_reply(items[path])
    children = _children(items, path)
    if not children:
        raise AwsError(404, "NotFound", "")
    return _text_reply("\n".join(children).encode())


def _text_reply(body: bytes) -> Reply:
    return Reply(200, body, {"Content-Type": "text/plain"})


def _children(items: dict[str, bytes], folder: str) -> list[str]:
    """List a folder as IMDS does, with a slash after each folder in it."""
    prefix = f"{folder}/" if folder else ""
    children = set()
    for path in items:
        if path.startswith(prefix):
            name, slash, _ = path.removeprefix(prefix).partition("/")
            children.add(name + slash)
    return sorted(children)


def _issue_token(instance: Instance, request: Request) -> Reply:
    http = request.http
    if http.method != "PUT":
        raise AwsError(405, "MethodNotAllowed", "")
    if "x-forwarded-for" in http.headers or not http.path.startswith("/latest/"):
        raise AwsError(403, "Forbidden", "")
    ttl = http.headers.get(_TTL_HEADER, "")
    if not ttl.isdecimal() or not 1 <= int(ttl) <= _LONGEST_TTL:
        raise AwsError(400, "BadRequest", "")

    token = uuid.uuid4().hex
    instance.tokens[token] = time.monotonic() + int(ttl)
    reply = _text_reply(token.encode())
    reply.headers[_TTL_HEADER] = ttl
    return reply


def _items(aws: Account) -> dict[str, bytes]:
    instance = aws.instance
    items = {f"meta-data/{path.strip('/')}": value.encode() for path, value in _meta_data(aws).items()}
    document = instance.document()
    items["dynamic/instance-identity/document"] = document
    items["dynamic/instance-identity/signature"] = sign_document(document)
    if instance.user_data is not None:
        items["user-data"] = instance.user_data
    return items


def _meta_data(aws: Account) -> dict[str, str]:
    instance = aws.instance
    domain = "ec2" if instance.region == "us-east-1" else f"{instance.region}.compute"
    hostname = f"ip-{instance.private_ip.replace('.', '-')}.{domain}.internal"
    items = {
        "ami-id": instance.image,
        "ami-launch-index": "0",
        "block-device-mapping/ami": "/dev/xvda",
        "block-device-mapping/root": "/dev/xvda",
        "hostname": hostname,
        "instance-id": instance.id,
        "instance-life-cycle": "on-demand",
        "instance-type": instance.type,
        "local-hostname": hostname,
        "local-ipv4": instance.private_ip,
        "mac": _MAC,
        f"network/interfaces/macs/{_MAC}/local-ipv4s": instance.private_ip,
        f"network/interfaces/macs/{_MAC}/subnet-id": "subnet-0123456789abcdef0",
        f"network/interfaces/macs/{_MAC}/vpc-id": "vpc-0123456789abcdef0",
        "placement/availability-zone": instance.zone,
        "placement/availability-zone-id": "use1-az1",
        "placement/region": instance.region,
        "security-groups": "default",
        "services/domain": instance.domain,
        "services/partition": instance.partition,
    }
    if instance.role:
        items.update(_role_items(instance))
    if instance.tags_in_imds:
        items.update(_tag_items(instance))
    if aws.group:
        items["autoscaling/target-lifecycle-state"] = aws.group.target
    items.update(instance.metadata)
    return items


def _role_items(instance: Instance) -> dict[str, str]:
    keys = instance.current_keys()
    profile = instance.arn("iam", f"instance-profile/{instance.role}")
    credentials = {
        "Code": "Success",
        "Type": "AWS-HMAC",
        "AccessKeyId": keys.access_key,
        "SecretAccessKey": keys.secret_key,
        "Token": keys.token,
        "Expiration": timestamp(keys.expires),
    }
    return {
        "iam/info": json.dumps({"Code": "Success", "InstanceProfileArn": profile}),
        f"iam/security-credentials/{instance.role}": json.dumps(credentials),
    }


def _tag_items(instance: Instance) -> dict[str, str]:
    tags = {key: value for key, value in instance.tags.copy().items() if "/" not in key}
    # A guess: with no tags at all, this is an empty list rather than a 404.
    items = {"tags/instance": "\n".join(sorted(tags))}
    for key, value in tags.items():
        items[f"tags/instance/{key}"] = value
    return items
