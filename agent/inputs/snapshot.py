"""A config and the versions of its inputs at one moment. Its digest is the fingerprint."""

from __future__ import annotations

from concurrent import futures
from typing import NamedTuple

from agent.config.scope import Scope
from agent.errors import AgentError
from agent.inputs.configs import Config
from agent.inputs.meaning import digest, plan_digest
from agent.inputs.survey import TAG, Gap, Survey
from agent.inputs.versions import version_of
from agent.redaction import SECRETS

LOOKS_AT_ONCE = 8


class Snapshot(NamedTuple):
    plan: str
    versions: dict[str, str | None]  # None where the look failed
    masked: dict[str, str]  # how to show each name that was made from a secret
    gaps: list[str]

    @property
    def fingerprint(self) -> str:
        """Empty if anything is left out."""
        return "" if self.gaps else digest([self.plan, self.versions])

    def shown(self, key: str) -> str:
        return self.masked.get(key, key)


def take_snapshot(config: Config, survey: Survey, scope: Scope) -> Snapshot:
    """Only what the scope has not read already is looked at."""
    gaps = list(survey.gaps)
    # Where one step needs what another may do without, the stricter comes last, and stands.
    wanted = {i.key: i for i in sorted(survey.inputs, key=lambda i: not i.optional) if i.kind != TAG}
    versions: dict[str, str | None] = {key: scope.inputs.get(key) for key in sorted(wanted)}
    pool = futures.ThreadPoolExecutor(LOOKS_AT_ONCE)
    unread = [key for key, version in versions.items() if version is None]
    looks = {key: pool.submit(version_of, wanted[key], scope.aws, scope.deadline) for key in unread}
    answered = futures.wait(looks.values(), scope.deadline.remaining() + 1).done
    pool.shutdown(wait=False, cancel_futures=True)
    for key, look in looks.items():
        try:
            if look not in answered:
                raise AgentError("timeout", f"{key}: no answer in time")
            versions[key] = look.result()
        except AgentError as error:
            gaps.append(Gap(survey.inputs[wanted[key]], error))
    masked = {key: shown for key in versions if (shown := SECRETS.mask(key)) != key}
    return Snapshot(plan_digest(config.plan), versions, masked, list(dict.fromkeys(map(str, gaps))))
