"""Masks secrets in text that leaves the agent."""

from __future__ import annotations

import re

from agent.redaction.registry import Secrets
from agent.redaction.stream import MaskedStream

__all__ = ["SECRETS", "MaskedStream", "Secrets", "public_url"]

# There is one registry for the process: a secret that any part has seen is masked by every part.
SECRETS = Secrets()


def public_url(url: str) -> str:
    """Return a source without its password and its query. In an S3 key, ? is an ordinary letter."""
    if not url.startswith(("https://", "http://")):
        return url

    without_query = re.split("[?#]", url)[0]
    return re.sub(r"(?<=://)[^/]*@", "", without_query, count=1)
