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
        *("state/run.py", "self.record.state == RUNNING and stored.state != RUNNING", "False"),
        *("promise/standing.py", "elif facts.owner_alive:", "elif False:"),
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
        "    if seen.tagged:  # A tag names a group, which has not answered or does not list the instance yet.\n"
        "        return None\n",
        '    if seen.state is GroupState.UNKNOWN:\n        return ""\n',
    ),
    breaking(
        2,
        "a run that was told to stop may succeed",
        "promise/verdict.py",
        "if proof.stopped:",
        "if proof.stopped and proof.destination is Target.UNKNOWN:",
    ),
    breaking(
        2,
        "a group that cannot be described is taken to have no load balancer",
        "signals/handover.py",
        "if not self._has_no_route(error):",
        "if False:",
    ),
    breaking(
        2,
        "a target that is still being checked counts as healthy",
        "promise/group_description.py",
        "GETS_REQUESTS = (Health.HEALTHY, Health.UNCHECKED)",
        "GETS_REQUESTS = (Health.HEALTHY, Health.UNCHECKED, Health.INITIAL)",
    ),
    breaking(
        2,
        "no second look at the destination after on_service",
        "run/runner.py",
        "if had_steps:",
        "if False:",
    ),
    breaking(
        2,
        "a second line with another config is taken for a repeat",
        "promise/second_run.py",
        "        return SecondRunAction.FAIL\n",
        "        return SecondRunAction.RETURN if second.after_cloud_init else SecondRunAction.FAIL\n",
    ),
    breaking(
        2,
        "a second line forgets the first one's config",
        "run/second_run.py",
        "self.request.over(first)._replace",
        "self.request._replace",
    ),
    breaking(
        2,
        "an image's launch does not give way to the userdata's",
        "promise/second_run.py",
        "== IMAGE:\n        return SecondRunAction.REPLACE\n",
        "== IMAGE:\n        return SecondRunAction.RETURN\n",
    ),
    breaking(
        2,
        "a host that powers off may succeed in a group",
        "promise/verdict.py",
        "proof.powers_off and proof.destination is not Target.NONE",
        "False",
    ),
    breaking(
        2,
        "cloud-init is not awaited on the way out of a warm pool",
        "engine/agenda.py",
        "run.record.phase == ON_SERVICE and _may_have_step(run, CLOUD_INIT)",
        "False",
    ),
    breaking(
        3,
        "a shutdown does not wait for the userdata to end",
        "run/hold.py",
        "if is_at_work and ",
        "if False and ",
    ),
    breaking(
        3,
        "a person's run fails a launch that awaits cloud-init",
        "promise/second_run.py",
        "not by_person and ",
        "",
    ),
    breaking(
        3,
        "a run by hand may remove a live host",
        "signals/removal.py",
        "why_not_a_launch(record, self._pending_time(deadline))",
        '""',
    ),
    breaking(
        3,
        "a run by hand an hour after the start is taken for a launch",
        "promise/life.py",
        "age > bounds.LAUNCH_AGE",
        "False",
    ),
    breaking(
        3,
        "unhealthy one check too soon",
        "promise/health.py",
        "self.failures >= self.limit",
        "self.failures >= self.limit - 1",
    ),
    breaking(
        3,
        "a health report is sent without a last check",
        "signals/removal.py",
        "objection = self._last_look.at_instance(state)",
        "objection = None",
    ),
    breaking(
        3,
        "a pass does not reset the count of failed checks",
        "promise/health.py",
        'failures=0, answer=""',
        'failures=count.failures or 0, answer=""',
    ),
    breaking(
        3,
        "a launch that the userdata powers off is left to the next boot",
        "engine/limits.py",
        "if self._run.record.powers_off:",
        "if False:",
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
        "watch/missed_hooks.py",
        "was_blind = now - self._polled_at > bounds.BLIND",
        "was_blind = False",
    ),
    breaking(
        4,
        "a second run does not try those who were never told",
        "promise/delivery.py",
        "return signal.state in (UNDELIVERED, UNKNOWN) and",
        "return False and",
    ),
    breaking(
        4,
        "the power goes while the guard still has a failure to send",
        "run/hold.py",
        "return owes_failure or ",
        "return ",
    ),
    breaking(
        4,
        "a drain does not wait for its hook",
        "promise/drain.py",
        "return state in wait_of_drain(target).early",
        "return False",
    ),
    breaking(
        5,
        "removal is tried first",
        "promise/delivery.py",
        "_next_in_order(waiting)",
        "_next_in_order(waiting := [tries for tries in waiting if tries.removes] or waiting)",
    ),
    breaking(
        5,
        "news that was refused loses its head start",
        "promise/delivery.py",
        "if with_head_start:",
        "if False:",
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
        "a dead runner's command keeps running",
        "run/entry.py",
        "    run.machine.kill_commands(store.commands)\n",
        "",
    ),
    breaking(
        6,
        "a Spot notice whose time moves is a new one",
        "promise/life.py",
        "return earlier or announced",
        "return announced",
    ),
    breaking(
        7,
        "an instance is marked without a look at its group",
        "signals/removal.py",
        "objection = self._last_look.at_group(deadline.at_most(bounds.CALL))",
        "objection = None",
    ),
    breaking(
        7,
        "instances that fail together do not take turns",
        "promise/turns.py",
        "if is_turn_open and _may_go(group, serving, instance_id, turn):",
        "if True:",
    ),
    breaking(
        7,
        "a replacement that is still launching counts as capacity",
        "promise/turns.py",
        " and member.state is GroupState.IN_SERVICE]",
        "]",
    ),
]


class Stale(Exception):
    """The code that a mutant patches has changed."""

    def __init__(self, mutant, file, right, count):
        super().__init__(
            f'The mutant "{mutant.fault}" no longer applies. It replaces this text in agent/{file},\n'
            f"which must be there once, and is there {count} times:\n\n{right}\n\n"
            "To mend it, find it in tests/simulation/mutants.py. Give it the file, the right text and the wrong text\n"
            "that make the same mistake in today's code. Then check that the search still catches it:\n\n"
            f"    make mutants ARGS={MUTANTS.index(mutant) + 1}"
        )


def apply(mutant, package):
    for file, right, wrong in mutant.edits:
        path = package / file
        text = path.read_text() if path.exists() else ""
        if text.count(right) != 1:
            raise Stale(mutant, file, right, text.count(right))
        path.write_text(text.replace(right, wrong))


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


def main(numbers):
    """Plays the mutants with those numbers, counted from 1, or all."""
    chosen = [MUTANTS[int(number) - 1] for number in numbers] or MUTANTS
    missed = 0
    for mutant in chosen:
        life = caught_in(mutant)
        missed += not life
        print(
            f"invariant {mutant.invariant}: {mutant.fault}\n    {f'caught in {life}' if life else 'MISSED'}", flush=True
        )
    print(f"mutants: {len(chosen) - missed} passed, {missed} failed")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
