"""Builds a wheelhouse: the agent's wheel, all that it needs, their hashes and the installer."""

import argparse
import hashlib
import shutil
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

PYTHONS = ("3.9", "3.10", "3.11", "3.12", "3.13", "3.14")
MACHINES = ("x86_64", "aarch64")
GLIBC_MINOR = 28  # that of RHEL 8; Amazon Linux 2023, Debian and Ubuntu have later ones


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path, help="the agent's")
    parser.add_argument("directory", type=Path, help="new, or empty")
    parser.add_argument("--pythons", nargs="+", choices=PYTHONS, default=PYTHONS)
    parser.add_argument("--machines", nargs="+", choices=MACHINES, default=MACHINES)
    options = parser.parse_args()
    if not (options.wheel.is_file() and options.wheel.suffix == ".whl"):
        parser.error(f"{options.wheel} is not a wheel: build one with `make dist`")
    if options.directory.is_file() or any(options.directory.glob("*")):
        parser.error(f"{options.directory} is not an empty directory")
    try:
        build(options.wheel.resolve(), options.directory, list(product(options.pythons, options.machines)))
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error.cmd[2]} failed, so {options.directory} is incomplete")


def build(wheel, directory, targets):
    wheels = directory / "wheels"
    wheels.mkdir(parents=True)
    for python, machine in targets:
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copy(wheel, scratch)
            download(resolve(wheel, python, machine), python, machine, scratch)
            files = sorted(Path(scratch).iterdir())
            for file in files:
                shutil.copy(file, wheels)
            (directory / f"requirements-{python}-{machine}.txt").write_text("".join(map(pinned, files)))
    download(["pip"], PYTHONS[0], MACHINES[0], wheels)
    shutil.copy(Path(__file__).with_name("install.sh"), directory)
    files = sorted(file for file in directory.rglob("*") if file.is_file())
    (directory / "SHA256SUMS").write_text("".join(f"{sha256(file)}  {file.relative_to(directory)}\n" for file in files))


def resolve(wheel, python, machine):
    """pip would judge each `python_version` marker by the Python that runs it, and give 3.9 the wrong urllib3."""
    target = [f"--python-version={python}", f"--python-platform={machine}-manylinux_2_{GLIBC_MINOR}"]
    plain = ["--no-header", "--no-annotate", "--no-emit-package=bootstrap-agent"]
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", f"--python={sys.executable}"]
    command += ["--only-binary=:all:", *target, *plain, "-"]
    asked = f"bootstrap-agent @ {wheel.as_uri()}"
    return subprocess.run(command, input=asked, stdout=subprocess.PIPE, text=True, check=True).stdout.split()


def download(requirements, python, machine, directory):
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(GLIBC_MINOR, 4, -1))]
    target = [f"--python-version={python}", *(f"--platform={tag}_{machine}" for tag in tags)]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    subprocess.run([*command, *target, "--dest", directory, *requirements], check=True)


def pinned(wheel):
    name, version = wheel.name.split("-")[:2]
    return f"{name}=={version} --hash=sha256:{sha256(wheel)}\n"


def sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


if __name__ == "__main__":
    main()
