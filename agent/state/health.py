"""What is kept of the health check between two of its runs. It is all in the launch's store."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from agent.state.store import Store

_RENEWED = "health-values"


def keep_renewed_values(store: Store, values: Mapping[str, Any] | None) -> None:
    store.remember(_RENEWED, values)


def with_renewed_values(store: Store, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the check's settings, with any values that have changed since the launch under the key "renewed"."""
    return {**settings, "renewed": store.recall(_RENEWED)}
