"""`make simulate`."""

import argparse
import gc
import multiprocessing
import os
import sys
import time
from collections import Counter

from harness import loopback_only

from . import search

BATCH = 100
SHOWN = 3


def main():
    parser = argparse.ArgumentParser(description="Play every pair of faults in every phase, and seeded lives.")
    parser.add_argument("--lives", type=int, default=1_000_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--no-pairs", action="store_true")
    parser.add_argument("--until", type=int, metavar="INVARIANT", help="stop at the first life that breaks it")
    parser.add_argument("--replay", metavar="LIFE", help="play one life, and print all of it")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    loopback_only.install_for_good()
    if options.replay:
        return replay(options.replay)
    pairs = [] if options.no_pairs else search.pairs()
    names = [*pairs, *search.lives(options.first, options.lives)]
    batches = [names[start : start + BATCH] for start in range(0, len(names), BATCH)]
    began, findings, played, complete = time.monotonic(), [], 0, 0
    # Forked, so that the workers too refuse every address but loopback.
    with multiprocessing.get_context("fork").Pool(options.jobs, collect_less_garbage) as pool:
        for batch, (found, met) in zip(batches, pool.imap(search.play, batches)):
            findings, played, complete = findings + found, played + len(batch), complete + met
            if found and len(findings) == len(found):  # a whole search takes an hour or more
                print(found[0].report.partition("\n")[0], flush=True)
            if played % 50_000 < len(batch):
                print(f"{played:,} lives, {len(findings)} broken", flush=True)
            if any(finding.invariant == options.until for finding in found):
                break
    findings.sort(key=lambda finding: finding.invariant != options.until)
    for finding in findings[:SHOWN]:
        print(finding.report, end="\n\n")
    for invariant, count in sorted(Counter(finding.invariant for finding in findings).items()):
        lives = " ".join([finding.name for finding in findings if finding.invariant == invariant][:12])
        print(f"invariant {invariant} was broken in {count} lives: {lives}")
    print(
        f"{len(pairs):,} lives were of fault pairs. Every planned fault struck in {complete / played:.0%} of all lives."
    )
    print(f"It took {time.monotonic() - began:.0f} s.")
    print(f"simulation: {played - len(findings)} passed, {len(findings)} failed")
    return int(bool(findings))


def collect_less_garbage():
    gc.freeze()
    gc.set_threshold(20_000)


def replay(name):
    print(search.world_of(name).setup)
    findings, _ = search.play([name], show=lambda world: print("\n".join(search.timeline(world, with_log=True))))
    for finding in findings:
        print(finding.report.partition("\nTo replay")[0] if not finding.invariant else finding.report.splitlines()[0])
    return int(bool(findings))


if __name__ == "__main__":
    sys.exit(main())
