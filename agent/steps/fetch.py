"""The `fetch` step, which downloads a file, an archive or an S3 prefix."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote, urlsplit

from agent.aws import s3
from agent.aws.download import check_digest, download
from agent.aws.http import is_loopback
from agent.aws.s3_names import Location, Object, is_prefix
from agent.aws.traffic import Priority
from agent.aws.transfer import Downloaded, Follow
from agent.aws.workers import Workers
from agent.deadline import Deadline
from agent.errors import AgentError, Missing
from agent.host import files
from agent.host.accounts import find_owner
from agent.host.durable import Staged, make_directories, staged_for
from agent.provision.archives import BeforeWrite, extract
from agent.provision.tree import Tree, safe_parts, staged_tree
from agent.provision.tree_merge import Parts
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
from agent.steps.unpacking import Unpacking

LARGEST_MASKED_FILE = 16 << 10
MIB = 1 << 20
PRIVATE_MODE = 0o600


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
        if given.get("strip") and not given.get("extract"):
            yield "strip", "goes with extract: true"
        if given.get("template") is True and given.get("extract") is True:
            yield "template", "cannot go with extract: fetch the template in a step of its own"

        source = given.get("fetch", "")
        if not isinstance(source, Expression):
            yield from _source_conflicts(source, given)

    def apply(self, context: Context) -> bool:
        if is_prefix(self.fetch):
            return self._fetch_prefix(context)
        if self.extract:
            return self._fetch_archive(context)
        return self._fetch_file(context)

    def rehearse(self, context: Context) -> None:
        """Fetch from the simulated S3, into the rehearsal's own root. The web is left alone."""
        if not self.fetch.startswith("s3://"):
            return
        scratch = context.layout.root / "fetched" / str(abs(hash(context.name)))
        replace(self, to=str(scratch), owner=None, mode=None).apply(context)
        if not self.template:
            return

        if scratch.is_file():
            self._show_expanded("the template", scratch, context)
        for path in sorted(scratch.rglob("*")):
            if path.is_file():
                self._show_expanded(str(path.relative_to(scratch)), path, context)

    def _show_expanded(self, name: str, path: Path, context: Context) -> None:
        lines = [os.fsencode(f"{name} gives:"), *path.read_bytes().splitlines()]
        context.output(b"\n  ".join(lines) + b"\n")

        is_private = not path.stat().st_mode & stat.S_IROTH
        if self.mode is None and is_private:
            context.output(SECRET_FILE_NOTE)

    def _fetch_file(self, context: Context) -> bool:
        owner = find_owner(self.owner)
        target = files.resolve(self._target_file())
        # The download is staged on the target's own disk, as /tmp may be memory.
        # A file that is written in place, such as one under /proc, has no such disk.
        staging_directory = context.layout.runtime if files.is_fixed(target) else files.nearest_directory(target.parent)

        with staged_for(target, staging_directory) as staged:
            self._download(staged, context)
            is_secret = self._finish_content(staged.fd, self.fetch, context)
            if context.is_sensitive:
                _mask_content(staged.fd)
            make_directories(target.parent, owner)
            return files.install(staged, target, owner, self.mode, is_secret=is_secret)

    def _fetch_archive(self, context: Context) -> bool:
        owner = find_owner(self.owner)
        target = files.resolve(Path(self.to))
        mode = self.mode
        if mode is None and context.is_sensitive:
            mode = PRIVATE_MODE

        def extract_into(archive: IO[bytes], tree: Tree, deadline: Deadline, before_write: BeforeWrite) -> None:
            extract(archive, public_url(self.fetch), tree, self.strip, mode, deadline, before_write=before_write)

        new_tree = partial(staged_tree, target, owner)
        with (
            staged_for(target, files.nearest_directory(target)) as staged,
            Unpacking(new_tree, extract_into, context.deadline, has_digest=bool(self.sha256)) as unpacking,
        ):
            downloaded = self._download(staged, context, unpacking.follow)
            tree = unpacking.finish(downloaded, staged.fd)
            staged.clear()  # Otherwise the sync would write out an archive that is about to be deleted.
            return tree.commit()

    def _target_file(self) -> Path:
        """If `to` is a directory, the file in it takes the source's name."""
        is_directory = self.to.endswith("/") or os.path.isdir(self.to)
        if not is_directory:
            return Path(self.to)

        name = _file_name_in(self.fetch)
        if name in ("", ".", "..") or "\0" in name:
            raise failure(
                f"{self.to} is a directory, and the source has no file name",
                "give `to` the file's whole path",
            )
        return Path(self.to, name)

    def _download(self, staged: Staged, context: Context, follow: Follow = lambda arrival: None) -> Downloaded:
        try:
            downloaded = self._take_or_download(staged, context, follow)
        except AgentError as error:
            self._skip_if_absent(error, context)
            raise

        check_digest(self.fetch, self.sha256, downloaded.sha256)
        context.note_input(public_url(self.fetch), downloaded.version)
        context.progress = ""
        return downloaded

    def _take_or_download(self, staged: Staged, context: Context, follow: Follow) -> Downloaded:
        """Take what the engine has fetched ahead of this step, or else download the source now."""

        def progress(done: int, total: int) -> None:
            context.progress = f"{done // MIB} of {total // MIB} MiB" if total >= MIB else ""

        early = context.prefetcher.take(context.name, self.fetch, context.deadline, progress, follow=follow)
        if early:
            staged.adopt(early.path)
            return early.downloaded
        hashed = bool(self.sha256)
        return download(
            context.aws, self.fetch, staged.fd, context.deadline, hashed=hashed, progress=progress, follow=follow
        )

    def _skip_if_absent(self, error: AgentError, context: Context) -> None:
        if not self.optional:
            return
        is_absent = s3.is_absent(context.aws, self.fetch, error, context.deadline)
        if is_absent:
            context.note_input(public_url(self.fetch), "absent")
            raise Skip("the source is absent") from error

    def _fetch_prefix(self, context: Context) -> bool:
        prefix = Location.parse(self.fetch)
        versions = s3.list_objects(context.aws, prefix, context.deadline)
        if not versions:
            error = Missing("not_found", f"there is nothing under {prefix}", "check the prefix, or add optional: true")
            self._skip_if_absent(error, context)
            raise error

        # Every key is checked before the first download, as one might lead out of the directory.
        paths = {}
        for key in versions:
            relative_key = key[len(prefix.key) :].lstrip("/")
            paths[key] = safe_parts(relative_key)

        with staged_tree(Path(self.to), find_owner(self.owner)) as tree:
            self._fetch_objects(prefix.bucket, versions, paths, tree, context)
            context.note_input(self.fetch, s3.listing_version(versions))
            return tree.commit()

    def _fetch_objects(
        self, bucket: str, versions: dict[str, str], paths: dict[str, Parts], tree: Tree, context: Context
    ) -> None:
        keys = list(versions)
        # The downloads share a deadline of their own, so that one failure can call off the rest.
        job_context = replace(context, deadline=Deadline(parent=context.deadline))

        def fetch_object(number: int) -> None:
            key = keys[number]
            self._fetch_object(Object(bucket, key), versions[key], paths[key], tree, job_context)

        priority = Priority()
        workers = Workers(fetch_object, len(keys), priority, job_context.deadline, without_slot=DOWNLOADS_AT_ONCE)
        with priority.due(), workers:
            while workers.finished_count < len(keys):
                context.progress = f"{workers.finished_count} of {len(keys)} objects"
                workers.supervise()
                workers.wait()

    def _fetch_object(self, source: Object, version: str, path: Parts, tree: Tree, context: Context) -> None:
        with tree.add_file(path, self.mode) as fd:
            early = context.prefetcher.take(context.name, str(source), context.deadline, version=version)
            if early:
                tree.adopt(path, fd, early.path)
            else:
                download(context.aws, source, fd, context.deadline)
            is_secret = self._finish_content(fd, str(source), context)
            os.fchmod(fd, files.default_mode(None, is_secret=is_secret))
        if is_secret:
            tree.mark_secret(path)

    def _finish_content(self, fd: int, source: str, context: Context) -> bool:
        """Expand the file if it is a template. Tell whether it holds a secret."""
        has_expanded_secret = False
        if self.template:
            has_expanded_secret = _expand_template(fd, source, context)
        return has_expanded_secret or context.is_sensitive


