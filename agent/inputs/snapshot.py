"""Records a config and the versions of its inputs at one moment. The digest of that is the fingerprint."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent import futures
from typing import NamedTuple

from agent.config.scope import Scope
from agent.errors import AgentError
from agent.inputs.configs import Config
from agent.inputs.meaning import digest, plan_digest
from agent.inputs.survey import TAG, Gap, Input, Survey
from agent.inputs.versions import version_of
from agent.redaction import SECRETS

PARALLEL_READS = 8
# A call that the deadline ends gets this long to report its own error, which says more than a timeout.
_GRACE_SECONDS = 1


class Snapshot(NamedTuple):
    plan: str  # The plan's digest.
    versions: dict[str, str | None]  # A version is None if it could not be read.
    masked: dict[str, str]  # How to show each name that was made from a secret.
    gaps: list[str]

    @property
    def fingerprint(self) -> str:
        """There is none if anything is left out."""
        if self.gaps:
            return ""
        return digest([self.plan, self.versions])

    def shown(self, key: str) -> str:
        return self.masked.get(key, key)


def take_snapshot(config: Config, survey: Survey, scope: Scope) -> Snapshot:
    """AWS is asked only about the inputs that the scope has not read already."""
    inputs = _versioned_inputs(survey)
    versions = {key: scope.inputs.get(key) for key in sorted(inputs)}
    unread = {key: inputs[key] for key, version in versions.items() if version is None}

    gaps = list(survey.gaps)
    for key, result in _read_versions(unread, scope).items():
        if isinstance(result, AgentError):
            gaps.append(Gap(survey.inputs[inputs[key]], result))
        else:
            versions[key] = result

    masked = {}
    for key in versions:
        masked_key = SECRETS.mask(key)
        if masked_key != key:
            masked[key] = masked_key

    gap_texts = list(dict.fromkeys(str(gap) for gap in gaps))
    return Snapshot(plan_digest(config.plan), versions, masked, gap_texts)


def _versioned_inputs(survey: Survey) -> dict[str, Input]:
    """Return the inputs by their keys. Where one step needs what another may do without, it is needed."""
    optional = [source for source in survey.inputs if source.optional]
    required = [source for source in survey.inputs if not source.optional]
    return {source.key: source for source in optional + required if source.kind != TAG}


def _read_versions(inputs: Mapping[str, Input], scope: Scope) -> dict[str, str | AgentError]:
    """Return each input's version, or the reason why it could not be read."""
    pool = futures.ThreadPoolExecutor(PARALLEL_READS)
    calls = {}
    for key, source in inputs.items():
        calls[key] = pool.submit(version_of, source, scope.aws, scope.deadline)
    finished, _ = futures.wait(calls.values(), scope.deadline.remaining() + _GRACE_SECONDS)
    pool.shutdown(wait=False, cancel_futures=True)

    results: dict[str, str | AgentError] = {}
    for key, call in calls.items():
        if call not in finished:
            results[key] = AgentError("timeout", f"{key}: no answer in time")
            continue
        try:
            results[key] = call.result()
        except AgentError as error:
            results[key] = error
    return results
