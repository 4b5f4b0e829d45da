"""What a boot has to do, as data from which both the agent's config and the peers' scripts are written."""

import hashlib
import io
import json
import os
import random
import shutil
import tarfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .stand_in import BUCKET

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bootstrap-agent-bench"
S3_FOLDER = CACHE / "s3"
MIB = 1 << 20
LARGE = "large.bin"
ARCHIVE = "app.tar.gz"
UNPACKED = "app"
SMALL_BYTES = 8192
MEMBERS_IN_A_DIRECTORY = 40


class Workload(NamedTuple):
    name: str
    keys: list
    commands: list
    files: dict  # This has the sha256 of each file that a boot must leave.
    checks_digest: bool = True  # The boot checks the sha256 of the large object.
    is_prefix: bool = False  # One step fetches all the objects.

    @property
    def source(self):
        """This S3 prefix holds the workload's objects and no others."""
        return f"s3://{BUCKET}/{self.name}/"

    @property
    def folder(self):
        return S3_FOLDER / BUCKET / self.name

    def config(self):
        if self.is_prefix:
            return {"steps": [{"fetch": self.source, "to": "WORK/"}]}

        steps = [self._fetch_step(key) for key in self.keys]
        for command in self.commands:
            steps.append({"run": command})
        return {"steps": steps}

    def _fetch_step(self, key):
        if key == ARCHIVE:
            return {"fetch": self.source + key, "to": f"WORK/{UNPACKED}", "extract": True}

        step = {"fetch": self.source + key, "to": f"WORK/{key}"}
        if key == LARGE and self.checks_digest:
            step["sha256"] = self.files[key]
        return step


def workload(objects=0, large_mib=0, members=0, commands=0):
    """Small objects, a large one, an archive of so many members, and commands. Each has a step of its own."""
    name = f"{objects}-{large_mib}-{members}"
    make_objects = partial(_make_objects, objects=objects, large_mib=large_mib, members=members)
    keys, files = _cached(name, make_objects)

    lines = []
    for number in range(commands):
        lines.append(f'/bin/echo {number} > "$WORK/command-{number}"')
        files[f"command-{number}"] = _sha256(f"{number}\n".encode())
    return Workload(name, keys, lines, files)


def prefix_workload(objects, mib_each):
    name = f"prefix-{objects}-{mib_each}"
    keys, files = _cached(name, partial(_make_shards, objects=objects, mib_each=mib_each))
    return Workload(name, keys, [], files, is_prefix=True)


def files_under(directory):
    """Return the sha256 of each file, by its path."""
    digests = {}
    for path in directory.rglob("*"):
        if path.is_file():
            digests[str(path.relative_to(directory))] = _hash_file(path)
    return digests


def _cached(name, make_objects):
    """The objects are made once, from a seed. Return their keys, and the files that they become."""
    index = S3_FOLDER / f"{name}.json"
    if not index.exists():
        folder = S3_FOLDER / BUCKET / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        keys_and_files = make_objects(folder, random.Random(0))
        index.write_text(json.dumps(keys_and_files))
    return json.loads(index.read_text())


def _make_objects(folder, chance, objects, large_mib, members):
    keys = [f"conf/{number:04}.conf" for number in range(objects)]
    (folder / "conf").mkdir()
    for key in keys:
        (folder / key).write_bytes(chance.randbytes(SMALL_BYTES))

    if large_mib:
        keys.append(LARGE)
        _write_noise(folder / LARGE, chance, large_mib)
    files = files_under(folder)

    if members:
        keys.append(ARCHIVE)
        unpacked_files = _write_archive(folder / ARCHIVE, chance, members)
        files.update(unpacked_files)
    return keys, files


def _make_shards(folder, chance, objects, mib_each):
    keys = [f"shard-{number:04}.bin" for number in range(objects)]
    for key in keys:
        _write_noise(folder / key, chance, mib_each)
    return keys, files_under(folder)


def _write_noise(path, chance, mib):
    with open(path, "wb") as file:
        for _ in range(mib):
            file.write(chance.randbytes(MIB))


def _write_archive(path, chance, members):
    """Return the sha256 of each member, by the path that it is unpacked to."""
    digests = {}
    with tarfile.open(path, "w:gz", format=tarfile.GNU_FORMAT) as archive:
        for number in range(members):
            # Hex digits pack to half their size, like source code.
            noise = chance.randbytes(chance.randrange(256, 4096))
            content = noise.hex().encode()

            member = tarfile.TarInfo(f"package-{number // MEMBERS_IN_A_DIRECTORY}/module-{number}.txt")
            member.size = len(content)
            member.mtime = 1_700_000_000
            archive.addfile(member, io.BytesIO(content))
            digests[f"{UNPACKED}/{member.name}"] = _sha256(content)
    return digests


def _sha256(content):
    return hashlib.sha256(content).hexdigest()


def _hash_file(path):
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(MIB):
            digest.update(block)
    return digest.hexdigest()
