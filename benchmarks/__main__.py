"""Measures the installed agent beside its peers, against a simulated AWS on loopback."""

import argparse
import os
import platform
import sys

from . import boots, calibration, cold, fleet, footprint, launches
from .trial import Bench, Unfair

MEASURES = {
    "stand-in": calibration.stand_in,
    "reference": boots.reference,
    "large": boots.large,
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
    listing = "\n".join(f"  {name:10} {measure.__doc__}" for name, measure in MEASURES.items())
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
    if options.rounds < 1 or not options.scale > 0:
        parser.error("--rounds and --scale must be above 0")
    return options


def main():
    options = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    print(
        f"{len(os.sched_getaffinity(0))} cores, {platform.machine()}, Python {platform.python_version()}, "
        f"load {os.getloadavg()[0]:.1f}; rounds {options.rounds}, scale {options.scale:g}; AWS is simulated"
    )
    with Bench(options.rounds, options.peers, options.scale, not options.no_warm_up) as bench:
        for name in options.measures or MEASURES:
            print(f"\n{name}: {MEASURES[name].__doc__}")
            try:
                MEASURES[name](bench)
            except Unfair as problem:
                sys.exit(f"no figure for {name}: {problem}")


if __name__ == "__main__":
    main()
