"""The lines of the table."""

import operator
from statistics import median

_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


def spread(label, values, unit, note=""):
    """Prints the median with the least and the most, and returns it."""
    print(f"  {label:38} {median(values):9.3f} {unit:4} ({min(values):.3f} to {max(values):.3f}){note}")
    return median(values)


def times(samples):
    """Returns each contender's median."""
    medians = {}
    for name, turns in samples.items():
        cpu = median(turn.stand_in_cpu for turn in turns)
        medians[name] = spread(name, [turn.seconds for turn in turns], "s", f"  stand-in CPU {cpu:.2f} s" * bool(cpu))
    return medians


def figure(label, value, unit, comparison=None, target=None):
    verdict = ""
    if comparison:
        verdict = f"target {comparison} {target:g}: {'met' if _COMPARISONS[comparison](value, target) else 'MISSED'}"
    print(f"  {label:38} {value:9.3f} {unit:4} {verdict}".rstrip())
