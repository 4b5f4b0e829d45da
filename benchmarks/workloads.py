"""What a boot has to do, as data from which both the agent's config and the peers' scripts are written."""

import hashlib
import io
import json
import os
import random
import shutil
import tarfile
from pathlib import Path
from typing import NamedTuple

from .stand_in import BUCKET

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bootstrap-agent-bench"
S3_FOLDER = CACHE / "s3"
MIB = 1 << 20
LARGE = "large.bin"
ARCHIVE = "app.tar.gz"
UNPACKED = "app"


class Workload(NamedTuple):
    source: str  # This S3 prefix holds these objects and no others.
    keys: list
    commands: list
    files: dict  # This has the sha256 of each file that a boot must leave.

    def config(self):
        steps = []
        for key in self.keys:
            step = {"fetch": self.source + key, "to": f"WORK/{key}"}
            if key == LARGE:
                step["sha256"] = self.files[key]
            elif key == ARCHIVE:
                step.update(to=f"WORK/{UNPACKED}", extract=True)
            steps.append(step)
        return {"steps": steps + [{"run": command} for command in self.commands]}


def workload(objects=0, large_mib=0, members=0, commands=0):
    """The objects are made once, from a seed, and kept in the cache."""
    name = f"{objects}-{large_mib}-{members}"
    folder = S3_FOLDER / BUCKET / name
    index = S3_FOLDER / f"{name}.json"
    if not index.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        index.write_text(json.dumps(_make_objects(folder, objects, large_mib, members)))

    keys, files = json.loads(index.read_text())
    lines = [f'/bin/echo {number} > "$WORK/command-{number}"' for number in range(commands)]
    files.update({f"command-{number}": _sha256(b"%d\n" % number) for number in range(commands)})
    return Workload(f"s3://{BUCKET}/{name}/", keys, lines, files)


def files_under(directory):
    return {str(path.relative_to(directory)): _hash_file(path) for path in directory.rglob("*") if path.is_file()}


def _make_objects(folder, objects, large_mib, members):
    chance = random.Random(0)
    keys = [f"conf/{number:04}.conf" for number in range(objects)]
    (folder / "conf").mkdir()
    for key in keys:
        (folder / key).write_bytes(chance.randbytes(8192))

    if large_mib:
        keys.append(LARGE)
        with open(folder / LARGE, "wb") as file:
            file.writelines(chance.randbytes(MIB) for _ in range(large_mib))
    files = files_under(folder)

    if members:
        keys.append(ARCHIVE)
        with tarfile.open(folder / ARCHIVE, "w:gz", format=tarfile.GNU_FORMAT) as archive:
            for number in range(members):
                content = chance.randbytes(chance.randrange(256, 4096)).hex().encode()  # It halves, like source code.
                member = tarfile.TarInfo(f"package-{number // 40}/module-{number}.txt")
                member.size = len(content)
                member.mtime = 1_700_000_000
                archive.addfile(member, io.BytesIO(content))
                files[f"{UNPACKED}/{member.name}"] = _sha256(content)
    return keys, files


def _sha256(content):
    return hashlib.sha256(content).hexdigest()


def _hash_file(path):
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(MIB):
            digest.update(block)
    return digest.hexdigest()
