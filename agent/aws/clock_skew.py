"""Signs by AWS's clock, once an error reply has shown ours to be wrong. botocore has no setting for that."""

from __future__ import annotations

import contextlib
import email.utils
import time
from typing import Any

import botocore.auth

LARGEST_SKEW_SECONDS = 120


class _AwsClock:
    """A mixin for botocore's signers, which corrects the time that they sign."""

    seconds_ahead = 0.0

    def _modify_request_before_signing(self, request: Any) -> None:
        with contextlib.suppress(AttributeError, TypeError):
            aws_time = time.gmtime(time.time() + _AwsClock.seconds_ahead)
            request.context["timestamp"] = time.strftime("%Y%m%dT%H%M%SZ", aws_time)
        super()._modify_request_before_signing(request)  # type: ignore[misc]


def correct_from(date_header: str) -> bool:
    """Adopt the time of AWS's reply if ours is far from it. Tell whether it was."""
    try:
        aws_time = email.utils.parsedate_to_datetime(date_header).timestamp()
    except (TypeError, ValueError):
        return False

    seconds_ahead = aws_time - time.time()
    if abs(seconds_ahead - _AwsClock.seconds_ahead) <= LARGEST_SKEW_SECONDS:
        return False
    _AwsClock.seconds_ahead = seconds_ahead
    _correct_signers()
    return True


def _correct_signers() -> None:
    """Only a host with a wrong clock gets here. If botocore has changed, its own signers stay as they are."""
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        signers: Any = botocore.auth.AUTH_TYPE_MAPS
        for name in ("v4", "s3v4"):
            signer = signers[name]
            if not issubclass(signer, _AwsClock):
                signers[name] = type(signer.__name__, (_AwsClock, signer), {})
