"""What a #cloud-config asks for, and what cloud-init loses when it merges several."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml

from agent.userdata.findings import Finding
from agent.userdata.parts import CLOUD_CONFIG, SCRIPT_MODULES, UserdataPart

CloudConfig = Mapping[str, Any]

PACKAGES_MODULE = "package_update_upgrade_install"
MODULE_LISTS = ("cloud_init_modules", "cloud_config_modules", "cloud_final_modules")
# The modules that each key sets to work. Any other key that has a module has the name of that module.
_MODULES_OF_KEY = {
    "runcmd": ("runcmd", "scripts_user"),
    "write_files": ("write_files", "write_files_deferred"),
    "packages": (PACKAGES_MODULE,),
    "package_update": (PACKAGES_MODULE,),
    "package_upgrade": (PACKAGES_MODULE,),
    "fs_setup": ("disk_setup",),
    "swap": ("mounts",),
    "users": ("users_groups",),
    "groups": ("users_groups",),
    "apt": ("apt_configure",),
    "yum_repos": ("yum_add_repo",),
    "hostname": ("set_hostname", "update_hostname"),
    "fqdn": ("set_hostname", "update_hostname"),
    "chpasswd": ("set_passwords",),
    "password": ("set_passwords",),
    "ssh_authorized_keys": ("ssh",),
    "ssh_keys": ("ssh",),
    "power_state": ("power_state_change",),
}
_DEFAULT_MERGE = "dict(replace)+list()+str()"
APPENDING_MERGE = "list(append)+dict(no_replace,recurse_list)+str()"


class InvalidCloudConfig(Exception):
    """Its text never quotes the userdata, which may hold a secret."""

    def __init__(self, why: str, line: int = 1) -> None:
        super().__init__(why)
        self.line = line


def parse_cloud_config(data: bytes) -> CloudConfig:
    """With the loader that cloud-init uses, so that the two agree on what is valid."""
    try:
        config = yaml.safe_load(data.decode("utf-8", "surrogateescape"))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line + 1 if mark else 1
        raise InvalidCloudConfig(f"is not valid YAML at its line {line}", line) from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InvalidCloudConfig("is not valid YAML") from error
    if config is None:
        return {}
    if not isinstance(config, dict):
        raise InvalidCloudConfig("is not a YAML mapping")
    return {str(key): value for key, value in config.items()}


def valid_cloud_configs(parts: Sequence[UserdataPart]) -> Iterator[tuple[UserdataPart, CloudConfig]]:
    for part in parts:
        if part.type != CLOUD_CONFIG:
            continue
        try:
            yield part, parse_cloud_config(part.data)
        except InvalidCloudConfig:
            continue


def module_name(spelling: str) -> str:
    """cloud-init takes `scripts-user`, `scripts_user` and `cc_scripts_user` for one module."""
    return spelling.strip().replace("-", "_").removeprefix("cc_")


def modules_of_key(key: str) -> tuple[str, ...]:
    return _MODULES_OF_KEY.get(key, (module_name(key),))


def modules_asked_for(parts: Sequence[UserdataPart], config: CloudConfig) -> set[str]:
    modules = {SCRIPT_MODULES[part.type] for part in parts if part.type in SCRIPT_MODULES}
    for key, value in config.items():
        if value:
            modules.update(modules_of_key(key))
    return modules


def listed_modules(listing: object) -> dict[str, str]:
    """The frequency that a list such as `cloud_final_modules` gives each module, which is mostly none."""
    frequencies = {}
    for entry in as_list(listing):
        if isinstance(entry, dict):
            entry = [entry.get("name", ""), entry.get("frequency", "")]
        words = [str(word) for word in as_list(entry) or [entry]]
        frequencies[module_name(words[0])] = words[1].strip() if len(words) > 1 else ""
    return frequencies


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def line_of_key(part: UserdataPart, key: str) -> int:
    found = re.search(rf"""(?m)^[ \t]*["']?{re.escape(key)}["']?[ \t]*:""", part.text)
    own_line = part.text.count("\n", 0, found.start()) + 1 if found else 1
    return part.line_of(own_line)


def lost_lists(parts: Sequence[UserdataPart]) -> Iterator[Finding]:
    """Unless a later part says how to merge, its `runcmd` or other list takes the place of an earlier part's."""
    holders: dict[str, tuple[UserdataPart, list[Any]]] = {}
    for part, config in valid_cloud_configs(parts):
        rule = _merge_rule(part, config)
        for key, items in config.items():
            if not isinstance(items, list) or key in (*MODULE_LISTS, "merge_how", "merge_type"):
                continue
            earlier, earlier_items = holders.get(key, (part, []))
            if not earlier_items or items == earlier_items or _keeps_both_lists(rule):
                holders[key] = (part, items)
            elif _replaces_keys(rule):
                holders[key] = (part, items)
                yield _lost_list(key, lost=earlier, kept=part, later=part)
            else:
                yield _lost_list(key, lost=part, kept=earlier, later=part)


def kept_lists(parts: Sequence[UserdataPart], key: str) -> list[UserdataPart]:
    """The parts whose list of that name cloud-init keeps, in the order in which it joins them."""
    kept: list[UserdataPart] = []
    for part, config in valid_cloud_configs(parts):
        if key not in config:
            continue
        rule = _merge_rule(part, config)
        if not kept or _replaces_keys(rule):
            kept = [part]
        elif _keeps_both_lists(rule):
            kept = [part, *kept] if "prepend" in rule else [*kept, part]
    return kept


def _lost_list(key: str, *, lost: UserdataPart, kept: UserdataPart, later: UserdataPart) -> Finding:
    return Finding(
        f"cloud-init drops the {key} of {lost.name}, and keeps only that of {kept.name}",
        f'to keep both, add to {later.name}: merge_how: "{APPENDING_MERGE}"',
        is_failure=False,
        line=line_of_key(lost, key),
    )


def _merge_rule(part: UserdataPart, config: CloudConfig) -> str:
    """As text, such as `list(append)+dict()`, also where the part gives it as a list of mappings."""
    rule = config.get("merge_how") or config.get("merge_type") or part.merge_type or _DEFAULT_MERGE
    if not isinstance(rule, list):
        return str(rule).lower().replace("-", "_")
    mergers = []
    for merger in rule:
        if isinstance(merger, dict):
            settings = ",".join(map(str, as_list(merger.get("settings"))))
            mergers.append(f"{merger.get('name')}({settings})")
    return "+".join(mergers)


def _replaces_keys(rule: str) -> bool:
    return bool(re.search(r"dict\([^()]*\breplace\b", rule))


def _keeps_both_lists(rule: str) -> bool:
    reaches_lists = re.search(r"dict\([^()]*recurse_(list|array)", rule)
    joins_lists = re.search(r"list\([^()]*(append|prepend)", rule)
    return bool(reaches_lists and joins_lists) and not _replaces_keys(rule)
