"""Prints the lines of the benchmark's table."""

from statistics import median


def figure(label, value, unit=""):
    print(f"  {label:44} {value:9.3f} {unit}".rstrip())


def spread(label, values, unit, note=""):
    """Print the median with the least and the most, and return the median."""
    middle = median(values)
    print(f"  {label:44} {middle:9.3f} {unit:4} ({min(values):.3f} to {max(values):.3f}){note}")
    return middle


def times(samples):
    """Print each contender's times, and return the medians."""
    medians = {}
    for name, turns in samples.items():
        cpu = median(turn.cpu for turn in turns)
        note = f"  CPU {cpu:.2f} s"
        stand_in_cpu = median(turn.stand_in_cpu for turn in turns)
        if stand_in_cpu:
            note += f", and the stand-in's {stand_in_cpu:.2f} s"

        seconds = [turn.seconds for turn in turns]
        medians[name] = spread(name, seconds, "s", note)
    return medians


def peak_memory(label, turns):
    peaks = [turn.peak_mb for turn in turns]
    return spread(label, peaks, "MB")
