"""Generated archives, unpacked by the agent and by GNU tar or unzip. Only what docs/archives.md lists may differ."""

import functools
import hashlib
import http.server
import os
import random
import stat
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

import pytest
from harness.cfn import metadata_file
from harness.one_run import outcomes

SEEDS = range(2 * int(os.environ.get("PEER_SEEDS", "1")))
CASES = 50  # Each run of the agent takes this many.
LAST_TIME = 1_600_000_000  # No generated time is later, so a later one is that of the unpacking.
SHORT_NAMES = ["a", "b", "lib", "app.conf", ".hidden", "with space", "né", "日本", "-dash", "BZh", "back\\slash", "*"]
LONG_NAMES = ["l" * 99, "m" * 100, "n" * 101, "é" * 120]
ENVIRONMENT = {"PATH": os.environ["PATH"], "LC_ALL": "C.UTF-8", "TZ": "UTC"}


class Case(NamedTuple):
    archive: Path
    made_by: str
    strip: int
    judge: list  # This command unpacks it in the current directory.


class Found(NamedTuple):
    kind: str
    content: object
    mode: object
    modified: object
    owner: object
    first_name: str  # This is the first name among its hard links.


def grow(directory, rng, names, depth, files):
    directory.mkdir()
    for name in rng.sample(names, rng.randint(2 if depth == 0 else 0, 5)):
        path = directory / name
        kind = rng.choice(["file"] * 4 + ["directory"] * 3 + ["link", "hard link", "sparse"])
        if kind == "directory" and depth < 2:
            grow(path, rng, names, depth + 1, files)
            continue
        if kind == "hard link" and files:
            os.link(rng.choice(files), path, follow_symlinks=False)
        elif kind == "link":
            path.symlink_to(rng.choice(["/usr/bin/python3", "../..", "./a/", *names]))
        else:
            with open(path, "wb") as file:
                file.seek(rng.choice([70_000, 1_200_000]) if kind == "sparse" else 0)
                file.write(rng.randbytes(rng.choice([0, 1, 511, 512, 513, 20_000])))
                file.truncate(file.tell() + (9000 if kind == "sparse" else 0))
        files.append(path)
        dress(path, rng, [0o644, 0o755, 0o600, 0o444, 0o666, 0o777, 0o4755, 0o2750])
    dress(directory, rng, [0o755, 0o755, 0o700, 0o775, 0o555, 0o1777, 0o2775])


def dress(path, rng, modes):
    owner = rng.choice([(0, 0), (1, 1), (4321, 8765)])
    if os.geteuid() == 0:
        os.lchown(path, *owner)
    mode = rng.choice(modes)
    modified = rng.randrange(400_000_000 * 10**9, LAST_TIME * 10**9)
    if not path.is_symlink():
        path.chmod(mode)
    os.utime(path, ns=(modified, modified), follow_symlinks=False)


def make_tar(place, rng, may_strip):
    form = rng.choice(["gnu", "gnu", "oldgnu", "posix", "posix", "ustar", "v7"])
    is_rich = form not in ("ustar", "v7")
    files = []
    name_choices = SHORT_NAMES + LONG_NAMES if is_rich else SHORT_NAMES
    grow(place / "top", rng, name_choices, 0, files)
    options = [f"--format={form}", *rng.choice([[], ["-z"], ["-z"], ["-j"], ["-J"], ["--zstd"], ["--lzma"]])]
    extras = ["--numeric-owner", "--blocking-factor=1", "--hard-dereference", "--owner=daemon", "--mtime=@0"]
    extras += ["--sparse", "--label=backup", "--incremental"] if is_rich else []
    extras += ["--xattrs", "--sparse-version=0.1"] if form == "posix" else []
    options += [extra for extra in extras if rng.random() < 0.2]
    directory, names = rng.choice(
        [
            ("top", ["."]),
            (".", ["top"]),
            (".", ["./top"]),
            ("top", sorted(os.listdir(place / "top"))),
            (".", [str(path.relative_to(place)) for path in files] * rng.choice([1, 2]) or ["top"]),
        ]
    )
    packing = ["tar", "-cf", place / "archive", "--sort=name", "--no-unquote", *options, "--", *names]
    subprocess.run(packing, cwd=place / directory, env={**ENVIRONMENT, "XZ_OPT": "-0"}, check=True, capture_output=True)
    strip = rng.choice([0, 0, 1, 1, 2]) if may_strip else 0
    # A difference: before a single top directory, ./ is not counted.
    tars_strip = strip + 1 if strip and names == ["./top"] else strip
    judge = ["tar", "-xpf", place / "archive", "--delay-directory-restore", f"--strip-components={tars_strip}"]
    return Case(place / "archive", f"tar {options} {names[:3]}", strip, judge)


