"""Parameter Store."""

from __future__ import annotations

import base64
import hashlib
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .policy import authorize
from .replies import AwsError, invalid, required, result
from .request import Request
from .server import Reply

if TYPE_CHECKING:
    from .simulator import SimulatedAws


@dataclass(frozen=True)
class _Version:
    value: str
    secure: bool
    modified: float


class Parameters:
    def __init__(self) -> None:
        self.versions: dict[str, list[_Version]] = {}

    def put(self, name: str, value: str, secure: bool = False) -> None:
        self.versions.setdefault(name, []).append(_Version(value, secure, time.time()))


def get_parameter(aws: SimulatedAws, request: Request) -> Reply:
    return result(request, {"Parameter": _read(aws, request, required(request, "Name"))})


def get_parameters(aws: SimulatedAws, request: Request) -> Reply:
    names = request.params.get("Names")
    if not isinstance(names, list) or not 1 <= len(names) <= 10:
        raise invalid(request, "Value at 'names' must have a length from 1 to 10")
    found, missing = [], []
    for name in sorted(set(names)):
        try:
            found.append(_read(aws, request, name))
        except AwsError:
            if request.call.denied:  # one forbidden name fails the whole call
                raise
            missing.append(name)
    return result(request, {"Parameters": found, "InvalidParameters": missing})


def _read(aws: SimulatedAws, request: Request, reference: str) -> dict[str, Any]:
    prefix, stored = aws.instance.arn("ssm", "parameter"), aws.parameters.versions
    name, _, selector = reference.removeprefix(prefix).partition(":")
    if name not in stored and name.count("/") == 1:
        name = name.removeprefix("/")  # an ARN has a slash even where the name has none
    arn = f"{prefix}/{name.removeprefix('/')}"
    authorize(aws, request, arn)
    if name not in stored or request.call.fault == "absent":
        raise AwsError(400, "ParameterNotFound", "")
    number = len(stored[name])
    if selector:
        if not selector.isdecimal() or not 1 <= int(selector) <= number:
            raise AwsError(400, "ParameterVersionNotFound", f"Version {selector} of {name} was not found.")
        number = int(selector)
    version = stored[name][number - 1]
    value = version.value
    if version.secure and not request.params.get("WithDecryption"):
        value = base64.b64encode(hashlib.sha512(value.encode()).digest()).decode()  # as ciphertext
    return {
        "Name": name,
        "ARN": arn,
        "Type": "SecureString" if version.secure else "String",
        "Value": value,
        "Version": number,
        "LastModifiedDate": version.modified,
        "DataType": "text",
        **({"Selector": f":{selector}"} if selector else {}),
    }
