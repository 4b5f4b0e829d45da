"""Parameter Store's API."""

from __future__ import annotations

import base64
import hashlib
from typing import Any

from .account import Account
from .policy import authorize
from .replies import AwsError, invalid, required, result
from .request import Request
from .server import Reply

_MOST_NAMES = 10


def get_parameter(aws: Account, request: Request) -> Reply:
    name = required(request, "Name")
    return result(request, {"Parameter": _read(aws, request, name)})


def get_parameters(aws: Account, request: Request) -> Reply:
    names = request.params.get("Names")
    if not isinstance(names, list) or not 1 <= len(names) <= _MOST_NAMES:
        raise invalid(request, f"Value at 'names' must have a length from 1 to {_MOST_NAMES}")

    parameters = []
    missing = []
    for name in sorted(set(names)):
        try:
            parameters.append(_read(aws, request, name))
        except AwsError:
            # One forbidden name fails the whole call.
            if request.call.denied:
                raise
            missing.append(name)
    return result(request, {"Parameters": parameters, "InvalidParameters": missing})


def _read(aws: Account, request: Request, reference: str) -> dict[str, Any]:
    """Describe one parameter. The reference is a name or an ARN, perhaps followed by :VERSION."""
    stored = aws.parameters.versions
    arn_prefix = aws.instance.arn("ssm", "parameter")
    name, _, selector = reference.removeprefix(arn_prefix).partition(":")
    if name not in stored and name.count("/") == 1:
        # An ARN has a slash even where the name has none.
        name = name.removeprefix("/")

    arn = f"{arn_prefix}/{name.removeprefix('/')}"
    authorize(aws, request, arn)
    if name not in stored or request.call.fault == "absent":
        raise AwsError(400, "ParameterNotFound", "")

    number = _version_number(name, selector, newest=len(stored[name]))
    version = stored[name][number - 1]
    value = version.value
    if version.secure and not request.params.get("WithDecryption"):
        value = _as_ciphertext(value)

    parameter = {
        "Name": name,
        "ARN": arn,
        "Type": "SecureString" if version.secure else "String",
        "Value": value,
        "Version": number,
        "LastModifiedDate": version.modified,
        "DataType": "text",
    }
    if selector:
        parameter["Selector"] = f":{selector}"
    return parameter


def _version_number(name: str, selector: str, newest: int) -> int:
    if not selector:
        return newest
    if not selector.isdecimal() or not 1 <= int(selector) <= newest:
        raise AwsError(400, "ParameterVersionNotFound", f"Version {selector} of {name} was not found.")
    return int(selector)


def _as_ciphertext(value: str) -> str:
    digest = hashlib.sha512(value.encode()).digest()
    return base64.b64encode(digest).decode()
