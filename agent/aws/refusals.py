"""Turns botocore's failures, and AWS's refusals (its error replies), into the agent's own errors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import botocore.exceptions as boto_errors
import botocore.parsers
from botocore.retries import standard

from agent.aws import clock_skew, http
from agent.errors import AgentError, Denied, Missing, Throttled, Transient

# These codes mean that the keys are wrong or have expired.
STALE_KEYS = {
    "ExpiredToken",
    "ExpiredTokenException",
    "TokenRefreshRequired",
    "InvalidToken",
    "RequestExpired",
    "InvalidClientTokenId",
    "InvalidAccessKeyId",
    "UnrecognizedClientException",
    "AuthFailure",
}
# A wrong clock may cause these. The reply to a HEAD has no body, so its code is only its status.
_CLOCK_ERRORS = {"RequestTimeTooSkewed", "RequestExpired", "AuthFailure", "403"}
_DENIALS = {"AccessDenied", "AccessDeniedException", "UnauthorizedOperation"}
_ABSENCES = {"ParameterNotFound", "ParameterVersionNotFound", "ResourceNotFoundException"}
_TRANSPORT_ERRORS = (
    boto_errors.ConnectionError,
    boto_errors.HTTPClientError,
    boto_errors.IncompleteReadError,
    botocore.parsers.ResponseParserError,
    *http.NETWORK_ERRORS,
)


@contextlib.contextmanager
def translated(subject: str, operation_model: Any = None) -> Iterator[None]:
    """Raise whatever botocore raises in this block as an AgentError, whose message begins with `subject`."""
    try:
        yield
    except boto_errors.ClientError as error:
        raise _error_for_reply(subject, error.response, operation_model) from error
    except _TRANSPORT_ERRORS as error:
        raise http.network_error(error, subject) from error
    except boto_errors.NoCredentialsError as error:
        raise Denied("no_credentials", f"{subject}: no AWS credentials", "log in, or set AWS_PROFILE") from error
    except (boto_errors.BotoCoreError, ValueError) as error:
        one_line = " ".join(str(error).split())
        raise AgentError("aws_error", f"{subject}: {one_line}") from error


def _error_for_reply(subject: str, reply: Any, operation_model: Any) -> AgentError:
    """Return the error for an error reply. If a wrong clock caused it, correct that for the next attempt."""
    metadata = reply.get("ResponseMetadata", {})
    code = reply.get("Error", {}).get("Code") or ""
    detail = reply.get("Error", {}).get("Message") or ""
    error = refusal_error(subject, metadata.get("HTTPStatusCode", 0), code, detail, operation_model)

    may_be_the_clock = "Signature" in code or code in _CLOCK_ERRORS
    if not may_be_the_clock:
        return error
    was_clock_wrong = clock_skew.correct_from(metadata.get("HTTPHeaders", {}).get("date", ""))
    if was_clock_wrong or code == "RequestTimeTooSkewed":
        return Transient("aws_error", error.message, "check the clock", answer=code)
    return error


def refusal_error(subject: str, status: int, code: str, detail: str, operation_model: Any = None) -> AgentError:
    """Return the error for a reply with this HTTP status, and with AWS's own error code and text."""
    parts = [subject, code or f"HTTP {status}", detail]
    message = ": ".join(part for part in parts if part)

    retry_context = standard.RetryContext(1, operation_model, {"Error": {"Code": code}})
    busy_hint = "AWS was busy or down for too long; try again"
    if status == 429 or _is_throttling(retry_context):
        return Throttled("aws_error", message, busy_hint, answer=code)
    is_server_trouble = status == 408 or status >= 500
    if is_server_trouble or code == "ResourceContention" or _is_transient(retry_context):
        return Transient("aws_error", message, busy_hint, answer=code)
    if status in (401, 403) or code in _DENIALS or code in STALE_KEYS:
        return Denied("access_denied", message, _denial_hint(code, detail), answer=code)
    if status == 404 or code in _ABSENCES:
        return Missing("not_found", message, "check the name and the region", answer=code)
    return AgentError("aws_error", message, answer=code)


def _is_throttling(context: standard.RetryContext) -> bool:
    """botocore knows the usual codes, and a service's model may name more."""
    if standard.ThrottledRetryableChecker().is_retryable(context):
        return True
    detector = standard.ModeledRetryErrorDetector()
    return bool(detector.detect_error_type(context) == detector.THROTTLING_ERROR)


def _is_transient(context: standard.RetryContext) -> bool:
    if standard.TransientRetryableChecker().is_retryable(context):
        return True
    detector = standard.ModeledRetryErrorDetector()
    return bool(detector.detect_error_type(context) == detector.TRANSIENT_ERROR)


def _denial_hint(code: str, detail: str) -> str:
    if code in STALE_KEYS or code == "SignatureDoesNotMatch":
        return "check that the credentials are right and have not expired: AWS_ACCESS_KEY_ID hides a role's"
    if "explicit deny" in detail:
        return "a policy denies this outright, so no permission would help: change the statement that denies it"
    return "`bootstrap-agent policy CONFIG` prints what the instance's role needs"
