"""Gathers all that can be said against userdata before a launch."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence

from agent.config.loader import Document
from agent.config.problems import Position, Problem
from agent.errors import AgentError
from agent.host.layout import Layout
from agent.tools.preflight.calls import Call, Parse, calls_in, mutual_waits, wrong_flags
from agent.tools.preflight.command_lists import misplaced_lines, modules_left_out, wrong_items
from agent.tools.preflight.configs import problems_of_source
from agent.tools.preflight.forms import Userdata
from agent.tools.preflight.hidden_errors import hidden_errors
from agent.tools.preflight.places import Excerpt, position_in_part
from agent.tools.preflight.programs import BOOTHOOKS, COMMAND_LISTS, Program, programs_of
from agent.tools.preflight.templates import readable_parts
from agent.tools.preflight.written import written_file
from agent.userdata.cloud_config import lost_lists
from agent.userdata.findings import Finding
from agent.userdata.parts import INCLUDE, INCLUDE_ONCE, SCRIPT, UserdataPart
from agent.userdata.unrun import unrun_parts

DEFAULT_CONFIG = str(Layout("").default_config)


class Preflight:
    def __init__(self, userdata: Userdata, parse: Parse) -> None:
        self.userdata = userdata
        self._file = userdata.name
        self._parse = parse
        self.parts, self._unreadable = readable_parts(self._file, userdata.parts)
        self.programs = programs_of(self._file, self.parts)
        if userdata.script and not self.programs:
            # cloud-init does not recognise it, but `run SCRIPT` does.
            script = UserdataPart("part-001", SCRIPT, userdata.script.encode("utf-8", "surrogateescape"), line=1)
            self.programs = programs_of(self._file, [script])
        self.calls = [call for program in self.programs for call in calls_in(program)]

    def problems(self, given_vars: Collection[str] = ()) -> list[Problem]:
        problems = [
            *self._unrun(),
            *_wrong_first_lines(self.programs),
            *(self._problem_of(finding) for finding in lost_lists(self.parts)),
            *self._includes(),
            *mutual_waits(self.calls),
        ]
        for call in self.calls:
            problems += wrong_flags(call, self._parse)
            problems += self._config_problems(call, given_vars)
            problems += self._report_with_no_evidence(call)

        # With --ready, a failure that a script hides is still caught, so there is no need to warn of it.
        has_proof = any(_has_ready_flag(call) for call in self.calls)
        for program in self.programs:
            if program.source.text.lstrip().startswith("#!") and not program.is_config:
                problems += problems_of_source(program.name, program.source)
            if not has_proof:
                problems += hidden_errors(program, self.calls)
        return sorted(set(problems))

    def _unrun(self) -> list[Problem]:
        """Return a problem for each thing that cloud-init will not run."""
        has_line = any(call.is_line for call in self.calls)
        problems = [
            *self._unreadable,
            *(self._problem_of(finding) for finding in unrun_parts(self.parts)),
            *_scripts_without_interpreter(self.programs),
            *misplaced_lines(self._file, self.parts, has_kept_line=has_line),
        ]
        for key in COMMAND_LISTS:
            problems += wrong_items(self._file, self.parts, key)
        for program in self.programs:
            problems += modules_left_out(self._file, self.parts, program)
        if self.userdata.script and not self.calls:
            remark = "; `run SCRIPT` takes it as it is"
            return [Problem(problem.position, problem.message + remark, warning=True) for problem in problems]
        return problems

    def _problem_of(self, finding: Finding) -> Problem:
        return Problem(Position(self._file, finding.line), finding.text, warning=not finding.is_failure)

    def _includes(self) -> Iterator[Problem]:
        for part in self.parts:
            if part.type in (INCLUDE, INCLUDE_ONCE):
                message = "what this includes is not read offline: validate it on its own"
                yield Problem(position_in_part(self._file, part), message, warning=True)

    def _report_with_no_evidence(self, call: Call) -> Iterator[Problem]:
        if call.arguments[0] != "run" or "--report-only" not in call.arguments or call.asks_for_help:
            return
        try:
            options = self._parse(call.arguments)
        except AgentError:
            return  # `wrong_flags` reports that.

        may_have_config = options.config or written_file(self._file, self.parts, DEFAULT_CONFIG)
        if not options.evidence and not may_have_config:
            message = "unless the image names a bucket, `fleet` will not see these reports: add --evidence s3://BUCKET/"
            yield Problem(call.position, message, warning=True)

    def _config_problems(self, call: Call, given_vars: Collection[str]) -> list[Problem]:
        """Return the problems of the config that a `run` takes, if the userdata holds that config."""
        if call.arguments[0] != "run" or call.asks_for_help:
            return []
        with contextlib.suppress(AgentError):
            options = self._parse(call.arguments)
            path = options.config or DEFAULT_CONFIG
            if call.program.is_config:
                source: Excerpt | None = call.program.source
            else:
                source = written_file(self._file, self.parts, path)
            if source and not options.init:
                own_vars = [_name_of_var(given) for given in options.var]
                return list(problems_of_source(path, source, [*given_vars, *own_vars]))
        return []


def first_line_problems(config: Document, parse: Parse) -> list[Problem]:
    """A config whose #! line names the agent can be the userdata itself."""
    part = UserdataPart("part-001", SCRIPT, config.text.encode("utf-8", "surrogateescape"), line=1)
    problems: list[Problem] = []
    for program in programs_of(config.name, [part]):
        if program.is_config:
            problems += _wrong_first_lines([program])
            for call in calls_in(program):
                problems += wrong_flags(call, parse)
    return problems


def _has_ready_flag(call: Call) -> bool:
    return any(word == "--ready" or word.startswith("--ready=") for word in call.arguments)


def _name_of_var(given: str | tuple[str, str]) -> str:
    """The parser leaves a --var as text when a part of it is unknown."""
    if isinstance(given, tuple):
        return given[0]
    return given.partition("=")[0]


def _wrong_first_lines(programs: Sequence[Program]) -> Iterator[Problem]:
    for program in programs:
        if program.first_line_fault:
            yield Problem(program.source.position(), f"this cannot start, as {program.first_line_fault}")


def _scripts_without_interpreter(programs: Sequence[Program]) -> Iterator[Problem]:
    """cloud-init hands each file to the kernel, which wants #! in the first two bytes."""
    for program in programs:
        text = program.source.text
        if text.startswith("#!"):
            continue
        position = program.source.position()
        if program.begins_with_placeholder:
            yield Problem(position, f"cloud-init can execute {program.name} only if this begins with #!", warning=True)
        elif text.lstrip("\ufeff \t\r\n").startswith("#!"):
            what = "a byte-order mark comes" if text.startswith("\ufeff") else "blanks come"
            yield Problem(position, f"cloud-init cannot execute {program.name}, as {what} before its #!: put #! first")
        elif program.module == BOOTHOOKS:
            # AWS's own examples have this form.
            message = "this boothook has no #! line, so it fails except on Amazon Linux 2: begin it with #!/bin/bash"
            yield Problem(position, message, warning=True)
        else:
            message = f"cloud-init cannot execute {program.name}, as it has no #! line: begin it with #!/bin/bash"
            yield Problem(position, message)
