"""Large launches against a shared limit, on the clock of the model in tests/simulation."""

import multiprocessing
from typing import NamedTuple

from simulation import crowd

SIZES = (100, 1000, 10_000)
RATES = (10, 40, 100)
PARAMETER_STORE_RATE = 40
USUAL_HOOK_SECONDS = 300
LONG_HOOK_SECONDS = 3600


class Case(NamedTuple):
    size: int
    rate: int
    hook_seconds: int


def launches(bench):
    """100 to 10,000 instances launched within a minute, against Auto Scaling's limit and Parameter Store's"""
    sizes = [bench.scaled(size) for size in SIZES]
    cases = []
    for size in sizes:
        for rate in RATES:
            cases.append(Case(size, rate, USUAL_HOOK_SECONDS))
    outcomes = _launch_all(cases)

    # A launch that lost instances is played again, with a hook that waits longer.
    lossy_cases = [case for case in cases if outcomes[case].lost]
    patient_cases = [case._replace(hook_seconds=LONG_HOOK_SECONDS) for case in lossy_cases]
    outcomes.update(_launch_all(patient_cases))

    for case in sorted(outcomes):
        _print_row(f"{case.size:,} at {case.rate}/s, {case.hook_seconds} s hook", case.size, outcomes[case])
    for size in sizes:
        outcome = crowd.read_parameters(size, PARAMETER_STORE_RATE)
        _print_row(f"{size:,} at {PARAMETER_STORE_RATE}/s, Parameter Store", size, outcome)


def _launch_all(cases):
    """Return the outcome of each case. Each is played in a new process."""
    context = multiprocessing.get_context("spawn")
    with context.Pool(maxtasksperchild=1) as pool:
        outcomes = pool.starmap(crowd.launch, cases, chunksize=1)
    return dict(zip(cases, outcomes))


def _print_row(label, size, outcome):
    admitted = outcome.calls["admitted"] / size
    refused = outcome.calls["refused"] / size
    print(
        f"  {label:44} last {outcome.last:5.0f} s, least {outcome.least:5.0f} s, lost {outcome.lost:5,}; "
        f"each made {admitted:.1f} calls, and {refused:.1f} that were refused"
    )
