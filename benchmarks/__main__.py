"""Measures the installed agent beside its peers, against a simulated AWS on loopback."""

import argparse
import os
import platform
import sys

from . import boots, calibration, cold, downloads, fleet, footprint, launches
from .trial import Bench, Unfair

MEASURES = {
    "stand-in": calibration.stand_in,
    "reference": boots.reference,
    "large": downloads.large,
    "wide-prefix": downloads.wide_prefix,
    "wide-object": downloads.wide_object,
    "tls": downloads.tls,
    "archive": downloads.archive,
    "one-step": boots.one_step,
    "cold": cold.cold,
    "launches": launches.launches,
    "status": boots.status,
    "scaling": boots.scaling,
    "fleet": fleet.fleet,
    "memory": footprint.memory,
    "guard": footprint.guard,
    "watcher": footprint.watcher,
    "growth": footprint.growth,
}


def parse_arguments():
    listing = "\n".join(f"  {name:12} {measure.__doc__}" for name, measure in MEASURES.items())
    parser = argparse.ArgumentParser(
        prog="make bench ARGS=",
        description=__doc__,
        epilog=f"measures:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help="default: all")
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds (default: 5)")
    parser.add_argument("--peers", type=int, default=3, choices=range(4), help="how many, fastest first (default: 3)")
    parser.add_argument("--scale", type=float, default=1, help="shrink sizes and counts, to try the benchmark out")
    parser.add_argument("--no-warm-up", action="store_true", help="leave out the first, untimed round")
    options = parser.parse_args()

    unknown = set(options.measures) - set(MEASURES)
    if unknown:
        parser.error(f"no measure is called {min(unknown)}: choose from {', '.join(MEASURES)}")
    has_work_to_do = options.rounds > 0 and options.scale > 0
    if not has_work_to_do:
        parser.error("--rounds and --scale must be above 0")
    return options


def print_conditions(options):
    cores = len(os.sched_getaffinity(0))
    load, _, _ = os.getloadavg()
    machine = f"{cores} cores, {platform.machine()}, Python {platform.python_version()}, load {load:.1f}"
    print(f"{machine}; rounds {options.rounds}, scale {options.scale:g}; AWS is simulated")


def main():
    options = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    print_conditions(options)

    with Bench(options.rounds, options.peers, options.scale, warms_up=not options.no_warm_up) as bench:
        for name in options.measures or MEASURES:
            measure = MEASURES[name]
            print(f"\n{name}: {measure.__doc__}")
            try:
                measure(bench)
            except Unfair as problem:
                sys.exit(f"no figure for {name}: {problem}")


if __name__ == "__main__":
    main()
