"""Running the host's tools."""

from __future__ import annotations

import subprocess

Result = subprocess.CompletedProcess


def checked(result: Result[str]) -> Result[str]:
    if result.returncode != 0:
        raise AssertionError(f"{result.args} exited {result.returncode}:\n{result.stdout}{result.stderr}")
    return result


def host(*argv: object, check: bool = True, timeout: float = 600) -> Result[str]:
    result = subprocess.run(
        [str(word) for word in argv],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=timeout,
    )
    return checked(result) if check else result
