"""From a resource's metadata to a plan. Its text stays plain, so none of it is ever expanded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agent.cfn import config_sets, packages, services
from agent.cfn.accounts import Group, User
from agent.cfn.authentication import read_credentials
from agent.cfn.checks import TRANSFORM, Checker, names_in
from agent.cfn.commands import Command
from agent.cfn.downloads import Credential, choose, s3_object, url_problem
from agent.cfn.files import File
from agent.cfn.metadata import AUTHENTICATION, INIT
from agent.cfn.sources import Source
from agent.cfn.values import NAMES, Unknown
from agent.config.loader import MOST_STEPS
from agent.config.plan import Plan, Step
from agent.config.problems import ConfigError, Position, Problem
from agent.config.reader import Map
from agent.config.settings import SECTIONS
from agent.redaction import SECRETS
from agent.steps.action import Action
from agent.steps.options import Invalid

ORDER = ("packages", "groups", "users", "sources", "files", "commands", "services")


class Translation(Checker):
    def __init__(self, metadata: Map) -> None:
        super().__init__()
        self._metadata, self._init = metadata, self.mapping(metadata, INIT)
        self._credentials, warnings = read_credentials(metadata)
        is_whole = isinstance(metadata[INIT], Map) and TRANSFORM not in self._init
        self._sets = config_sets.ConfigSets(self._init, is_whole)
        self.problems += warnings + self._sets.problems
        if not metadata[INIT]:
            self.complain(metadata.key_positions[INIT], f"{INIT} is empty: add a config, or remove it")
        self._steps: list[Step] = []
        # Of the config in hand:
        self._prefix = ""
        self._triggers: dict[tuple[str, ...], services.Trigger] = {}

    def check(self) -> list[Problem]:
        """Of every config, whether or not a set reaches it."""
        for name in names_in(self._init):
            if name != config_sets.KEY:
                self._config(name, name)
        return self.problems

    def plan(self, chosen: Sequence[str]) -> Plan:
        """Raises before anything has run. Warnings stay in `problems`."""
        self._refuse_errors()
        seen = Counter[str]()
        for name in self._sets.expand(chosen):
            seen[name] += 1
            self._config(name, name if seen[name] == 1 else f"{name} ({seen[name]})")
            if len(self._steps) > MOST_STEPS:
                self.complain(self._init.position, f"a run may have {MOST_STEPS:,} steps at most")
                break
        self._refuse_errors()
        return Plan({}, {**dict.fromkeys(SECTIONS, ()), "steps": self._steps})

    def _refuse_errors(self) -> None:
        self.problems = sorted(set(self.problems))
        if errors := [problem for problem in self.problems if not problem.warning]:
            raise ConfigError(errors)

    def _config(self, name: str, prefix: str) -> None:
        config = self.mapping(self._init, name)
        self._prefix, self._triggers = prefix, {}
        self.known_keys(config, ORDER, "section")
        sections = {section: self.mapping(config, section) for section in ORDER}
        self._packages(sections["packages"])
        for section, add in (
            ("groups", self._group),
            ("users", self._user),
            ("sources", self._source),
            ("files", self._file),
            ("commands", self._command),
        ):
            for key in sorted(names_in(sections[section])):
                step = self._add(f"{section}/{key}", sections[section].key_positions[key], *add(sections[section], key))
                self._triggers[section, key] = services.Trigger(step)
        for manager in self.known_keys(sections["services"], services.MANAGERS, "service manager"):
            listed = self.mapping(sections["services"], manager)
            for key in names_in(listed):
                options = self._service(listed, key, _is_known(config))
                name = f"services/{manager}/{key}"
                self._add(name, listed.key_positions[key], services.Service, {**options, "manager": manager})

    def _add(self, name: str, position: Position, action: type[Action], options: Mapping[str, Any]) -> str:
        self._steps.append(Step(action, options, position, name=f"{self._prefix}/{name}"))
        return self._steps[-1].name

    def _packages(self, section: Map) -> None:
        self.known_keys(section, packages.MANAGERS, "package manager")
        for manager in packages.MANAGERS:
            listed, wanted = self.mapping(section, manager), {}
            for name in names_in(listed):
                self._check_name(listed, name)
                try:
                    wanted[name] = NAMES.convert(listed[name])
                except Invalid:
                    self.complain(listed.positions[name], f"{name}: must be a version, a list of versions, or []")
            for name in wanted if manager == "rpm" else ():
                for location in () if isinstance(wanted[name], Unknown) else wanted[name]:
                    self._check_location(location, listed.positions[name], f"{name}: ", ("file://",))
            if wanted:
                options = {"package": manager, "wanted": wanted, "var": f"packages_{len(self._steps)}"}
                step = self._add(f"packages/{manager}", section.key_positions[manager], packages.Packages, options)
                for name in wanted:
                    self._triggers["packages", manager, name] = services.Trigger(step, str(options["var"]), name)

    def _group(self, section: Map, name: str) -> tuple[type[Action], Mapping[str, Any]]:
        self._check_name(section, name)
        return Group, {"group": name, **self.options(Group, section, name)[0]}

    def _user(self, section: Map, name: str) -> tuple[type[Action], Mapping[str, Any]]:
        self._check_name(section, name)
        return User, {"user": name, **self.options(User, section, name)[0]}

    def _source(self, section: Map, directory: str) -> tuple[type[Action], Mapping[str, Any]]:
        source, position = section[directory], section.positions[directory]
        if not isinstance(source, str) or not source or "\0" in source + directory:
            self.complain(position, "a source must be the URL or the path of an archive")
            return Source, {}
        is_url = self._check_location(source, position, "the source ")
        credential = choose(self._credentials, source) if is_url else None
        return Source, {"source": str(source), "directory": directory, "credential": credential}

    def _file(self, section: Map, path: str) -> tuple[type[Action], Mapping[str, Any]]:
        if not path.startswith("/") or "\0" in path or not path.strip("/."):
            self.complain(section.key_positions[path], f'"{path}" must be the absolute path of a file')
        options, values = self.options(File, section, path)
        source, wanted, credential = values.get("source", ""), values.get("authentication", ""), None
        if source and not isinstance(source, Unknown) and not url_problem(source):
            SECRETS.add_url(source)
            credential = choose(self._credentials, source, wanted)
        encoding = values.get("encoding", "")
        if encoding not in ("", "plain", "base64") and not isinstance(encoding, Unknown):
            message = f'the encoding "{encoding}" is ignored: only "base64" is decoded'
            self.complain(section[path].positions["encoding"], message, warning=True)
        if wanted and not isinstance(wanted, Unknown):
            self._check_authentication(wanted, credential, source, section[path].positions["authentication"])
        return File, {**options, "file": path, "credential": credential}

    def _command(self, section: Map, name: str) -> tuple[type[Action], Mapping[str, Any]]:
        return Command, self.options(Command, section, name)[0]

    def _service(self, section: Map, name: str, all_is_known: bool) -> Mapping[str, Any]:
        self._check_name(section, name)
        options, values = self.options(services.Service, section, name)
        triggers = []
        for reference in _references(values):
            if reference in self._triggers:
                triggers.append(self._triggers[reference])
            elif all_is_known:
                message = f'"{reference[-1]}" never restarts {name}: it is not among the {reference[0]} of this config'
                self.complain(section[name].key_positions[reference[0]], message, warning=True)
        return {**options, "service": name, "triggers": triggers}

    def _check_name(self, section: Map, name: str) -> None:
        if not name or name.startswith("-") or not name.isprintable():
            self.complain(section.key_positions[name], f'"{name}" must be a name on one line, with no "-" first')

    def _check_location(self, text: str, position: Position, subject: str, also: tuple[str, ...] = ()) -> bool:
        """Tells whether it is a URL that can be downloaded."""
        if isinstance(text, Unknown) or "://" not in text or text.startswith(also):
            return False
        SECRETS.add_url(text)
        if problem := url_problem(text):
            self.complain(position, subject + problem)
        return not problem

    def _check_authentication(self, name: str, chosen: Credential | None, source: str, position: Position) -> None:
        entries = self._metadata.get(AUTHENTICATION, {})
        if isinstance(entries, dict) and not {name, TRANSFORM} & set(entries):
            message = f'{AUTHENTICATION} has no entry "{name}", so the bucket or the host decides'
            self.complain(position, message, warning=True)
        elif chosen and chosen.signer and not s3_object(source):
            self.complain(position, "this is not one of S3's hosts, so the download is anonymous", warning=True)


def _references(service: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    """What a service names, as (section, key) or ("packages", manager, name)."""
    lists: dict[tuple[str, ...], Any] = {(section,): service.get(section, ()) for section in services.TRIGGERS}
    if isinstance(service.get("packages"), dict):
        lists.update({("packages", manager): names for manager, names in service["packages"].items()})
    for place, names in lists.items():
        if not isinstance(names, Unknown):
            yield from ((*place, name) for name in names if not isinstance(name, Unknown))


def _is_known(config: Map) -> bool:
    """Whether all the keys of its sections can be seen."""
    managers = config["packages"].values() if isinstance(config.get("packages"), dict) else ()
    parts = [config, *config.values(), *managers]
    return not any(isinstance(part, Unknown) or (isinstance(part, dict) and TRANSFORM in part) for part in parts)
