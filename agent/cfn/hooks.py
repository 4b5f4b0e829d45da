"""Reads cfn-hup's settings: cfn-hup.conf, hooks.conf and hooks.d."""

from __future__ import annotations

import configparser
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent.aws.instance import Keys
from agent.cfn.metadata import value_at
from agent.cfn.stack import Access, Resource, read_credential_file
from agent.cfn.values import is_true, whole_number
from agent.errors import AgentError
from agent.logs import log

TRIGGERS = ("post.add", "post.update", "post.remove")
_LONGEST_INTERVAL_MINUTES = 999_999
_PATH = re.compile(r"(?i)Resources\.(?P<resource>[^.]+)(?:\.(?P<part>PhysicalResourceId|Metadata)(?:\.(?P<key>.*))?)?")
_VARIABLE_BY_PART = {
    "": "LAST_UPDATED",
    "physicalresourceid": "PHYSICAL_RESOURCE_ID",
    "metadata": "METADATA",
}


@dataclass(frozen=True)
class Hook:
    name: str
    triggers: tuple[str, ...]
    resource: str
    variable: str  # The action gets the values in variables named CFN_OLD_ and CFN_NEW_, followed by this.
    key: str  # The path within the metadata, if only a part of that is watched.
    action: str
    runas: str

    def watched_value(self, resource: Resource) -> Any:
        if self.variable == "METADATA":
            return value_at(resource.metadata, self.key)
        if resource.status == "DELETE_COMPLETE":
            return None
        if self.variable == "PHYSICAL_RESOURCE_ID":
            return resource.physical_id
        return resource.last_updated

    def is_due(self, old: Any, new: Any) -> bool:
        if old == new:
            return False
        if old and new:
            return "post.update" in self.triggers
        if new:
            return "post.add" in self.triggers
        if old:
            return "post.remove" in self.triggers
        return False


@dataclass(frozen=True)
class Settings:
    stack: str
    access: Access
    minutes: int
    umask: int
    verbose: bool
    hooks: tuple[Hook, ...]


def read_settings(directory: Path) -> Settings:
    path = directory / "cfn-hup.conf"
    if not path.is_file():
        raise AgentError("config_missing", f"there is no {path}", "write it, or name its directory with --config")
    main = _read_sections([path]).get("main", {})
    if not main.get("stack"):
        raise AgentError("config_invalid", f"{path}: [main] must have stack=")

    interval = main.get("interval") or "15"
    minutes = whole_number(interval, base=10, least=1, most=_LONGEST_INTERVAL_MINUTES)
    if minutes is None:
        raise AgentError("config_invalid", f'{path}: interval must be a whole number of minutes, not "{interval}"')

    umask_text = main.get("umask") or "022"
    umask = whole_number(umask_text, base=8, least=0, most=0o777)
    if umask is None:
        raise AgentError("config_invalid", f'{path}: umask must be octal, such as 022, not "{umask_text}"')

    verbose = main.get("verbose", "")
    return Settings(
        stack=main["stack"],
        access=Access(_signer_of(main), main.get("region", ""), main.get("url", "")),
        minutes=minutes,
        umask=umask,
        verbose=is_true(verbose) or verbose.lower() == "on",
        hooks=_read_hooks(directory),
    )


def _signer_of(main: Mapping[str, str]) -> Keys | str:
    if main.get("role"):
        return main["role"]
    if main.get("credential-file"):
        return read_credential_file(main["credential-file"])
    return ""


def _read_hooks(directory: Path) -> tuple[Hook, ...]:
    hooks = []
    for name, fields in _read_sections(_hook_files(directory)).items():
        missing = [key for key in ("triggers", "path", "action") if not fields.get(key)]
        if missing:
            log.warning("hook_ignored", hook=name, why=f"it has no {missing[0]}")
        else:
            hooks.append(_parse_hook(name, fields))

    if not hooks:
        hint = "each needs triggers=, path= and action="
        raise AgentError("config_invalid", f"there is no hook in {directory}/hooks.conf or {directory}/hooks.d", hint)
    return tuple(hooks)


def _hook_files(directory: Path) -> list[Path]:
    candidates = [directory / "hooks.conf", *sorted(directory.glob("hooks.d/*"))]
    paths = [path for path in candidates if path.is_file()]
    # cfn-init leaves the old text of a file beside it, where it would undo the new.
    backups = {Path(f"{path}.bak") for path in paths}
    return [path for path in paths if path not in backups]


def _parse_hook(name: str, fields: Mapping[str, str]) -> Hook:
    triggers = tuple(trigger.strip() for trigger in fields["triggers"].split(","))
    if triggers == ("on.command",):
        raise AgentError("config_invalid", f"hook [{name}]: on.command, which is Elastic Beanstalk's, is not supported")
    for trigger in set(triggers) - set(TRIGGERS):
        log.warning("trigger_ignored", hook=name, trigger=trigger, known=", ".join(TRIGGERS))

    path = _PATH.fullmatch(fields["path"])
    if not path:
        hint = "write Resources.ID, Resources.ID.PhysicalResourceId or Resources.ID.Metadata[.KEY]"
        raise AgentError("config_invalid", f'hook [{name}]: "{fields["path"]}" is not a path', hint)

    part = path["part"] or ""
    return Hook(
        name=name,
        triggers=triggers,
        resource=path["resource"],
        variable=_VARIABLE_BY_PART[part.lower()],
        key=path["key"] or "",
        action=fields["action"],
        runas=fields.get("runas", ""),
    )


def _read_sections(paths: list[Path]) -> dict[str, dict[str, str]]:
    parser = configparser.ConfigParser()
    for path in paths:
        try:
            parser.read_string(path.read_text("utf-8-sig", "surrogateescape"), str(path))
        except configparser.Error as error:
            message_on_one_line = " ".join(str(error).split())
            raise AgentError("config_invalid", message_on_one_line) from None

    sections = {}
    for section in parser.sections():
        sections[section] = {key: _value_of(parser, section, key) for key in parser[section]}
    return sections


def _value_of(parser: configparser.ConfigParser, section: str, key: str) -> str:
    """%% stands for %. A value with a lone %, as in `date +%s`, is taken as it is written."""
    try:
        return parser.get(section, key)
    except configparser.InterpolationError:
        return parser.get(section, key, raw=True)
