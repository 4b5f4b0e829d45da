"""The command behind `make simulate`: it plays lives in parallel, and reports those that break an invariant."""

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
SHOWN_REPORTS = 3
SHOWN_NAMES = 12
PROGRESS_EVERY = 50_000


def main():
    options = parse_arguments()
    loopback_only.install_for_good()
    if options.replay:
        return replay(options.replay)

    pairs = [] if options.no_pairs else search.pairs(options.pair_seeds)
    names = [*pairs, *search.lives(options.first, options.lives)]
    began = time.monotonic()
    findings, played, complete = play_in_parallel(names, options.jobs, options.until)

    findings.sort(key=lambda finding: finding.invariant != options.until)
    print_findings(findings)
    share = complete / played
    print(f"{len(pairs):,} lives were of fault pairs. Every planned fault struck in {share:.0%} of all lives.")
    print(f"It took {time.monotonic() - began:.0f} s.")
    print(f"simulation: {played - len(findings)} passed, {len(findings)} failed")
    return 1 if findings else 0


def parse_arguments():
    parser = argparse.ArgumentParser(description="Play every pair of faults in every phase, and seeded lives.")
    parser.add_argument("--lives", type=int, default=1_000_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--no-pairs", action="store_true")
    parser.add_argument("--pair-seeds", type=int, default=search.PAIR_SEEDS, help="how many lives each pair gets")
    parser.add_argument("--until", type=int, metavar="INVARIANT", help="stop at the first life that breaks it")
    parser.add_argument("--replay", metavar="LIFE", help="play one life, and print all of it")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    return parser.parse_args()


def play_in_parallel(names, jobs, until_invariant):
    """Return the findings, how many lives were played, and how many of those met all their planned faults."""
    batches = [names[start : start + BATCH] for start in range(0, len(names), BATCH)]
    findings = []
    played = 0
    complete = 0
    # The workers are forked, so that they too refuse every address but loopback.
    with multiprocessing.get_context("fork").Pool(jobs, collect_less_garbage) as pool:
        for batch, (new_findings, newly_complete) in zip(batches, pool.imap(search.play, batches)):
            # The first finding is shown at once, as a whole search takes an hour or more.
            if new_findings and not findings:
                print(new_findings[0].report.partition("\n")[0], flush=True)

            findings += new_findings
            played += len(batch)
            complete += newly_complete
            if played % PROGRESS_EVERY < len(batch):
                print(f"{played:,} lives, {len(findings)} broken", flush=True)
            if any(finding.invariant == until_invariant for finding in new_findings):
                break
    return findings, played, complete


def print_findings(findings):
    for finding in findings[:SHOWN_REPORTS]:
        print(finding.report, end="\n\n")

    counts = Counter(finding.invariant for finding in findings)
    for invariant, count in sorted(counts.items()):
        names = [finding.name for finding in findings if finding.invariant == invariant]
        print(f"invariant {invariant} was broken in {count} lives: {' '.join(names[:SHOWN_NAMES])}")


def collect_less_garbage():
    gc.freeze()
    gc.set_threshold(20_000)


def replay(name):
    def print_timeline(world):
        print("\n".join(search.timeline(world, with_log=True)))

    print(search.world_of(name).setup)
    findings, _ = search.play([name], show=print_timeline)
    for finding in findings:
        if finding.invariant:
            print(finding.report.splitlines()[0])
        else:
            print(finding.report.partition("\nTo replay")[0])
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
