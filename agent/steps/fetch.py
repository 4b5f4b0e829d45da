from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from agent.aws import s3
from agent.aws.download import check_digest, download
from agent.aws.http import is_loopback
from agent.aws.s3_names import Location, Object, is_prefix
from agent.deadline import Deadline
from agent.errors import AgentError, Missing, Stopped
from agent.host import files
from agent.host.accounts import find_owner
from agent.host.durable import Staged, make_directories, move_content, staged_for
from agent.provision.tree import Tree, safe_parts, staged_tree
from agent.redaction import SECRETS, public_url
from agent.steps.action import Action, Context, Skip, failure
from agent.steps.file import SECRET_FILE_NOTE
from agent.steps.options import (
    BOOLEAN,
    LARGEST_TEMPLATE,
    MODE,
    OWNER,
    PATH,
    Expression,
    matching,
    option,
    url,
    whole_number,
)
from agent.steps.prefetched import DOWNLOADS_AT_ONCE

LARGEST_MASKED_FILE = 16 << 10


@dataclass(frozen=True)
class Fetch(Action):
    """Downloads a file, an archive or an S3 prefix. Nothing at `to` changes until all has arrived and is verified."""

    local = True

    fetch: str = option(
        url("s3", "https", "http"),
        "The source. An `s3://` source that ends in `/` is a prefix, and `?versionId=ID` names one version of an "
        "object. Plain `http://` needs `sha256`.",
    )
    to: str = option(PATH, "The file; or the directory, for `extract`, a prefix, or a path that ends in `/`.")
    sha256: str | None = option(
        matching("hex digest", "[0-9a-fA-F]{64}", "64 hex digits"), "What the source must hash to.", None
    )
    extract: bool = option(
        BOOLEAN,
        "Unpack a zip or a tar (plain, gzip, bzip2, xz, zstd). Files at `to` that the archive lacks stay. "
        "[Archives](archives.md) says what is kept and what is refused.",
        False,
    )
    strip: int = option(whole_number(0, 100), "Leading directories to drop from each member's path.", 0)
    template: bool = option(BOOLEAN, "Expand the file, or each file of a prefix, as a Jinja template.", False)
    optional: bool = option(
        BOOLEAN,
        "Skip the step if the source is absent. S3's 403 counts, unless a listing shows the object.",
        False,
    )
    owner: str | None = option(OWNER, "Of all that it writes.", None)
    mode: int | None = option(
        MODE,
        "Of the files, as for `file`: those of a `sensitive` step count as secrets. "
        "An archive's files keep their execute bits.",
        None,
    )

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        source = "" if isinstance(given.get("fetch"), Expression) else given.get("fetch", "")
        if given.get("strip") and not given.get("extract"):
            yield "strip", "goes with extract: true"
        if given.get("template") is True and given.get("extract") is True:
            yield "template", "cannot go with extract: fetch the template in a step of its own"
        for key in ("sha256", "extract"):
            if is_prefix(source) and given.get(key):
                yield key, "cannot go with a prefix, which is many objects"
        if source.startswith("s3://") and "/" not in source.removeprefix("s3://"):
            yield "fetch", "needs a key after the bucket, or / for all of it"
        elif source.startswith("s3://") and not is_prefix(source) and (problem := Object.parse(source).problem()):
            yield "fetch", problem
        if source.startswith("http://") and "sha256" not in given and not is_loopback(source):
            yield (
                "fetch",
                "anyone on the path can change a plain http:// download: use https://, or add sha256",
            )

    def apply(self, context: Context) -> bool:
        if is_prefix(self.fetch):
            return self._fetch_prefix(context)
        owner, target = find_owner(self.owner), files.resolve(self._target())
        directory = target if self.extract else target.parent
        # On the target's own disk, as /tmp may be memory.
        is_fixed = not self.extract and files.is_fixed(target)
        with staged_for(target, context.layout.runtime if is_fixed else files.nearest_directory(directory)) as staged:
            self._download(staged, context)
            if self.extract:
                from agent.provision.archives import extract

                mode = 0o600 if self.mode is None and context.is_sensitive else self.mode
                with staged_tree(target, owner) as tree, open(staged.fd, "rb", closefd=False) as archive:
                    extract(archive, public_url(self.fetch), tree, self.strip, mode, context.deadline)
                    staged.clear()  # or the sync would write out an archive that is about to be deleted
                    return tree.commit()
            is_secret = self._finish_content(staged.fd, self.fetch, context)
            if context.is_sensitive:
                _hide_content(staged.fd)
            make_directories(directory, owner)
            return files.install(staged, target, owner, self.mode, is_secret=is_secret)

    def rehearse(self, context: Context) -> None:
        """The simulated S3 is read, into the rehearsal's own root. The web is left alone."""
        if self.fetch.startswith("s3://"):
            scratch = context.layout.root / "fetched" / str(abs(hash(context.name)))
            replace(self, to=str(scratch), owner=None, mode=None).apply(context)
            for path in sorted(filter(Path.is_file, [scratch, *scratch.rglob("*")])) if self.template else ():
                name = "the template" if path == scratch else str(path.relative_to(scratch))
                lines = [os.fsencode(f"{name} gives:"), *path.read_bytes().splitlines()]
                context.output(b"\n  ".join(lines) + b"\n")
                if self.mode is None and not path.stat().st_mode & stat.S_IROTH:
                    context.output(SECRET_FILE_NOTE)

    def _target(self) -> Path:
        if self.extract or not (self.to.endswith("/") or os.path.isdir(self.to)):
            return Path(self.to)
        path = Object.parse(self.fetch).key if self.fetch.startswith("s3://") else unquote(urlsplit(self.fetch).path)
        if (name := path.rpartition("/")[2]) in ("", ".", "..") or "\0" in name:
            raise failure(
                f"{self.to} is a directory, and the source has no file name",
                "give `to` the file's whole path",
            )
        return Path(self.to, name)

    def _download(self, staged: Staged, context: Context) -> None:
        def progress(done: int, total: int) -> None:
            context.progress = f"{done >> 20} of {total >> 20} MiB" if total >> 20 else ""

        try:
            if early := context.prefetcher.take(context.name, self.fetch, context.deadline, progress):
                staged.adopt(early.path)
                got = early.downloaded
            else:
                hashed = bool(self.sha256)
                got = download(context.aws, self.fetch, staged.fd, context.deadline, hashed=hashed, progress=progress)
        except AgentError as error:
            self._forgive_absence(error, context)
            raise
        check_digest(self.fetch, self.sha256, got.sha256)
        context.note_input(public_url(self.fetch), got.version)
        context.progress = ""

    def _forgive_absence(self, error: AgentError, context: Context) -> None:
        if self.optional and s3.is_absent(context.aws, self.fetch, error, context.deadline):
            context.note_input(public_url(self.fetch), "absent")
            raise Skip("the source is absent") from error

    def _fetch_prefix(self, context: Context) -> bool:
        prefix = Location.parse(self.fetch)
        objects = s3.list_objects(context.aws, prefix, context.deadline)
        if not objects:
            nothing = Missing(
                "not_found", f"there is nothing under {prefix}", "check the prefix, or add optional: true"
            )
            self._forgive_absence(nothing, context)
            raise nothing
        places = {key: safe_parts(key[len(prefix.key) :].lstrip("/")) for key in objects}
        shared = replace(context, deadline=Deadline(parent=context.deadline))
        with (
            staged_tree(Path(self.to), find_owner(self.owner)) as tree,
            ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool,
        ):
            jobs = [
                pool.submit(self._fetch_object, Object(prefix.bucket, key), version, places[key], tree, shared)
                for key, version in objects.items()
            ]
            try:
                for done, job in enumerate(jobs):
                    context.progress = f"{done} of {len(jobs)} objects"
                    job.result()
            finally:
                shared.deadline.cancel(Stopped("download_failed", "another object failed"))
            context.note_input(self.fetch, s3.listing_version(objects))
            return tree.commit()

    def _fetch_object(self, source: Object, version: str, parts: tuple[str, ...], tree: Tree, context: Context) -> None:
        context.deadline.check()
        with tree.add_file(parts, self.mode) as fd:
            if early := context.prefetcher.take(context.name, str(source), context.deadline, version=version):
                move_content(early.path, fd)
            else:
                download(context.aws, source, fd, context.deadline)
            is_secret = self._finish_content(fd, str(source), context)
            os.fchmod(fd, files.default_mode(None, is_secret=is_secret))
        if is_secret:
            tree.mark_secret(parts)

    def _finish_content(self, fd: int, source: str, context: Context) -> bool:
        """Tells whether the file holds a secret."""
        has_expanded_secret = self.template and self._expand(fd, source, context)
        return has_expanded_secret or context.is_sensitive

    @staticmethod
    def _expand(fd: int, source: str, context: Context) -> bool:
        """Replace a template by its text. Tells whether that holds a secret."""
        data = os.pread(fd, LARGEST_TEMPLATE + 1, 0)
        if len(data) > LARGEST_TEMPLATE or b"\0" in data:
            raise failure(f"{public_url(source)} is not UTF-8 text of at most 4 MiB", "leave out template: true")
        text, secret = context.render(data.decode("utf-8", "surrogateescape"), public_url(source))
        with open(fd, "wb", closefd=False) as file:
            file.seek(0)
            file.write(text.encode("utf-8", "surrogateescape"))
            file.truncate()
        return secret


def _hide_content(fd: int) -> None:
    """A later step may print a key or a file of settings, but hardly a program or a large file."""
    data = os.pread(fd, LARGEST_MASKED_FILE + 1, 0)
    if len(data) <= LARGEST_MASKED_FILE and b"\0" not in data:
        SECRETS.hide([data.decode("utf-8", "replace")])
