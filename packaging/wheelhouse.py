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
# RHEL 8 has glibc 2.28. Amazon Linux 2023, Debian and Ubuntu have later ones.
GLIBC_MINOR = 28
OLDEST_MANYLINUX_MINOR = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path, help="the agent's")
    parser.add_argument("directory", type=Path, help="new, or empty")
    parser.add_argument("--pythons", nargs="+", choices=PYTHONS, default=PYTHONS)
    parser.add_argument("--machines", nargs="+", choices=MACHINES, default=MACHINES)
    options = parser.parse_args()

    if not options.wheel.is_file() or options.wheel.suffix != ".whl":
        parser.error(f"{options.wheel} is not a wheel: build one with `make dist`")
    if options.directory.is_file() or any(options.directory.glob("*")):
        parser.error(f"{options.directory} is not an empty directory")

    targets = list(product(options.pythons, options.machines))
    try:
        build(options.wheel.resolve(), options.directory, targets)
    except subprocess.CalledProcessError as error:
        _python, _flag, tool, *_arguments = error.cmd
        sys.exit(f"{tool} failed, so {options.directory} is incomplete")


def build(wheel, directory, targets):
    wheels = directory / "wheels"
    wheels.mkdir(parents=True)
    for python, machine in targets:
        requirements = collect_wheels(wheel, python, machine, wheels)
        (directory / f"requirements-{python}-{machine}.txt").write_text(requirements)

    download(["pip"], PYTHONS[0], MACHINES[0], wheels)
    shutil.copy(Path(__file__).with_name("install.sh"), directory)
    write_checksums(directory)


def collect_wheels(wheel, python, machine, destination):
    """Copy the wheels that one target needs to the destination, and return the requirements that pin them."""
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(wheel, scratch)
        download(resolve(wheel, python, machine), python, machine, scratch)

        requirements = ""
        for file in sorted(Path(scratch).iterdir()):
            shutil.copy(file, destination)
            requirements += pinned_requirement(file)
    return requirements


def resolve(wheel, python, machine):
    """Ask uv for the versions that a target needs.

    pip would judge each `python_version` marker by the Python that runs it, and give 3.9 the wrong urllib3.
    """
    command = [sys.executable, "-m", "uv", "pip", "compile"]
    flags = [
        "--quiet",
        f"--python={sys.executable}",
        "--only-binary=:all:",
        f"--python-version={python}",
        f"--python-platform={machine}-manylinux_2_{GLIBC_MINOR}",
        "--no-header",
        "--no-annotate",
        "--no-emit-package=bootstrap-agent",
    ]
    requirement = f"bootstrap-agent @ {wheel.as_uri()}"
    finished = subprocess.run([*command, *flags, "-"], input=requirement, stdout=subprocess.PIPE, text=True, check=True)
    return finished.stdout.split()


def download(requirements, python, machine, directory):
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command.append(f"--python-version={python}")
    command.append(f"--platform=manylinux2014_{machine}")
    for minor in reversed(range(OLDEST_MANYLINUX_MINOR, GLIBC_MINOR + 1)):
        command.append(f"--platform=manylinux_2_{minor}_{machine}")
    subprocess.run([*command, "--dest", directory, *requirements], check=True)


def write_checksums(directory):
    files = sorted(file for file in directory.rglob("*") if file.is_file())
    lines = [f"{sha256(file)}  {file.relative_to(directory)}\n" for file in files]
    (directory / "SHA256SUMS").write_text("".join(lines))


def pinned_requirement(wheel):
    name, version, *_tags = wheel.name.split("-")
    return f"{name}=={version} --hash=sha256:{sha256(wheel)}\n"


def sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


if __name__ == "__main__":
    main()
