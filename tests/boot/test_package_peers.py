"""`package` beside apt-get and dnf, on generated repositories.

It must do what the tool does, unless the tool loses something: then it must fail, and change nothing.
The cases of one guest share no name, so each tool needs to be set back only once.
"""

import os
import random
import re
from typing import NamedTuple

import pytest

from .harness.debian import DEBIAN_12, DEBIAN_13
from .harness.guest import NO_AGENT
from .harness.outcomes import CHANGED, SAME, run_again
from .harness.repositories import Apt, Dnf, Made
from .harness.sample import sampled

BATCHES = int(os.environ.get("PEER_SEEDS", "1"))
SEEDS_IN_A_BATCH = 10
FAILED = "failed"


class Case(NamedTuple):
    wanted: list[str]
    packages: list[Made]
    expected: str = ""  # It is given where it is known beforehand.

    def renamed(self, prefix):
        def each(names):
            return tuple(prefix + name for name in names)

        packages = [Made(prefix + one.name, *map(each, one[1:5]), one.installed) for one in self.packages]
        return Case(list(each(self.wanted)), packages, self.expected)


ENGINE = [Made("engine", depends=("lib",), installed="manual"), Made("lib", installed="auto")]
PROVIDER = Made("old", provides=("mailer",), installed="manual")
KNOWN = {
    "rival": Case(["engine", "rival"], [*ENGINE, Made("rival", conflicts=("lib",))], FAILED),
    "provider": Case(["mailer", "rival"], [PROVIDER, Made("rival", conflicts=("old",))], FAILED),
    "replaces": Case(["new"], [PROVIDER, Made("new", replaces=("old",))], CHANGED),
    "dependency": Case(["lib"], [Made("lib", installed="auto")], SAME),
    "virtual": Case(["mailer"], [PROVIDER._replace(installed="auto")], SAME),
    "real": Case(["mailer"], [PROVIDER, Made("mailer")], CHANGED),
    "pin": Case(["lib=1", "app"], [Made("lib", installed="manual"), Made("app", depends=("lib >= 2",))], FAILED),
}
KNOWN_FOR_APT = {
    # As chrony takes the place of systemd-timesyncd.
    "role": Case(["mailer", "new"], [PROVIDER, Made("new", provides=("mailer",), replaces=("mailer",))], CHANGED),
    "named": Case(["old", "new"], [PROVIDER, Made("new", replaces=("old",))], FAILED),
}


def generate(seed):
    chance = random.Random(seed)
    names = list("abcde")
    virtual = ["v", "w"]
    present = set(chance.sample(names, chance.randint(2, 3)))

    def some(choices, odds):
        return tuple(choice for choice in choices if chance.random() < odds)

    provides = {name: some(virtual, 0.25) for name in names}
    packages = []
    for name in names:
        # What is installed must be sound: its dependencies are there, and it conflicts with nothing that is.
        later = [other for other in names if other > name and (name not in present or other in present)]
        depends = some([*later, *(role for other in later for role in provides[other])], 0.3)
        others = [other for other in names if other not in (name, *depends) and not {name, other} <= present]
        if name in present:
            packages.append(
                Made(name, depends, provides[name], some(others, 0.1), (), chance.choice(["manual", "auto"]))
            )
        else:
            depends = tuple(f"{one} >= 2" if one in names and chance.random() < 0.3 else one for one in depends)
            packages.append(
                Made(name, depends, provides[name], some(others, 0.12), some(sorted(present & {*others}), 0.15))
            )
    roles = sorted({role for package in packages for role in package.provides})
    wanted = {chance.choice(sorted(set(names) - present)), *some([*sorted(present), *roles], 0.35), *some(names, 0.1)}
    pins = {name: f"={chance.choice('112')}" for name in some(names, 0.2)}
    return Case([name + pins.get(name, "") for name in sorted(wanted)], packages)


def is_there(case, text, versions):
    name, _, pin = text.partition("=")
    if name in (package.name for package in case.packages):
        return name in versions and pin in ("", versions[name])
    return any(name in package.provides for package in case.packages if package.name in versions)


