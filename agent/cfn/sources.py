"""The `sources` section."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from agent.cfn.action import InitAction
from agent.cfn.downloads import Credential, fetch
from agent.cfn.values import given
from agent.errors import AgentError
from agent.host import files
from agent.host.durable import staged_for
from agent.provision.tree import staged_tree
from agent.redaction import public_url
from agent.steps.action import Context

_GITHUB_ARCHIVE = re.compile(r"(?i)https?://([^/]*[.@])?github\.com/.+/(tarball|zipball)(/|$)")


@dataclass(frozen=True)
class Source(InitAction):
    local = True

    source: str = given()
    directory: str = given()
    credential: Credential | None = given()

    def change(self, context: Context) -> bool:
        from agent.provision.archives import extract

        target = files.resolve(Path(os.path.abspath(self.directory)))
        with contextlib.ExitStack() as stack:
            if "://" in self.source:
                staged = stack.enter_context(staged_for(target, files.nearest_directory(target)))
                fetch(self.source, self.credential, staged.fd, context)
                archive = stack.enter_context(open(staged.fd, "rb", closefd=False))
            else:
                archive = stack.enter_context(open(self.source, "rb"))
            strip = int(bool(_GITHUB_ARCHIVE.match(self.source)))
            try:
                tree = stack.enter_context(staged_tree(target, None))
                extract(archive, public_url(self.source), tree, strip, None, context.deadline, exact=True)
                tree.commit()
            except AgentError as error:
                if "`" in error.hint:  # it names options of `fetch`
                    error.hint = "mend the archive, or unpack it with a command"
                raise
        return True
