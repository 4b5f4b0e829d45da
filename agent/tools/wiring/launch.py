"""What the userdata's call of `run` asks for, with its config as far as that can be read offline.

A symbol stands for a value that only a deployment knows. UNKNOWN is the mark on a word whose value cannot be told,
such as a shell variable. The parser of `run` lets a marked value pass unconverted, so symbols are marked for it too.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import Callable, NamedTuple

from agent.aws.connection import Aws
from agent.config.loader import NO_CONFIG, Document
from agent.config.problems import Position
from agent.config.scope import Scope
from agent.config.sources import is_remote, read_document
from agent.config.text import decode
from agent.deadline import Deadline
from agent.engine.preparation import listening_of
from agent.errors import AgentError
from agent.inputs.configs import Config, read_config
from agent.inputs.names import Names
from agent.promise.bounds import DEFAULT_DEADLINE
from agent.state.request import Listening
from agent.steps.options import DURATION
from agent.tools.preflight.calls import LINE_FLAG, Call, Parse
from agent.tools.preflight.checks import DEFAULT_CONFIG
from agent.tools.preflight.placeholders import UNKNOWN
from agent.tools.preflight.written import written_file
from agent.tools.wiring.findings import Findings
from agent.tools.wiring.symbols import ACCOUNT, PARTITION, REGION, SYMBOL, is_known
from agent.tools.wiring.userdata import NAME, TemplateUserdata

_FACTS = {"instance.partition": PARTITION, "instance.region": REGION, "instance.account": ACCOUNT}
_LISTENER_SETTINGS = ("signals", "on_failure", "evidence")
_INCLUDE_SECONDS = 5
_MARKED_SYMBOL = re.compile(f"({SYMBOL.pattern}){UNKNOWN}")


class Given(NamedTuple):
    """What the command line brings to the check of a template."""

    parse: Parse
    # This returns what `run` would make of its arguments, even of bad ones.
    salvage: Callable[[list[str]], argparse.Namespace]
    vars: Mapping[str, str]
    config: Document | None  # This stands in for a config that the template does not hold.


class Launch:
    """With no call, it is the launch that an image made with `install --after-cloud-init` begins."""

    def __init__(self, userdata: TemplateUserdata, call: Call | None, given: Given, findings: Findings) -> None:
        self.userdata = userdata
        self._call = call
        self._given = given
        self._findings = findings

        self.options = self._options_of(call.arguments[1:] if call else [LINE_FLAG])
        self.source: str = _without_marks(self.options.config)

        # Names that read no values never call AWS.
        scope = Scope(Aws(None, on_instance=False), self._variables(), Deadline())
        self.names = Names(scope, _FACTS, reads_values=False)
        config = self._read_config()
        self.config = config or read_config("", self.names, lambda _: NO_CONFIG)
        self.is_config_known = config is not None
        self.listening = self._declared_listeners().under(self._flags())

    @property
    def is_report_only(self) -> bool:
        """A call of `install` sets the flag for the `run` that follows it."""
        calls = self.userdata.preflight.calls
        is_installed = any(call.arguments[0] == "install" and "--report-only" in call.arguments for call in calls)
        return is_installed or bool(self.options.report_only)

    @property
    def has_own_signal(self) -> bool:
        return self.userdata.mentions("cfn-signal", "signal-resource")

    def position_of(self, flag: str = "") -> Position:
        if not self._call:
            return self.userdata.position
        return self.userdata.position_of(self._call, flag)

    def deadline(self) -> float | None:
        """Return None if a flag or the config sets one whose value cannot be told."""
        flag = self.options.deadline
        if isinstance(flag, str):  # The parser left it unconverted.
            return None
        return flag or self.duration_setting("deadline", DEFAULT_DEADLINE)

    def duration_setting(self, key: str, default: float) -> float | None:
        written = self.config.plan.settings.get(key, str(default))
        try:
            return float(DURATION.convert(self.names.value_of(written)))
        except (AgentError, ValueError):
            return None

    def _options_of(self, arguments: Sequence[str]) -> argparse.Namespace:
        marked = [SYMBOL.sub(rf"\g<0>{UNKNOWN}", word) for word in arguments]
        try:
            options = self._given.parse(["run", *marked])
            unread_words = [options.config] if _is_wholly_unknown(options.config) else []
        except AgentError:
            options = self._given.salvage(marked)
            unread_words = _possible_flags(marked)

        for word in unread_words:
            self._findings.is_sure = False
            message = f"any flags in {_without_marks(word)}, which has no value here: write them out in the call"
            self._findings.not_checked(self.position_of(), message)
        return options

    def _variables(self) -> dict[str, str]:
        variables = dict(self._given.vars)
        for assignment in self.options.var:
            # The parser splits an assignment into its name and value, unless it is marked.
            text = assignment if isinstance(assignment, str) else "=".join(assignment)
            name, _, value = _without_marks(text).partition("=")
            variables[name] = value
        return variables

    def _flags(self) -> Listening:
        options = self.options
        return Listening(
            stack=_without_marks(options.stack),
            resource=_without_marks(options.resource),
            wait_handle=_without_marks(options.wait_handle),
            hooks=tuple(_without_marks(pattern) for pattern in options.lifecycle_hook),
            on_failure=_without_marks(options.on_failure or ""),
            evidence=_without_marks(options.evidence),
        )

    def _declared_listeners(self) -> Listening:
        settings = self.config.plan.settings
        try:
            return listening_of({key: settings[key] for key in _LISTENER_SETTINGS if key in settings}, self.names)
        except AgentError as error:
            self.is_config_known = False
            self._findings.not_checked(self.position_of(), f"the listeners that the config declares: {error.message}")
            return Listening()

    def _read_config(self) -> Config | None:
        path = self.source or DEFAULT_CONFIG
        try:
            document = self._config_document(path)
            if document:
                return self._with_includes(document)
            why = "it is not in the template: give a copy with --config FILE"
        except AgentError:
            why = "it has an error, a value that is not known here, or an include that is not read offline"

        is_userdata = self._call and self._call.program.is_config
        name = "this config" if is_userdata else f"the config {path}"
        self._findings.not_checked(self.position_of(), f"the deadline, listeners and permissions of {name}, as {why}")
        return None

    def _config_document(self, path: str) -> Document | None:
        if self.options.init:
            return NO_CONFIG
        if self._call and self._call.program.is_config:
            return _document(self._call.program.source.text)
        written = written_file(NAME, self.userdata.preflight.parts, path)
        if written:
            return _document(written.text)
        if self._given.config:
            return self._given.config

        is_line_alone = self.options.after_cloud_init and not self.source
        if is_line_alone and not self.userdata.mentions(DEFAULT_CONFIG):
            return NO_CONFIG
        return None

    def _with_includes(self, document: Document) -> Config:
        def read(source: str) -> Document:
            if source == document.source:
                return document
            # The includes of a config in the userdata are on the instance.
            if is_remote(source) or document is not self._given.config:
                raise AgentError("config_missing", f"{source} is not read offline")
            return read_document(source, None, Deadline(_INCLUDE_SECONDS))

        return read_config(document.source, self.names, read)


def launching_calls(userdata: TemplateUserdata) -> list[Call]:
    runs = [call for call in userdata.preflight.calls if call.arguments[0] == "run"]
    return [call for call in runs if "--again" not in call.arguments and not call.asks_for_help]


def _document(text: str) -> Document:
    return Document(NAME, decode(text.encode("utf-8", "surrogateescape"), NAME))


def _possible_flags(words: list[str]) -> list[str]:
    """Return the words that may turn out to be any flags, once their values are known."""
    found = []
    for previous, word in zip(["", *words], words):
        may_be_value = previous.startswith("-")
        if _is_wholly_unknown(word) and not may_be_value:
            found.append(word)

    for word in words:
        name, _, _ = word.partition("=")
        if name.startswith("-") and UNKNOWN in name:
            found.append(word)
    return found


def _is_wholly_unknown(word: str) -> bool:
    known_part = SYMBOL.sub("", word).replace(UNKNOWN, "")
    return not is_known(word) and not known_part


def _without_marks(value: str) -> str:
    """Take the mark off each symbol. What is still marked then is a shell variable."""
    return _MARKED_SYMBOL.sub(r"\1", value)
