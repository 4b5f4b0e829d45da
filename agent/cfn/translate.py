"""Turns a resource's metadata into a plan. Its text stays plain, so none of it is ever expanded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agent.cfn import config_sets, packages, services
from agent.cfn.accounts import Group, User
from agent.cfn.authentication import read_credentials
from agent.cfn.checks import TRANSFORM, Checker, names_in
from agent.cfn.commands import Command
from agent.cfn.downloads import Credential, choose_credential, s3_object, url_problem
from agent.cfn.files import File
from agent.cfn.metadata import AUTHENTICATION, INIT
from agent.cfn.sources import Source
from agent.cfn.values import NAMES, Unknown, is_known_text
from agent.config.loader import MOST_STEPS
from agent.config.plan import Plan, Step
from agent.config.problems import ConfigError, Position, Problem
from agent.config.reader import Map
from agent.config.settings import SECTIONS
from agent.redaction import SECRETS
from agent.steps.action import Action
from agent.steps.options import Invalid

# The sections of a config run in this order, however the template lists them.
ORDER = ("packages", "groups", "users", "sources", "files", "commands", "services")

# A service names what restarts it as (section, key), or as ("packages", manager, key).
Reference = tuple[str, ...]


class Translation(Checker):
    def __init__(self, metadata: Map) -> None:
        super().__init__()
        self._metadata = metadata
        self._init = self.mapping(metadata, INIT)
        self._steps: list[Step] = []

        self._credentials, warnings = read_credentials(metadata)
        self.problems += warnings

        is_complete = isinstance(metadata[INIT], Map) and TRANSFORM not in self._init
        self._sets = config_sets.ConfigSets(self._init, is_complete=is_complete)
        self.problems += self._sets.problems

        if not metadata[INIT]:
            self.complain(metadata.key_positions[INIT], f"{INIT} is empty: add a config, or remove it")

        # These two belong to the config that is being translated.
        self._step_prefix = ""
        self._triggers: dict[Reference, services.Trigger] = {}

    def check(self) -> list[Problem]:
        """Return the problems of every config, whether or not a set reaches it."""
        for name in names_in(self._init):
            if name != config_sets.KEY:
                self._add_config(name, step_prefix=name)
        return self.problems

    def plan(self, chosen: Sequence[str]) -> Plan:
        """Return the plan of the chosen sets. Errors are raised before anything runs; warnings stay in `problems`."""
        self._raise_errors()

        times_reached: Counter[str] = Counter()
        for name in self._sets.expand(chosen):
            times_reached[name] += 1
            count = times_reached[name]
            self._add_config(name, step_prefix=name if count == 1 else f"{name} ({count})")
            if len(self._steps) > MOST_STEPS:
                self.complain(self._init.position, f"a run may have {MOST_STEPS:,} steps at most")
                break
        self._raise_errors()

        sections: dict[str, Sequence[Step]] = dict.fromkeys(SECTIONS, ())
        sections["steps"] = self._steps
        return Plan({}, sections)

    def _raise_errors(self) -> None:
        self.problems = sorted(set(self.problems))
        errors = [problem for problem in self.problems if not problem.warning]
        if errors:
            raise ConfigError(errors)

    def _add_config(self, name: str, step_prefix: str) -> None:
        self._step_prefix = step_prefix
        self._triggers = {}

        config = self.mapping(self._init, name)
        self.known_keys(config, ORDER, "section")
        sections = {section: self.mapping(config, section) for section in ORDER}

        self._add_packages(sections["packages"])
        self._add_groups(sections["groups"])
        self._add_users(sections["users"])
        self._add_sources(sections["sources"])
        self._add_files(sections["files"])
        self._add_commands(sections["commands"])
        self._add_services(sections["services"], are_all_keys_known=_are_all_keys_known(config))

    def _add_step(self, name: str, position: Position, action: type[Action], options: Mapping[str, Any]) -> Step:
        step = Step(action, options, position, name=f"{self._step_prefix}/{name}")
        self._steps.append(step)
        return step

    def _add_entry(
        self, section_name: str, section: Map, key: str, action: type[Action], options: Mapping[str, Any]
    ) -> None:
        """Add the step of one entry, which a service may then name."""
        step = self._add_step(f"{section_name}/{key}", section.key_positions[key], action, options)
        self._triggers[section_name, key] = services.Trigger(step.name)

    def _add_packages(self, section: Map) -> None:
        self.known_keys(section, packages.MANAGERS, "package manager")
        for manager in packages.MANAGERS:
            listed = self.mapping(section, manager)
            wanted = self._read_packages(listed)
            if not wanted:
                continue
            if manager == "rpm":
                self._check_rpm_locations(listed, wanted)

            var = f"packages_{len(self._steps)}"
            options = {"package": manager, "wanted": wanted, "var": var}
            step = self._add_step(f"packages/{manager}", section.key_positions[manager], packages.Packages, options)
            for name in wanted:
                self._triggers["packages", manager, name] = services.Trigger(step.name, var, name)

    def _read_packages(self, listed: Map) -> packages.Wanted:
        wanted = {}
        for name in names_in(listed):
            self._check_name(listed, name)
            try:
                wanted[name] = NAMES.convert(listed[name])
            except Invalid:
                self.complain(listed.positions[name], f"{name}: must be a version, a list of versions, or []")
        return wanted

    def _check_rpm_locations(self, listed: Map, wanted: packages.Wanted) -> None:
        for name, locations in wanted.items():
            if isinstance(locations, Unknown):
                continue
            for location in locations:
                if _is_url(location) and not location.startswith("file://"):
                    self._check_url(location, listed.positions[name], f"{name}:")

    def _add_groups(self, section: Map) -> None:
        for name in sorted(names_in(section)):
            self._check_name(section, name)
            options = self.options(Group, section, name)
            self._add_entry("groups", section, name, Group, {"group": name, **options.written})

    def _add_users(self, section: Map) -> None:
        for name in sorted(names_in(section)):
            self._check_name(section, name)
            options = self.options(User, section, name)
            self._add_entry("users", section, name, User, {"user": name, **options.written})

    def _add_sources(self, section: Map) -> None:
        for directory in sorted(names_in(section)):
            self._add_entry("sources", section, directory, Source, self._read_source(section, directory))

    def _read_source(self, section: Map, directory: str) -> Mapping[str, Any]:
        source = section[directory]
        position = section.positions[directory]
        if not isinstance(source, str) or not source or "\0" in source + directory:
            self.complain(position, "a source must be the URL or the path of an archive")
            return {}

        credential = None
        if _is_url(source):
            self._check_url(source, position, "the source")
            if not url_problem(source):
                credential = choose_credential(self._credentials, source)
        return {"source": str(source), "directory": directory, "credential": credential}

    def _add_files(self, section: Map) -> None:
        for path in sorted(names_in(section)):
            self._add_entry("files", section, path, File, self._read_file(section, path))

    def _read_file(self, section: Map, path: str) -> Mapping[str, Any]:
        if not path.startswith("/") or "\0" in path or not path.strip("/."):
            self.complain(section.key_positions[path], f'"{path}" must be the absolute path of a file')

        options = self.options(File, section, path)
        source = options.converted.get("source", "")
        authentication = options.converted.get("authentication", "")
        encoding = options.converted.get("encoding", "")

        credential = None
        if is_known_text(source) and not url_problem(source):
            SECRETS.add_url(source)
            credential = choose_credential(self._credentials, source, authentication)

        if is_known_text(encoding) and encoding not in ("plain", "base64"):
            message = f'the encoding "{encoding}" is ignored: only "base64" is decoded'
            self.complain(section[path].positions["encoding"], message, warning=True)
        if is_known_text(authentication):
            self._check_authentication(authentication, credential, source, section[path].positions["authentication"])

        return {**options.written, "file": path, "credential": credential}

    def _add_commands(self, section: Map) -> None:
        for name in sorted(names_in(section)):
            options = self.options(Command, section, name)
            self._add_entry("commands", section, name, Command, options.written)

    def _add_services(self, section: Map, *, are_all_keys_known: bool) -> None:
        for manager in self.known_keys(section, services.MANAGERS, "service manager"):
            listed = self.mapping(section, manager)
            for name in names_in(listed):
                options = self._read_service(listed, name, are_all_keys_known)
                options["manager"] = manager
                self._add_step(f"services/{manager}/{name}", listed.key_positions[name], services.Service, options)

    def _read_service(self, listed: Map, name: str, are_all_keys_known: bool) -> dict[str, Any]:
        self._check_name(listed, name)
        options = self.options(services.Service, listed, name)

        triggers = []
        for reference in _references(options.converted):
            if reference in self._triggers:
                triggers.append(self._triggers[reference])
            elif are_all_keys_known:
                section_name = reference[0]
                key = reference[-1]
                message = f'"{key}" never restarts {name}: it is not among the {section_name} of this config'
                self.complain(listed[name].key_positions[section_name], message, warning=True)
        return {**options.written, "service": name, "triggers": triggers}

    def _check_name(self, section: Map, name: str) -> None:
        if not name or name.startswith("-") or not name.isprintable():
            self.complain(section.key_positions[name], f'"{name}" must be a name on one line, with no "-" first')

    def _check_url(self, url: str, position: Position, subject: str) -> None:
        SECRETS.add_url(url)
        problem = url_problem(url)
        if problem:
            self.complain(position, f"{subject} {problem}")

    def _check_authentication(self, name: str, chosen: Credential | None, source: str, position: Position) -> None:
        entries = self._metadata.get(AUTHENTICATION, {})
        if isinstance(entries, dict) and name not in entries and TRANSFORM not in entries:
            message = f'{AUTHENTICATION} has no entry "{name}", so the bucket or the host decides'
            self.complain(position, message, warning=True)
        elif chosen and chosen.signer and not s3_object(source):
            self.complain(position, "this is not one of S3's hosts, so the download is anonymous", warning=True)


def _is_url(location: str) -> bool:
    return is_known_text(location) and "://" in location


def _references(service: Mapping[str, Any]) -> Iterator[Reference]:
    """Yield what a service names as reasons to restart."""
    for section in services.TRIGGERS:
        for key in _known_names(service.get(section, ())):
            yield (section, key)

    keys_by_manager = service.get("packages")
    if isinstance(keys_by_manager, dict):
        for manager, keys in keys_by_manager.items():
            for key in _known_names(keys):
                yield ("packages", manager, key)


def _known_names(names: Sequence[str]) -> list[str]:
    if isinstance(names, Unknown):
        return []
    return [name for name in names if not isinstance(name, Unknown)]


def _are_all_keys_known(config: Map) -> bool:
    """Tell whether no intrinsic function could add an entry to any section of the config."""
    containers = [config, *config.values()]
    if isinstance(config.get("packages"), dict):
        containers += config["packages"].values()

    for container in containers:
        if isinstance(container, Unknown):
            return False
        if isinstance(container, dict) and TRANSFORM in container:
            return False
    return True
