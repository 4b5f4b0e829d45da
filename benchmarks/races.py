"""Sets the agent against its peers, and prints how they compare."""

from functools import partial

from .report import figure, times
from .trial import USUAL_LINK

AGENT = "agent"


def race(bench, work, rivals, link=USUAL_LINK):
    """`rivals` has a function for each name, fastest first, that takes one turn. Return the samples, by name."""
    contenders = {AGENT: partial(bench.agent, work, link)}
    rival_names = list(rivals)[: bench.peer_count]
    for name in rival_names:
        contenders[name] = rivals[name]

    samples = bench.interleave(contenders)
    medians = times(samples)
    for name in rival_names:
        figure(f"{AGENT} / {name}", medians[AGENT] / medians[name], "x")
    return samples
