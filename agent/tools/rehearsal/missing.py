"""Deals with a lookup or an object that no flag supplied: it names the flag, and then fails or goes on without."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agent.aws.s3_names import Location
from agent.config.scope import Scope
from agent.errors import Missing
from agent.logs import log
from agent.tools.rehearsal.settings import STAND_IN, Rehearsal

_FLAG_OF_LOOKUP = {"tag": "--tag", "ssm": "--parameter", "secret": "--secret", "imds": "--imds"}


class RehearsedScope(Scope):
    def given_facts(self) -> Mapping[str, str]:
        return Rehearsal.current().facts

    def may_get_tag(self, key: str) -> bool:
        return key in Rehearsal.current().tags

    def instead_of(self, lookup: str, arguments: Sequence[str], error: Missing) -> Any:
        name = arguments[0] if arguments else "NAME"
        value = "VALUE"
        if len(arguments) > 1:
            # The second argument is a key within a JSON value.
            value = json.dumps({arguments[1]: "VALUE"})

        # When a secret was supplied and lacks the key, the fault is real, and no stand-in may hide it.
        lacks_only_the_key = lookup == "secret" and not error.answer
        is_forgiven = Rehearsal.current().stands_in and not lacks_only_the_key
        _report(error, _FLAG_OF_LOOKUP[lookup], f"{name}={value}", is_forgiven)

        # The stand-in is spelt so that it passes for a bucket, an account or part of a path.
        words = re.findall(r"[A-Za-z0-9]+", " ".join(arguments))
        return "-".join([STAND_IN, *words])


@contextlib.contextmanager
def missing_object_forgiven(source: str) -> Iterator[None]:
    """Suppress the error for an object that no flag supplied. Without stand-ins, only add the flag to the error."""
    try:
        yield
    except Missing as error:
        if not source.startswith("s3://"):
            raise
        rehearsal = Rehearsal.current()
        url, _, _ = source.partition("#sha256=")
        is_forgiven = rehearsal.stands_in and not _should_exist(url, rehearsal)
        placeholder = "DIR" if url.endswith("/") else "FILE"
        _report(error, "--object", f"{url}={placeholder}", is_forgiven)


def _should_exist(url: str, rehearsal: Rehearsal) -> bool:
    """A bucket that was supplied is taken as complete, unless a stand-in is part of the object's name."""
    return STAND_IN not in url and Location.parse(url).bucket in rehearsal.buckets


def _report(error: Missing, flag: str, argument: str, is_forgiven: bool) -> None:
    """Log the flag that would supply what is missing, and raise the error unless it is forgiven."""
    flag = f"{flag} {shlex.quote(argument)}"
    log.warning("not_supplied", flag=flag, stood_in=is_forgiven)
    if not is_forgiven:
        error.hint = f"in a rehearsal, supply it with {flag}"
        raise error
