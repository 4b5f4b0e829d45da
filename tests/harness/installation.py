"""A second Python environment, made of links to the tests' own. A test can take packages out of it."""

import importlib.util
import venv
from pathlib import Path

from harness.host import STARTUP


class Installation:
    def __init__(self, host):
        directory = host.directory / "venv"
        venv.create(directory, symlinks=True)
        self.python = directory / "bin/python"
        self.program = [self.python, "-m", "agent"]
        (self.packages,) = directory.glob("lib/*/site-packages")
        for entry in Path(importlib.util.find_spec("boto3").origin).parent.parent.iterdir():
            if entry.name != "agent" and entry.suffix != ".pth":
                (self.packages / entry.name).symlink_to(entry)
        (self.packages / "agent").symlink_to(Path(importlib.util.find_spec("agent").origin).parent)
        # `python -I` ignores PYTHONPATH, and must be kept to loopback all the same.
        startup = f"{STARTUP}/sitecustomize.py"
        (self.packages / "startup.pth").write_text(
            f"import runpy, sys; sys.flags.isolated and runpy.run_path({startup!r})\n"
        )
