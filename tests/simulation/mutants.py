"""`make mutants`: shows that the search can fail. Each invariant is broken on purpose, in a copy of the product."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).parents[2]
LIVES = 30_000  # at most; the search stops at the first that it catches


class Mutant(NamedTuple):
    invariant: int
    fault: str
    edits: tuple  # of (file, right, wrong)


def breaking(invariant, fault, *words):
    return Mutant(invariant, fault, tuple(zip(words[::3], words[1::3], words[2::3])))


MUTANTS = [
    breaking(
        1,
        "a lost lock file is taken for a lost runner, and a write may replace a verdict",
        *("state/run.py", "self.record.state == RUNNING != stored.state:", "False:"),
        *("promise/standing.py", "facts.owner_alive and not is_queued", "False"),
    ),
    breaking(
        1,
        "a verdict is sent without being stored",
        "state/run.py",
        "self.store.save_verdict(decided)",
        "pass",
    ),
    breaking(
        2,
        "a runner that dies is no failure, and nor are unfinished steps",
        "promise/verdict.py",
        "    steps = proof.steps or ()\n",
        "    steps = proof.steps or ()\n    if proof.stopped is RUNNER_DIED:\n        return None\n",
    ),
    breaking(
        2,
        "an unknown destination is read as no pool",
        "promise/group.py",
        "    if seen.tagged:\n        return None\n",
        '    if seen.state is GroupState.UNKNOWN:\n        return ""\n',
    ),
    breaking(
        2,
        "a run that was told to stop may succeed",
        "promise/verdict.py",
        " or blame(proof.stopped, steps)",
        " or (proof.destination is Target.UNKNOWN and blame(proof.stopped, steps))",
    ),
    breaking(
        3,
        "a health report is sent without a last check",
        "signals/removal.py",
        "self.run.record.phase == HEALTH and (answer :=",
        "False and (answer :=",
    ),
    breaking(
        3,
        "a pass does not reset the count of failed checks",
        "promise/life.py",
        "    if not has_failed:\n        return 0\n",
        "    if not has_failed:\n        return failures or 0\n",
    ),
    breaking(
        4,
        "a hook that is not open yet is given up on",
        "signals/lifecycle.py",
        "if state in self._wait.early:",
        "if False:",
    ),
    breaking(
        4,
        "a gap in the watch raises no doubt",
        "watch/doubt.py",
        "now - self._looked_at > bounds.BLIND or ",
        "",
    ),
    breaking(
        5,
        "removal is tried first",
        "promise/delivery.py",
        "    chosen = next((",
        "    waiting = [tries for tries in waiting if tries.removes] or waiting\n    chosen = next((",
    ),
    breaking(
        5,
        "news that was refused loses its head start",
        "promise/delivery.py",
        "early := [tries for tries in news if tries.has_head_start]",
        "early := []",
    ),
    breaking(
        6,
        "a finished step is due again after a reboot",
        "promise/verdict.py",
        "step.state in (PENDING, RUNNING)",
        "step.state in (PENDING, RUNNING, SUCCEEDED)",
    ),
    breaking(
        6,
        "a Spot notice whose time moves is a new one",
        "promise/life.py",
        "return announced and (earlier or announced)",
        "return announced",
    ),
]


def apply(mutant, package):
    for file, right, wrong in mutant.edits:
        text = (package / file).read_text()
        if text.count(right) != 1:
            raise SystemExit(f"{file} no longer holds this once, so mend the mutant: {right!r}")
        (package / file).write_text(text.replace(right, wrong))


def caught_in(mutant):
    """The name of a life in which the search sees that very invariant broken."""
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(CHECKOUT / "agent", Path(directory, "agent"), ignore=shutil.ignore_patterns("__pycache__"))
        apply(mutant, Path(directory, "agent"))
        argv = [sys.executable, "-m", "simulation", "--no-pairs", f"--lives={LIVES}", f"--until={mutant.invariant}"]
        variables = {**os.environ, "PYTHONPATH": f"{directory}:{CHECKOUT / 'tests'}"}
        output = subprocess.run(argv, env=variables, cwd=directory, capture_output=True, text=True).stdout
    found = re.search(rf"^life (\S+) broke invariant {mutant.invariant} .*?\): (.*)", output, re.M)
    return found and f"life {found[1]}: {found[2]}"


def main():
    missed = 0
    for mutant in MUTANTS:
        life = caught_in(mutant)
        missed += not life
        print(
            f"invariant {mutant.invariant}: {mutant.fault}\n    {f'caught in {life}' if life else 'MISSED'}", flush=True
        )
    print(f"mutants: {len(MUTANTS) - missed} passed, {missed} failed")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
