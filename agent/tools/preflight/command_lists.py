"""Finds what is wrong with a cloud-config's `bootcmd` and `runcmd`, and with its lists of modules."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from agent.config.problems import Position, Problem
from agent.tools.preflight.calls import calls_in
from agent.tools.preflight.places import item_nodes, position_of_node
from agent.tools.preflight.programs import COMMAND_LISTS, Program, is_command, list_program
from agent.userdata.cloud_config import MODULE_LISTS, kept_lists, listed_modules, valid_cloud_configs
from agent.userdata.parts import SCRIPT_MODULES, UserdataPart

# On a stock image, each module that runs commands is in this list of modules.
LIST_OF_MODULE = {
    "bootcmd": "cloud_init_modules",
    "runcmd": "cloud_config_modules",
    **dict.fromkeys(SCRIPT_MODULES.values(), "cloud_final_modules"),
}


def wrong_items(file: str, parts: Sequence[UserdataPart], key: str) -> Iterator[Problem]:
    for part, config in valid_cloud_configs(kept_lists(parts, key)):
        items = config[key]
        if not isinstance(items, list):
            position = _position_of_value(file, part, key)
            message = f'{key} is not a list, so its module fails: put "- " before each command, or remove the key'
            yield Problem(position, message)
            continue
        for item, node in zip(items, item_nodes(part, key, len(items))):
            if not is_command(item):
                what = 'a mapping, because of its ": "' if isinstance(item, dict) else "neither text nor a list"
                message = f"YAML reads this item as {what}, so cloud-init runs none of {key}: put it in quotes"
                yield Problem(position_of_node(file, part, node), message)


def misplaced_lines(file: str, parts: Sequence[UserdataPart], *, has_kept_line: bool) -> Iterator[Problem]:
    """Find `run --after-cloud-init`, "the line", in a list that cloud-init does not join with another part's."""
    advice = "give the line a script part of its own, of the type text/x-shellscript"
    for key in COMMAND_LISTS:
        holders = [part for part, config in valid_cloud_configs(parts) if config.get(key)]
        kept = kept_lists(parts, key)
        dropped = [part for part in holders if part not in kept]
        if not dropped:
            continue

        for part in holders:
            program = list_program(file, [part], key)
            lines = [call for call in calls_in(program) if call.is_line]
            if not lines:
                continue
            if part in dropped:
                message = f"this line never runs, as cloud-init keeps only the {key} of {kept[-1].name}: {advice}"
                yield Problem(lines[0].position, message, warning=has_kept_line)
            else:
                message = f"the {key} that holds this line erases that of {dropped[0].name}: {advice}"
                yield Problem(lines[0].position, message, warning=True)


def modules_left_out(file: str, parts: Sequence[UserdataPart], program: Program) -> Iterator[Problem]:
    """A list of modules takes the place of the image's own, so it may lack one that the program needs."""
    holders = {}
    listed: set[str] = set()
    for key in MODULE_LISTS:
        for part, config in valid_cloud_configs(kept_lists(parts, key)):
            holders[key] = part
            listed.update(listed_modules(config[key]))

    needed = {program.module}
    if program.is_list:
        # The module that has the list's own name writes the script.
        needed.add(program.name)
    for module in sorted(needed - listed):
        key = LIST_OF_MODULE.get(module, "")
        if key in holders:
            position = _position_of_value(file, holders[key], key)
            spelling = module.replace("_", "-")
            message = f"{key} leaves out {spelling}, so cloud-init never runs {program.name}: add it to the list"
            yield Problem(position, message)


def _position_of_value(file: str, part: UserdataPart, key: str) -> Position:
    [node] = item_nodes(part, key, 1)
    return position_of_node(file, part, node)
