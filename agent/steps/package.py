"""The `package` step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from agent.provision import packages
from agent.provision.packages import Package
from agent.steps.action import Action, Context
from agent.steps.options import LINE, ValueType, list_of, option


def _parse_package(value: Any) -> str:
    text = LINE.convert(value)
    Package.parse(text)  # This raises if the text names no package.
    return str(text)


@dataclass(frozen=True)
class InstallPackages(Action):
    """Installs what is missing, with apt, dnf or yum. It waits for their lock, and upgrades nothing unless pinned."""

    takes_turns = "package"

    package: tuple[str, ...] = option(
        list_of(ValueType("package", _parse_package, {"type": "string"})),
        "Names, `name=version`, or absolute paths of .deb or .rpm files.",
    )

    def apply(self, context: Context) -> bool:
        wanted = [Package.parse(text) for text in self.package]
        installed = packages.install(context.tools, wanted, mark=True)
        return bool(installed)
