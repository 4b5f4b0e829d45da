"""botocore's failures, and AWS's refusals, as the agent's own errors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import botocore.exceptions as boto_errors
import botocore.parsers
from botocore.retries import standard

from agent.aws import clock_skew, http
from agent.errors import AgentError, Denied, Missing, Throttled, Transient

STALE_KEYS = {
    *("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "InvalidToken", "RequestExpired"),
    *("InvalidClientTokenId", "InvalidAccessKeyId", "UnrecognizedClientException", "AuthFailure"),
}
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
    try:
        yield
    except boto_errors.ClientError as error:
        reply: Any = error.response
        answer, said = (reply.get("Error", {}).get(key) or "" for key in ("Code", "Message"))
        status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        date = reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("date", "")
        refusal = refusal_error(subject, status, answer, said, operation_model)
        skewed = "Signature" in answer or answer in ("RequestTimeTooSkewed", "RequestExpired", "AuthFailure", "403")
        if skewed and (clock_skew.learn(date) or answer == "RequestTimeTooSkewed"):
            refusal = Transient("aws_error", refusal.message, "check the clock", answer=answer)
        raise refusal from error
    except _TRANSPORT_ERRORS as error:
        raise http.network_error(error, subject) from error
    except boto_errors.NoCredentialsError as error:
        raise Denied("no_credentials", f"{subject}: no AWS credentials", "log in, or set AWS_PROFILE") from error
    except (boto_errors.BotoCoreError, ValueError) as error:
        raise AgentError("aws_error", f"{subject}: {' '.join(str(error).split())}") from error


def refusal_error(subject: str, status: int, answer: str, said: str, operation_model: Any = None) -> AgentError:
    message = ": ".join(filter(None, (subject, answer or f"HTTP {status}", said)))
    busy = "AWS was busy or down for too long; try again"
    context = standard.RetryContext(1, operation_model, {"Error": {"Code": answer}})
    modelled = standard.ModeledRetryErrorDetector()
    kind_in_model = modelled.detect_error_type(context)
    is_throttle = standard.ThrottledRetryableChecker().is_retryable(context)
    if is_throttle or kind_in_model == modelled.THROTTLING_ERROR or status == 429:
        return Throttled("aws_error", message, busy, answer=answer)
    is_passing = standard.TransientRetryableChecker().is_retryable(context) or answer == "ResourceContention"
    if is_passing or kind_in_model == modelled.TRANSIENT_ERROR or status == 408 or status >= 500:
        return Transient("aws_error", message, busy, answer=answer)
    if answer in _DENIALS or answer in STALE_KEYS or status in (401, 403):
        hint = "`bootstrap-agent policy CONFIG` prints what the instance's role needs"
        if "explicit deny" in said:
            hint = "a policy denies this outright, so no permission would help: change the statement that denies it"
        if answer in STALE_KEYS or answer == "SignatureDoesNotMatch":
            hint = "check that the credentials are right and have not expired: AWS_ACCESS_KEY_ID hides a role's"
        return Denied("access_denied", message, hint, answer=answer)
    if answer in _ABSENCES or status == 404:
        return Missing("not_found", message, "check the name and the region", answer=answer)
    return AgentError("aws_error", message, answer=answer)
