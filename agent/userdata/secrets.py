"""Learns the secrets that the userdata writes out, before any of cloud-init's messages or output is quoted."""

from __future__ import annotations

import contextlib

from agent.host.cloud_init import CloudInit, tail
from agent.redaction import SECRETS
from agent.userdata.cloud_config import InvalidCloudConfig, parse_cloud_config
from agent.userdata.parts import LARGEST_USERDATA
from agent.userdata.scripts import scripts_in


def hide_written_secrets(cloud_init: CloudInit) -> None:
    """Every part counts, as one script may print what another has stored."""
    instance = cloud_init.instance_directory
    for script in [*scripts_in(instance / "boothooks"), *scripts_in(instance / "scripts")]:
        SECRETS.hide_named(tail(script, LARGEST_USERDATA).decode("utf-8", "replace"))
    with contextlib.suppress(InvalidCloudConfig, RecursionError):
        SECRETS.hide_named(parse_cloud_config(tail(instance / "cloud-config.txt", LARGEST_USERDATA)))
