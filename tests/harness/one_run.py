"""Many cases in one run, as it is starting the agent that costs."""

import os
import subprocess

import pytest

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away, or mount")


def outcomes(host, steps, **options):
    """For each step: whether it changed anything, or else the message and the hint of its failure."""
    named = [{**step, "name": f"case-{number}", "ignore_errors": True} for number, step in enumerate(steps)]
    result = host.run({"steps": named}, **options)
    assert result.code == 0, result.output
    return [_outcome_of(step) for step in host.published()["steps"]]


def _outcome_of(step):
    reason = step["reason"]
    if reason:
        return f"{reason['message']}; {reason['hint']}"
    return step["changed"]


def check(host, changing, failing=(), **options):
    """Each of `changing` must change something, and nothing when it comes again. `failing` has (step, its error)."""
    failing_steps = [step for step, _error in failing]
    results = outcomes(host, [*changing, *changing, *failing_steps], **options)

    count = len(changing)
    assert results[:count] == [True] * count, results
    assert results[count : 2 * count] == [False] * count, results
    for outcome, (step, expected) in zip(results[2 * count :], failing):
        assert expected in str(outcome), (step, outcome)


def in_namespaces(script, command):
    """A program that runs the script and then the command, with mounts and a network of their own."""
    unshare = ["unshare", "--mount", "--net"]
    probe = subprocess.run([*unshare, "true"], capture_output=True)
    if probe.returncode != 0:
        pytest.skip("this machine allows no namespaces")
    return [*unshare, "sh", "-ec", f'{script}\n"$@"', "sh", command]


def mode(path):
    return f"{path.lstat().st_mode & 0o7777:04o}"


def owner(path):
    return path.lstat().st_uid, path.lstat().st_gid
