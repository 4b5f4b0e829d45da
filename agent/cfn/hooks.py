"""cfn-hup's settings: cfn-hup.conf, hooks.conf and hooks.d."""

from __future__ import annotations

import configparser
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent.cfn.metadata import value_at
from agent.cfn.stack import Access, Resource, read_credential_file
from agent.cfn.values import is_true, whole_number
from agent.errors import AgentError
from agent.logs import log

TRIGGERS = ("post.add", "post.update", "post.remove")
_PATH = re.compile(r"(?i)Resources\.(?P<resource>[^.]+)(?:\.(?P<part>PhysicalResourceId|Metadata)(?:\.(?P<key>.*))?)?")
_VARIABLES = {"": "LAST_UPDATED", "physicalresourceid": "PHYSICAL_RESOURCE_ID", "metadata": "METADATA"}


@dataclass(frozen=True)
class Hook:
    name: str
    triggers: tuple[str, ...]
    resource: str
    variable: str  # the action gets it after CFN_OLD_ and CFN_NEW_
    key: str
    action: str
    runas: str

    def watched(self, resource: Resource) -> Any:
        if self.variable == "METADATA":
            return value_at(resource.metadata, self.key)
        if resource.status == "DELETE_COMPLETE":
            return None
        return resource.physical_id if self.variable == "PHYSICAL_RESOURCE_ID" else resource.last_updated

    def is_due(self, old: Any, new: Any) -> bool:
        event = "post.update" if old and new else "post.add" if new else "post.remove" if old else ""
        return old != new and event in self.triggers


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
    main = _sections([path]).get("main", {})
    if not main.get("stack"):
        raise AgentError("config_invalid", f"{path}: [main] must have stack=")
    if (minutes := whole_number(text := main.get("interval") or "15", 10, 1, 999_999)) is None:
        raise AgentError("config_invalid", f'{path}: interval must be a whole number of minutes, not "{text}"')
    if (umask := whole_number(text := main.get("umask") or "022", 8, 0, 0o777)) is None:
        raise AgentError("config_invalid", f'{path}: umask must be octal, such as 022, not "{text}"')
    signer = main.get("role") or (main.get("credential-file") and read_credential_file(main["credential-file"]))
    access = Access(signer or "", main.get("region", ""), main.get("url", ""))
    verbose = is_true(main.get("verbose")) or main.get("verbose", "").lower() == "on"
    return Settings(main["stack"], access, minutes, umask, verbose, _hooks(directory))


def _hooks(directory: Path) -> tuple[Hook, ...]:
    paths = [path for path in (directory / "hooks.conf", *sorted(directory.glob("hooks.d/*"))) if path.is_file()]
    # cfn-init leaves the old text of a file beside it, where it would undo the new.
    current = [path for path in paths if not (path.suffix == ".bak" and path.with_suffix("") in paths)]
    hooks = []
    for name, fields in _sections(current).items():
        if missing := [key for key in ("triggers", "path", "action") if not fields.get(key)]:
            log.warning("hook_ignored", hook=name, why=f"it has no {missing[0]}")
            continue
        triggers = tuple(trigger.strip() for trigger in fields["triggers"].split(","))
        if triggers == ("on.command",):
            raise AgentError(
                "config_invalid", f"hook [{name}]: on.command, which is Elastic Beanstalk's, is not supported"
            )
        for trigger in set(triggers) - set(TRIGGERS):
            log.warning("trigger_ignored", hook=name, trigger=trigger, known=", ".join(TRIGGERS))
        if not (path := _PATH.fullmatch(fields["path"])):
            hint = "write Resources.ID, Resources.ID.PhysicalResourceId or Resources.ID.Metadata[.KEY]"
            raise AgentError("config_invalid", f'hook [{name}]: "{fields["path"]}" is not a path', hint)
        variable = _VARIABLES[(path["part"] or "").lower()]
        action, runas = fields["action"], fields.get("runas", "")
        hooks.append(Hook(name, triggers, path["resource"], variable, path["key"] or "", action, runas))
    if not hooks:
        hint = "each needs triggers=, path= and action="
        raise AgentError("config_invalid", f"there is no hook in {directory}/hooks.conf or {directory}/hooks.d", hint)
    return tuple(hooks)


def _sections(paths: list[Path]) -> dict[str, dict[str, str]]:
    parser = configparser.ConfigParser()
    for path in paths:
        try:
            parser.read_string(path.read_text("utf-8-sig", "surrogateescape"), str(path))
        except configparser.Error as error:
            raise AgentError("config_invalid", " ".join(str(error).split())) from None

    def value(section: str, key: str) -> str:
        try:
            return parser.get(section, key)  # in which %% is %
        except configparser.InterpolationError:
            return parser.get(section, key, raw=True)

    return {section: {key: value(section, key) for key in parser[section]} for section in parser.sections()}
