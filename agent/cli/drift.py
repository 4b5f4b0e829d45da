"""`drift`: names the inputs that have changed since this instance applied its config."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from typing import NamedTuple

from agent.cli.arguments import Parser, require_root
from agent.cli.inputs import aws_deadline
from agent.cli.output import say, say_masked
from agent.errors import explain
from agent.host.layout import Layout
from agent.redaction import SECRETS
from agent.state.request import restore_environment
from agent.terminal import STDOUT
from agent.tools.applied import last_applied
from agent.tools.drift import Change, Drift

_EXIT_CODES = {"same": 0, "drifted": 1, "unknown": 2}


class _Comparison(NamedTuple):
    fingerprint: str  # This is of the config that was applied.
    changes: Sequence[Change]
    unknown: Sequence[str]  # These are the reasons why an input could not be compared.

    @property
    def state(self) -> str:
        if self.changes:
            return "drifted"
        if self.unknown:
            return "unknown"
        return "same"


def parse_drift(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "drift",
        "Name each input that has changed since this instance applied its config. It changes nothing.\n"
        "Exits 0 the same, 1 drifted, 2 cannot tell.",
        "",
        "--json",
    )
    parser.add_switch("--json", help="print the answer as JSON")
    return parser.parse_args(arguments)


def drift(arguments: list[str]) -> int:
    options = parse_drift(arguments)
    comparison = _compare(Layout())
    if options.json:
        _show_as_json(comparison)
    else:
        _show(comparison)
    return _EXIT_CODES[comparison.state]


def _compare(layout: Layout) -> _Comparison:
    fingerprint = ""
    try:
        require_root(layout, "drift")
        applied = last_applied(layout)
        fingerprint = applied.snapshot.fingerprint
        restore_environment(applied.request)
        result = Drift(applied, aws_deadline())
        return _Comparison(fingerprint, result.changes, result.unknown)
    except Exception as error:
        # An exception that reached `main` would exit 1, which means "drifted".
        cause = explain(error, "os_error")
        reason = f"{cause.message}; {cause.hint}" if cause.hint else cause.message
        return _Comparison(fingerprint, changes=[], unknown=[reason])


def _show_as_json(comparison: _Comparison) -> None:
    changes = []
    for change in comparison.changes:
        changes.append({key: SECRETS.mask(text) for key, text in change._asdict().items()})

    document = {
        "state": comparison.state,
        "changes": changes,
        "unknown": [SECRETS.mask(reason) for reason in comparison.unknown],
        "fingerprint": comparison.fingerprint or None,
    }
    say(json.dumps(document, indent=2))


def _show(comparison: _Comparison) -> None:
    for change in comparison.changes:
        say_masked(f"{change.change:9}{change.input}: {change.detail}", fd=STDOUT)
    for reason in comparison.unknown:
        say_masked(f"cannot tell: {reason}", fd=STDOUT)
    if comparison.state == "same":
        say(f"no drift: this instance matches {comparison.fingerprint or 'its inputs'}")
