"""Prints the lines of the benchmark's table."""

import operator
from statistics import median

_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


def spread(label, values, unit, note=""):
    """Print the median with the least and the most, and return it."""
    print(f"  {label:38} {median(values):9.3f} {unit:4} ({min(values):.3f} to {max(values):.3f}){note}")
    return median(values)


def times(samples):
    """Print each contender's times, and return the medians."""
    medians = {}
    for name, turns in samples.items():
        cpu = median(turn.stand_in_cpu for turn in turns)
        note = f"  stand-in CPU {cpu:.2f} s" if cpu else ""
        medians[name] = spread(name, [turn.seconds for turn in turns], "s", note)
    return medians


def figure(label, value, unit, comparison=None, target=None):
    verdict = ""
    if comparison:
        is_met = _COMPARISONS[comparison](value, target)
        outcome = "met" if is_met else "MISSED"
        verdict = f"target {comparison} {target:g}: {outcome}"
    print(f"  {label:38} {value:9.3f} {unit:4} {verdict}".rstrip())