def _source_conflicts(source: str, given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if is_prefix(source):
        for key in ("sha256", "extract"):
            if given.get(key):
                yield key, "cannot go with a prefix, which is many objects"

    if source.startswith("s3://"):
        problem = _s3_url_problem(source)
        if problem:
            yield "fetch", problem

    is_unprotected = source.startswith("http://") and not is_loopback(source)
    if is_unprotected and "sha256" not in given:
        yield "fetch", "anyone on the path can change a plain http:// download: use https://, or add sha256"


def _s3_url_problem(source: str) -> str:
    if "/" not in source.removeprefix("s3://"):
        return "needs a key after the bucket, or / for all of it"
    if is_prefix(source):
        return ""
    return Object.parse(source).problem()


def _file_name_in(source: str) -> str:
    path = Object.parse(source).key if source.startswith("s3://") else unquote(urlsplit(source).path)
    return path.rpartition("/")[2]


def _expand_template(fd: int, source: str, context: Context) -> bool:
    """Replace a template by its text. Tell whether that holds a secret."""
    data = os.pread(fd, LARGEST_TEMPLATE + 1, 0)
    if len(data) > LARGEST_TEMPLATE or b"\0" in data:
        raise failure(f"{public_url(source)} is not UTF-8 text of at most 4 MiB", "leave out template: true")

    text, is_secret = context.render(data.decode("utf-8", "surrogateescape"), public_url(source))
    with open(fd, "wb", closefd=False) as file:
        file.seek(0)
        file.write(text.encode("utf-8", "surrogateescape"))
        file.truncate()
    return is_secret


def _mask_content(fd: int) -> None:
    """Mask a small text file. A later step may print a key or some settings, but hardly a program or a large file."""
    data = os.pread(fd, LARGEST_MASKED_FILE + 1, 0)
    if len(data) <= LARGEST_MASKED_FILE and b"\0" not in data:
        SECRETS.hide([data.decode("utf-8", "replace")])
