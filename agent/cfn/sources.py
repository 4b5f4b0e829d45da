"""Unpacks an entry of the `sources` section."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from agent.cfn.action import InitAction
from agent.cfn.downloads import Credential, fetch
from agent.cfn.values import derived
from agent.errors import AgentError
from agent.host import files
from agent.host.durable import staged_for
from agent.provision.archives import extract
from agent.provision.tree import staged_tree
from agent.redaction import public_url
from agent.steps.action import Context

_GITHUB_ARCHIVE = re.compile(r"(?i)https?://([^/]*[.@])?github\.com/.+/(tarball|zipball)(/|$)")


@dataclass(frozen=True)
class Source(InitAction):
    local = True

    source: str = derived()
    directory: str = derived()
    credential: Credential | None = derived()

    def change(self, context: Context) -> bool:
        target = files.resolve(Path(os.path.abspath(self.directory)))
        if "://" not in self.source:
            with open(self.source, "rb") as archive:
                self._unpack(archive, target, context)
            return True

        with staged_for(target, files.nearest_directory(target)) as staged:
            fetch(self.source, self.credential, staged.fd, context)
            with open(staged.fd, "rb", closefd=False) as archive:
                self._unpack(archive, target, context)
        return True

    def _unpack(self, archive: IO[bytes], target: Path, context: Context) -> None:
        # GitHub puts a repository's files in one directory at the top, which AWS's helper strips.
        levels_to_strip = 1 if _GITHUB_ARCHIVE.match(self.source) else 0
        try:
            with staged_tree(target, None) as tree:
                extract(archive, public_url(self.source), tree, levels_to_strip, None, context.deadline, exact=True)
                tree.commit()
        except AgentError as error:
            # A hint with backquotes names options of the `fetch` step, which a template does not have.
            if "`" in error.hint:
                error.hint = "mend the archive, or unpack it with a command"
            raise
