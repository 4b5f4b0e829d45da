"""Names this build of the agent, from what the installer recorded beside the package.

That record is the same from a wheel, an sdist, a git URL or a folder, and needs neither git nor its tags.
It is read without importlib.metadata, which is slow to load: a run stores the name before it arms its guard.
"""

from __future__ import annotations

import functools
import json
import zlib
from pathlib import Path

from agent import __version__

_COMMIT_DIGITS = 12


@functools.cache
def this_build() -> str:
    site_packages = Path(__file__).parents[2]
    return build_name(site_packages / f"bootstrap_agent-{__version__}.dist-info")


def build_name(dist_info: Path) -> str:
    """Return a version such as 0.2.0+5d1c9e07.g3fa9c1d2e4b5, without the parts that are not known."""
    parts = [part for part in (_checksum_of_files(dist_info), _commit(dist_info)) if part]
    if not parts:
        return __version__
    return f"{__version__}+{'.'.join(parts)}"


def _checksum_of_files(dist_info: Path) -> str:
    """RECORD has a line for each file, with its path, hash and size. An editable install lists none of ours."""
    try:
        lines = (dist_info / "RECORD").read_bytes().splitlines()
    except OSError:
        return ""

    # Bytecode differs with the Python and the installer.
    ours = sorted(line for line in lines if line.startswith(b"agent/") and b"/__pycache__/" not in line)
    if not ours:
        return ""
    return f"{zlib.crc32(b''.join(ours)):08x}"


def _commit(dist_info: Path) -> str:
    """Only an install from a repository's URL records one (PEP 610). The URL is left out: it may hold a password."""
    try:
        origin = json.loads((dist_info / "direct_url.json").read_bytes())
        return f"g{origin['vcs_info']['commit_id'][:_COMMIT_DIGITS]}"
    except (OSError, ValueError, LookupError, TypeError):
        return ""