def make_zip(place, rng):
    grow(place / "top", rng, SHORT_NAMES + LONG_NAMES, 0, [])
    options = rng.choice([[], ["-0"], ["-9"], ["-Z", "bzip2"]])
    options += [extra for extra in ["-X", "-D", "-fz"] if rng.random() < 0.25]
    directory, name = rng.choice([("top", "."), (".", "top")])
    (place / "top").chmod(0o755)
    (place / "top/one").touch()  # With -D, directories alone would make no zip.
    archive = place / "archive.zip"
    elsewhere = {**ENVIRONMENT, "TZ": "EST5"}
    subprocess.run(["zip", "-qry", *options, archive, name], cwd=place / directory, env=elsewhere, check=True)
    if rng.random() < 0.3:
        options.append("after a launcher")
        archive.write_bytes(b'#!/bin/sh\nexec java -jar "$0"\n' + archive.read_bytes())
        if "-fz" not in options and rng.random() < 0.5:
            subprocess.run(["zip", "-qA", archive], env=elsewhere, check=True)
    return Case(archive, f"zip {options}", 0, ["unzip", "-qoK", archive])


def is_accepted(case, directory):
    directory.mkdir(exist_ok=True)
    done = subprocess.run(case.judge, cwd=directory, env=ENVIRONMENT, capture_output=True, umask=0o022)
    return done.returncode == 0 or (done.returncode == 1 and b"extra bytes at beginning" in done.stderr)


def survey(top):
    found = {}
    first_names = {}
    for path in sorted(top.rglob("*")):
        name = str(path.relative_to(top))
        facts = path.lstat()
        kind = {stat.S_IFDIR: "directory", stat.S_IFLNK: "link", stat.S_IFREG: "file"}[stat.S_IFMT(facts.st_mode)]
        content = (
            os.readlink(path) if kind == "link" else kind == "file" and hashlib.sha1(path.read_bytes()).hexdigest()
        )
        modified = facts.st_mtime_ns if facts.st_mtime <= LAST_TIME + 86400 else "now"
        owner = (facts.st_uid, facts.st_gid)
        first_name = first_names.setdefault(facts.st_ino, name)
        found[name] = Found(kind, content, stat.S_IMODE(facts.st_mode), modified, owner, first_name)
    return found


def as_documented(found, step):
    """What the tool made, after the differences in modes and owners."""
    mode = found.mode
    if found.kind != "link":
        if step != "sources":
            mode &= 0o755
        mode |= 0o700 if found.kind == "directory" else 0o400
    return found._replace(mode=mode, owner=found.owner if step == "sources" else (os.geteuid(), os.getegid()))


def leave_an_older_release(case, rng, *directories):
    """Returns the directories that this made."""
    trial = case.archive.with_name("trial")
    is_accepted(case, trial)
    names = [name for name, found in survey(trial).items() if found.kind != "directory" and rng.random() < 0.4]
    for directory in directories:
        for name in [*names, "left behind"]:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text("older")
    return {str(parent) for name in names for parent in Path(name).parents}


@pytest.fixture
def place():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as top:  # It is in memory, as each step syncs its filesystem.
        yield Path(top)


@pytest.fixture
def url(place):
    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=place)) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("step", ["fetch", "sources"])
@pytest.mark.parametrize("seed", SEEDS)
def test_it_gives_what_tar_and_unzip_give(offline, place, url, seed, step):
    cases = {}
    were_there = {}
    for number in range(CASES):
        rng = random.Random(f"{step} {seed} {number}")
        here = place / str(number)
        here.mkdir()
        cases[here] = make_zip(here, rng) if rng.random() < 0.3 else make_tar(here, rng, may_strip=step == "fetch")
        over_another = rng.random() < 0.3
        were_there[here] = (
            leave_an_older_release(cases[here], rng, here / "ours", here / "theirs") if over_another else ()
        )

    if step == "fetch":
        steps = [
            {
                "fetch": f"{url}/{here.name}/{case.archive.name}",
                "to": f"{here}/ours",
                "extract": True,
                "strip": case.strip,
            }
            for here, case in cases.items()
        ]
        results = outcomes(offline, steps, env={"TZ": "UTC"})
    else:
        sources = {f"{here}/ours": str(case.archive) for here, case in cases.items()}
        result = offline.agent("cfn-init", metadata_file(offline, {"config": {"sources": sources}}), env={"TZ": "UTC"})
        assert result.code == 0, result.output
        results = [True] * CASES

    compared = 0
    for (here, case), result in zip(cases.items(), results):
        story = f"case {here.name}: {case.made_by}, strip {case.strip}: {result}"
        is_whole = is_accepted(case, here / "theirs")
        ours = survey(here / "ours")
        theirs = survey(here / "theirs")
        if not is_whole or set(theirs) <= {"left behind"}:
            assert isinstance(result, str), story
            assert all((here / "ours" / n).read_text() == "older" for n in ours if n not in were_there[here]), story
            continue
        assert result is True, story
        expected = {name: as_documented(found, step) for name, found in theirs.items()}
        for name in set(expected) & set(ours):
            if name in were_there[here]:  # The agent differs: such a directory keeps its mode and its owner.
                expected[name] = expected[name]._replace(mode=0o755, owner=(os.geteuid(), os.getegid()), modified="now")
            elif expected[name].kind == "link" and case.judge[0] == "unzip":  # unzip sets no link's time.
                expected[name] = expected[name]._replace(modified=ours[name].modified)
        differing = {name for name in {*ours, *expected} if ours.get(name) != expected.get(name)}
        assert not differing, (story, [(name, ours.get(name), expected.get(name)) for name in sorted(differing)[:2]])
        compared += 1
    assert compared > CASES / 2
