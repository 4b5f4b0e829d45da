"""A sample of the search, and that it can be trusted. `make simulate` and `make mutants` do the whole."""

import contextlib
import shutil

import pytest

from . import mutants, search


def test_a_sample_of_lives_keeps_the_promise():
    findings, _ = search.play([*search.pairs()[::100], *search.lives(0, 200)])
    assert not findings, findings[0].report


# Lives that once broke a rule.
FOUND = {
    "a register run whose journal is damaged is not restarted for ever": "register:15:17:0",
    "a phase that begins while the launch's record is damaged comes after it": "28122 94458",
    "a process that has lost its lock leaves its successor's record alone": "81806 135883",
    "no second on_service while the first has its state deleted": "137658 161994 188871",
    "a kill between the request's two copies": "229320",
    "a gap in the watch during a later phase raises a doubt": "412491 540014",
    "a watcher that is leaving is not taken for one that stays": "605029",
    "a guard puts back the request that it has from memory": "754330",
    "a hibernation between the last look for a stack and the removal": "300677",
    "a run does not go on while its verdict is only in its guard's memory": "511182",
    "a watcher is left behind a success whose record was damaged": "601368",
    "a failure is sent though no file can be opened to look for the userdata's own signal": "callers-1190",
    "a scale-in is seen while cloud-init is awaited": "callers-7331 callers-7839",
    "a second run does not wait for a launch whose record is damaged": "callers:12:13:0 callers-8093 callers-8630",
    "a stop from outside does not pass for a batch job's end, if a reboot was due": "endings-25907 endings-95390",
    "a power-off is held while on_service is on its way to a runner": "endings-13187 endings-99581",
    "a power-off is held for a failure that came before the userdata's end": "endings-28642",
    "a power-off is not held for a listener that is not known to wait": "endings-88862",
    "a run that can only fail does not wait for a next boot": "endings-40166",
    "a guard that read the record before IMDS had answered still heeds the witness": "balanced-57911",
    "a run that takes a launch over keeps its settings until the config is read": "callers-50605",
}


@pytest.mark.parametrize("rule", FOUND)
def test_what_the_search_has_found_stays_mended(rule):
    findings, _ = search.play(FOUND[rule].split())
    assert not findings, findings[0].report


def test_a_life_replays_exactly():
    timelines = []
    names = [*search.lives(0, 30), *search.pairs()[::500]]
    search.play(names * 2, show=lambda world: timelines.append(search.timeline(world, with_log=True)))
    assert timelines[: len(names)] == timelines[len(names) :]
    assert len(set(map(tuple, timelines))) == len(names)


@pytest.mark.parametrize("mutant", mutants.MUTANTS, ids=lambda mutant: mutant.fault)
def test_each_mutant_still_fits_the_product(mutant, tmp_path):
    for file, _, _ in mutant.edits:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # `apply` says what to do about a file that has moved
            shutil.copy(mutants.CHECKOUT / "agent" / file, tmp_path / file)
    mutants.apply(mutant, tmp_path)
    for file, _, wrong in mutant.edits:
        text = (tmp_path / file).read_text()
        assert wrong in text
        compile(text, file, "exec")


def test_a_mutant_that_no_longer_fits_says_how_to_mend_it(tmp_path):
    with pytest.raises(mutants.Stale, match=r"(?s)tests/simulation/mutants\.py.*make mutants ARGS=1$"):
        mutants.apply(mutants.MUTANTS[0], tmp_path)
