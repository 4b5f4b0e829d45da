"""Large launches against a shared limit, on the clock of the model in tests/simulation."""

import multiprocessing

from simulation import crowd

from .report import figure

SIZES = (100, 1000, 10_000)
RATES = (10, 40, 100)
USUAL_HOOK = 300
LONG_HOOK = 3600


def launches(bench):
    """100 to 10,000 instances launched within a minute, against Auto Scaling's limit and Parameter Store's"""
    cases = [(bench.scaled(size), rate, USUAL_HOOK) for size in SIZES for rate in RATES]
    with multiprocessing.get_context("spawn").Pool(maxtasksperchild=1) as pool:
        outcomes = dict(zip(cases, pool.starmap(crowd.launch, cases, chunksize=1)))
        again = [(size, rate, LONG_HOOK) for (size, rate, _), outcome in outcomes.items() if outcome.lost]
        outcomes.update(zip(again, pool.starmap(crowd.launch, again, chunksize=1)))

    for (size, rate, hook), outcome in sorted(outcomes.items()):
        _row(f"{size:,} at {rate}/s, {hook} s hook", size, outcome)
    for size in map(bench.scaled, SIZES):
        _row(f"{size:,} at 40/s, Parameter Store", size, crowd.read_parameters(size, 40))

    goal = outcomes[bench.scaled(1000), 40, USUAL_HOOK]
    figure("1,000 at 40/s: lost", goal.lost, "", "<=", 0)
    figure("1,000 at 40/s: last / least", goal.last / goal.least, "x", "<=", 2)


def _row(label, size, outcome):
    admitted = outcome.calls["admitted"] / size
    refused = outcome.calls["refused"] / size
    print(
        f"  {label:38} last {outcome.last:5.0f} s, least {outcome.least:5.0f} s, lost {outcome.lost:5,}; "
        f"each made {admitted:.1f} calls, and {refused:.1f} that were refused"
    )
