"""Signing by AWS's clock, once a refusal has shown ours to be wrong. botocore has no setting for that."""

from __future__ import annotations

import contextlib
import email.utils
import time
from typing import Any

import botocore.auth

LARGEST_SKEW = 120


class _AwsClock:
    ahead = 0.0

    def _modify_request_before_signing(self, request: Any) -> None:
        with contextlib.suppress(AttributeError, TypeError):
            request.context["timestamp"] = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(time.time() + _AwsClock.ahead))
        super()._modify_request_before_signing(request)  # type: ignore[misc]


def learn(date: str) -> bool:
    """Tells whether the refused request was signed with a time that was off."""
    with contextlib.suppress(TypeError, ValueError):
        ahead = email.utils.parsedate_to_datetime(date).timestamp() - time.time()
        if abs(ahead - _AwsClock.ahead) > LARGEST_SKEW:
            _AwsClock.ahead = ahead
            _correct_signers()
            return True
    return False


def _correct_signers() -> None:
    """Only a host with a wrong clock gets here. If botocore has changed, its own signers stay as they are."""
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        signers: Any = botocore.auth.AUTH_TYPE_MAPS
        for name in ("v4", "s3v4"):
            if not issubclass(signers[name], _AwsClock):
                signers[name] = type(signers[name].__name__, (_AwsClock, signers[name]), {})
