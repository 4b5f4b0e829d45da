"""The `mount` step, and the built-in step that rebuilds the instance store after a stop."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from agent.errors import Missing
from agent.provision import instance_store, mounts
from agent.provision.mounts import INSTANCE_STORE
from agent.steps.action import Action, Context, Skip, failure
from agent.steps.options import BOOLEAN, LINE, PATH, Expression, Invalid, ValueType, list_of, matching, option


def _parse_mount_point(value: Any) -> str:
    path = PATH.convert(value)
    is_root = os.path.normpath(path).strip("/") == ""
    if is_root:
        raise Invalid("cannot be /")
    return str(path)


_SOURCE = matching(
    "source",
    rf"{INSTANCE_STORE}|/.*|(?:[A-Za-z0-9][A-Za-z0-9_.@-]*|\[[0-9A-Fa-f:]+\]):/.*",
    f"a device such as /dev/sdf, {INSTANCE_STORE}, host:/path, or a directory's absolute path",
)
_OPTION = matching("text", r"[A-Za-z0-9_][!-~]*", "options such as noatime,nodev, with no spaces")


@dataclass(frozen=True)
class Mount(Action):
    """Mounts something, now and at each boot. It never formats a device that is not blank."""

    takes_turns = "fstab"

    mount: str = option(ValueType("path", _parse_mount_point, PATH.schema), "The mount point. It is made if missing.")
    from_: str = option(
        _SOURCE,
        "A device, by the name it was attached with; `instance-store`, for all local disks as one; "
        "`host:/path`, for NFS; or a directory to bind. A device or a server is waited for.",
    )
    type: str | None = option(
        matching("name", "[a-z][a-z0-9_.]*", "a filesystem such as ext4, xfs, nfs4 or efs"),
        "The filesystem. By default, what the device holds; `ext4` to format; `nfs` for a server.",
        None,
    )
    options: tuple[str, ...] = option(list_of(_OPTION), "Mount options, as a list or with commas.", ())
    format: bool | None = option(
        BOOLEAN, "Format the device if it is blank, as `ext4` or `xfs`. On by default for `instance-store` alone.", None
    )
    optional: bool = option(
        BOOLEAN,
        "Skip the step if the instance store, device or directory is not there, "
        "and let the bare mount point take data at a boot without it.",
        False,
    )

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        if isinstance(given["from"], Expression):
            return

        kind = mounts.kind_of(given["from"])
        if kind in ("bind", "share") and given.get("format") is True:
            yield "format", f"goes only with a device or {INSTANCE_STORE}"
        if kind == "bind" and "type" in given:
            yield "type", "does not go with a directory to bind; a device's name starts with /dev/"
        if kind == "share" and given.get("optional") is True:
            yield "optional", "does not go with a server, which may only be late: use timeout and ignore_errors"

    def apply(self, context: Context) -> bool:
        self._refuse_secrets(context)
        may_format = self.format
        if may_format is None:
            may_format = self.from_ == INSTANCE_STORE

        wanted = mounts.Wanted(self.mount, self.from_, self.type, ",".join(self.options), may_format, self.optional)
        try:
            return instance_store.mount(context.tools, wanted)
        except Missing as error:
            raise Skip(error.message) from None

    def rehearse(self, context: Context) -> None:
        self._refuse_secrets(context)
        if not self.optional:
            context.output(b"it is not optional: at a boot without its mount, the mount point takes no new files\n")

    def _refuse_secrets(self, context: Context) -> None:
        if context.secret_options & {"mount", "from", "options"}:
            raise failure(
                "a value holds a secret, which every user could read in /etc/fstab",
                "put it in a file that only root can read, and name that file in the options",
            )


@dataclass(frozen=True)
class RebuildInstanceStore(Action):
    """Not a kind that a config can name. The storage unit has done this already; a failure shows here."""

    takes_turns = "fstab"

    mount: str = option(LINE, "Always `instance-store`.")

    def apply(self, context: Context) -> bool:
        if not context.layout.instance_store.exists():
            raise Skip("nothing was built on the instance store")
        return instance_store.rebuild(context.tools)


def may_use_instance_store(options: Mapping[str, Any]) -> bool:
    source = options["from"]
    if not isinstance(source, Expression):
        return bool(source == INSTANCE_STORE)

    # An expression may yield anything, but a slash in the text around it rules out the instance store.
    text_before = source.partition("{")[0]
    text_after = source.rpartition("}")[2]
    return "/" not in text_before and "/" not in text_after
