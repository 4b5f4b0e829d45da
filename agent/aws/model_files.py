"""botocore's data files, read for calls alone. The guard keeps them for a whole run."""

from __future__ import annotations

import gzip
import json
import os
from typing import Any

# Of the 300 in the table of endpoints, those that a slim client is made for.
_SERVICES = {"s3", "secretsmanager", "ssm"}


def read_model(path: str) -> Any:
    """As plain dicts, in half the time and memory of botocore's OrderedDicts. None if there is no such file."""
    for suffix, opener in ((".json", open), (".json.gz", gzip.open)):
        if os.path.isfile(path + suffix):
            with opener(path + suffix, "rb") as file:
                return _trimmed(json.loads(file.read()))
    return None


def _trimmed(model: Any) -> Any:
    """Without the prose, or other services' endpoints."""
    for partition in model.get("partitions", ()):
        if "services" in partition:
            partition["services"] = {name: value for name, value in partition["services"].items() if name in _SERVICES}
    for part in (*model.get("shapes", {}).values(), *model.get("operations", {}).values()):
        for described in (part, *part.get("members", {}).values()):
            described.pop("documentation", None)
    return model
