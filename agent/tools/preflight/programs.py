"""The scripts that cloud-init makes of userdata, in the order in which it runs them."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from agent.config.text import is_script
from agent.host.scripts import interpreter_of
from agent.tools.preflight.placeholders import PLACEHOLDER
from agent.tools.preflight.places import Excerpt, Place, excerpt_of_node, item_nodes, position_in_part
from agent.userdata.cloud_config import as_list, kept_lists, valid_cloud_configs
from agent.userdata.parts import BOOTHOOK, SCRIPT_MODULES, UserdataPart

AGENT = "bootstrap-agent"
BOOTHOOKS = "boothooks"
# These keys of a cloud-config hold lists of commands. Each is given with the module that runs it.
COMMAND_LISTS = {"bootcmd": "bootcmd", "runcmd": "scripts_user"}
SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh")
_MODULE_ORDER = (BOOTHOOKS, "bootcmd", "scripts_per_once", "scripts_per_boot", "scripts_per_instance", "scripts_user")


class Program(NamedTuple):
    name: str  # This is the name of the file that cloud-init writes it to.
    module: str
    source: Excerpt
    is_list: bool = False  # It was made of a `bootcmd` or a `runcmd`.

    @property
    def interpreter(self) -> list[str]:
        """Return the words of its #! line, after any `env`."""
        text = self.source.text.lstrip("\ufeff \t\r\n")
        words = " ".join(interpreter_of(text)).split()
        if words and os.path.basename(words[0]) == "env":
            return [word for word in words[1:] if word != "-S"]
        return words

    @property
    def is_shell(self) -> bool:
        return not self.interpreter or os.path.basename(self.interpreter[0]) in SHELLS

    @property
    def begins_with_placeholder(self) -> bool:
        return bool(PLACEHOLDER.match(self.source.text.lstrip()))

    @property
    def first_line_fault(self) -> str:
        """Return why its #! line cannot start it, with the fix. It is empty if the line is sound."""
        # A placeholder may stand for anything, even a line break, so only what comes before it is judged.
        placeholder = PLACEHOLDER.search(self.source.text)
        known_text = self.source.text[: placeholder.start()] if placeholder else self.source.text
        words = interpreter_of(known_text)
        if not words:
            return ""
        if "\\n" in words[0]:
            return "its #! line has a \\n in place of a line break: write real ones"
        name = os.path.basename(words[0])
        arguments = " ".join(words[1:]).split()
        if len(arguments) < 2:
            return ""
        # Another interpreter may split its one argument by itself, as `env` does when given -S.
        is_plain_env = name == "env" and not arguments[0].startswith("-")
        if name in SHELLS or name == AGENT or is_plain_env:
            return "Linux passes the rest of a #! line as one word: begin the line with #!/usr/bin/env -S"
        return ""

    @property
    def is_config(self) -> bool:
        """Return whether its #! line names the agent."""
        return self.source.text.lstrip().startswith("#!") and not is_script(self.source.text)


def programs_of(file: str, parts: Sequence[UserdataPart]) -> list[Program]:
    boothooks = []
    written = {}
    for part in parts:
        if not part.data.strip():
            continue
        if part.type == BOOTHOOK:
            boothooks.append(Program(part.name, BOOTHOOKS, _boothook(file, part)))
        elif part.type in SCRIPT_MODULES:
            module = SCRIPT_MODULES[part.type]
            written[module, part.name] = Program(part.name, module, _script(file, part, _unix_text(part)))
    for key, module in COMMAND_LISTS.items():
        holders = kept_lists(parts, key)
        if holders:
            written[module, key] = list_program(file, holders, key)
    later = sorted(written.values(), key=lambda program: (_MODULE_ORDER.index(program.module), program.name))
    return [*boothooks, *later]


def list_program(file: str, holders: Sequence[UserdataPart], key: str) -> Program:
    """cloud-init joins the items into one script for /bin/sh."""
    lines = ["#!/bin/sh"]
    places: list[Place] = []
    for part, config in valid_cloud_configs(holders):
        items = as_list(config.get(key))
        for item, node in zip(items, item_nodes(part, key, len(items))):
            excerpt = excerpt_of_node(file, part, node, _shell_text(item))
            lines.append(excerpt.text)
            places += excerpt.places
    first = places[0] if places else Place(position_in_part(file, holders[0]))
    source = Excerpt("\n".join([*lines, ""]), [first._replace(is_verbatim=False), *places])
    return Program(key, COMMAND_LISTS[key], source, is_list=True)


def is_command(item: Any) -> bool:
    """An empty item, as a comment leaves, is passed over."""
    return item is None or isinstance(item, (str, list))


def _shell_text(item: Any) -> str:
    if isinstance(item, list):
        return shlex.join(str(word) for word in item)
    return item if isinstance(item, str) else ""


def _unix_text(part: UserdataPart) -> str:
    """cloud-init converts line ends only if the first line ends in CRLF."""
    text = part.data.decode("utf-8", "surrogateescape")
    is_windows = text.partition("\n")[0].endswith("\r")
    return text.replace("\r\n", "\n") if is_windows else text


def _boothook(file: str, part: UserdataPart) -> Excerpt:
    """Unlike a script, a boothook loses its header and the blanks that follow."""
    text = _unix_text(part)
    script = text.removeprefix("#cloud-boothook").lstrip()
    lines_lost = text.count("\n") - script.count("\n")
    return _script(file, part, script, first_line=lines_lost + 1)


def _script(file: str, part: UserdataPart, text: str, first_line: int = 1) -> Excerpt:
    last_line = first_line + text.count("\n")
    places = [Place(position_in_part(file, part, line)) for line in range(first_line, last_line + 1)]
    return Excerpt(text, places)