def losses(case, before, after):
    """What went, though no package that came or changed says that it replaces it."""
    replaced = {
        name
        for new in case.packages
        if after.get(new.name) not in (None, before.get(new.name))
        for name in new.replaces
    }
    gone = [old for old in case.packages if old.name in before and old.name not in after]
    return [old.name for old in gone if not replaced & {old.name, *old.provides}]


def of(case, versions):
    return {package.name: versions[package.name] for package in case.packages if package.name in versions}


def ask_the_tool(machine, tool, cases, before):
    """Which cases it fails, and all that it leaves installed. Then the guest is set back."""
    script = f"tar -cPf /root/database.tar {tool.database}\n"
    for name, case in cases.items():
        # To name a package that is there would upgrade it. dnf is told of every pin, and so keeps them.
        missing = [text for text in case.wanted if not is_there(case, text, before)]
        pins = [text for text in case.wanted if "=" in text and text not in missing and isinstance(tool, Dnf)]
        if missing:
            script += f"{tool.install(missing + pins)} >&2 || echo {name}\n"
    failed = machine.run(script).stdout.split()
    versions = tool.versions(machine)
    machine.run(f"rm -r {tool.database}; tar -xPf /root/database.tar; rm -f /var/cache/apt/*.bin")
    assert tool.versions(machine) == before
    return failed, versions


@pytest.mark.parametrize("batch", range(BATCHES))
@pytest.mark.parametrize(
    ("debian", "tool"),
    sampled(
        [pytest.param(DEBIAN_13, Apt(), id="apt3"), pytest.param(DEBIAN_13, Dnf(), id="dnf")],
        [pytest.param(DEBIAN_12, Apt(), id="apt2")],
    ),
)
def test_package_does_as_the_tool_does_but_loses_nothing(machine, tmp_path, debian, tool, batch):
    seeds = range(batch * SEEDS_IN_A_BATCH, (batch + 1) * SEEDS_IN_A_BATCH)
    cases = {f"seed{seed}": generate(f"{debian.suite} {type(tool).__name__} {seed}") for seed in seeds}
    if batch == 0:
        cases.update({**KNOWN, **(KNOWN_FOR_APT if isinstance(tool, Apt) else {})})
    cases = {name: case.renamed(f"{name}-") for name, case in cases.items()}
    prepare = tool.publish(machine, tmp_path, [package for case in cases.values() for package in case.packages])
    machine.patience = 900  # Each wait is for all the cases.
    machine.boot(NO_AGENT)
    machine.wait_for_cloud_init()
    machine.run(prepare)
    before = tool.versions(machine)
    tool_failed, by_tool = ask_the_tool(machine, tool, cases, before)

    outcomes = run_again(machine, {name: {"package": case.wanted} for name, case in cases.items()})

    by_agent = tool.versions(machine)
    machine.run(tool.autoremove)
    kept = tool.versions(machine)
    for name, case in cases.items():
        story = f"{name}: {outcomes[name]}\n{case}\nthe tool left {of(case, by_tool)}"
        print(f"{name}: {outcomes[name]}")
        outcome = outcomes[name] if outcomes[name] in (CHANGED, SAME) else FAILED
        assert outcome == (case.expected or outcome), story
        lost = losses(case, before, by_tool)
        # To dnf, a package that obsoletes another stands for it.
        unmet = isinstance(tool, Apt) and not all(is_there(case, text, by_tool) for text in case.wanted)
        if name in tool_failed or lost or unmet:
            assert outcome == FAILED, story
            assert of(case, by_agent) == of(case, before), story
            assert f"{name}-" in outcomes[name], story  # It names a package.
            assert set(lost) <= set(re.findall(r"[\w-]+", outcomes[name])) or "would move" in outcomes[name], story
        else:
            assert of(case, by_agent) == of(case, by_tool), story
            assert outcome == (SAME if of(case, by_tool) == of(case, before) else CHANGED), story
            there = [text for text in case.wanted if is_there(case, text, by_agent)]
            assert [text for text in there if not is_there(case, text, kept)] == [], story
