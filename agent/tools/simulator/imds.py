"""The instance metadata service, with IMDSv2 required."""

from __future__ import annotations

import json
import time
import uuid
from typing import TYPE_CHECKING

from .instance import Instance, sign_document
from .replies import AwsError, timestamp
from .request import Request
from .server import Reply

if TYPE_CHECKING:
    from .simulator import SimulatedAws

_TTL = "x-aws-ec2-metadata-token-ttl-seconds"
_TEXT = {"Content-Type": "text/plain"}


def serve(aws: SimulatedAws, request: Request) -> Reply:
    path = request.call.action
    if path == "token":
        return _token(aws.instance, request)
    token = request.http.headers.get("x-aws-ec2-metadata-token", "")
    if aws.instance.tokens.get(token, 0.0) <= time.monotonic():
        raise AwsError(401, "Unauthorized", "")
    if request.http.method not in ("GET", "HEAD"):
        raise AwsError(405, "MethodNotAllowed", "")
    items = _items(aws)
    if path in items:
        return Reply(200, items[path], dict(_TEXT))
    prefix = f"{path}/" if path else ""
    below = {"".join(name[len(prefix) :].partition("/")[:2]) for name in items if name.startswith(prefix)}
    if not below:
        raise AwsError(404, "NotFound", "")
    return Reply(200, "\n".join(sorted(below)).encode(), dict(_TEXT))


def _token(instance: Instance, request: Request) -> Reply:
    http = request.http
    if http.method != "PUT":
        raise AwsError(405, "MethodNotAllowed", "")
    if "x-forwarded-for" in http.headers or not http.path.startswith("/latest/"):
        raise AwsError(403, "Forbidden", "")
    ttl = http.headers.get(_TTL, "")
    if not ttl.isdecimal() or not 1 <= int(ttl) <= 21600:
        raise AwsError(400, "BadRequest", "")
    token = uuid.uuid4().hex
    instance.tokens[token] = time.monotonic() + int(ttl)
    return Reply(200, token.encode(), {**_TEXT, _TTL: ttl})


def _items(aws: SimulatedAws) -> dict[str, bytes]:
    instance = aws.instance
    items = {f"meta-data/{path.strip('/')}": value.encode() for path, value in _meta_data(aws).items()}
    document = instance.document()
    items["dynamic/instance-identity/document"] = document
    items["dynamic/instance-identity/signature"] = sign_document(document)
    if instance.user_data is not None:
        items["user-data"] = instance.user_data
    return items


def _meta_data(aws: SimulatedAws) -> dict[str, str]:
    instance, mac = aws.instance, "02:00:00:00:00:01"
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
        "mac": mac,
        f"network/interfaces/macs/{mac}/local-ipv4s": instance.private_ip,
        f"network/interfaces/macs/{mac}/subnet-id": "subnet-0123456789abcdef0",
        f"network/interfaces/macs/{mac}/vpc-id": "vpc-0123456789abcdef0",
        "placement/availability-zone": instance.zone,
        "placement/availability-zone-id": "use1-az1",
        "placement/region": instance.region,
        "security-groups": "default",
        "services/domain": instance.domain,
        "services/partition": instance.partition,
    }
    if instance.role:
        keys = instance.current_keys()
        profile = instance.arn("iam", f"instance-profile/{instance.role}")
        items["iam/info"] = json.dumps({"Code": "Success", "InstanceProfileArn": profile})
        items[f"iam/security-credentials/{instance.role}"] = json.dumps(
            {
                "Code": "Success",
                "Type": "AWS-HMAC",
                "AccessKeyId": keys.access_key,
                "SecretAccessKey": keys.secret_key,
                "Token": keys.token,
                "Expiration": timestamp(keys.expires),
            }
        )
    if instance.tags_in_imds:
        # A guess: with no tags at all, this is an empty list rather than a 404.
        tags = {key: value for key, value in instance.tags.copy().items() if "/" not in key}
        items["tags/instance"] = "\n".join(sorted(tags))
        items.update({f"tags/instance/{key}": value for key, value in tags.items()})
    if aws.group:
        items["autoscaling/target-lifecycle-state"] = aws.group.target
    return {**items, **instance.metadata}
