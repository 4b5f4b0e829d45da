"""Turns userdata into a launch, and keeps count of what a rehearsal cannot play.

"The line" is the userdata's call of `bootstrap-agent run --after-cloud-init`.
"""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path

from agent.aws.s3_names import Location
from agent.config.sources import is_remote
from agent.errors import AgentError
from agent.host.durable import write_file
from agent.host.layout import Layout
from agent.tools.preflight.calls import LINE_FLAG, Call, Parse, mutual_waits, wrong_flags
from agent.tools.preflight.checks import DEFAULT_CONFIG, Preflight
from agent.tools.preflight.placeholders import UNKNOWN
from agent.tools.preflight.programs import AGENT
from agent.tools.preflight.written import written_file, written_paths
from agent.tools.rehearsal.cloud_init import PLAYED_KEYS, PlayedCloudInit
from agent.tools.rehearsal.launch import Launch
from agent.tools.rehearsal.settings import STAND_IN, Rehearsal
from agent.userdata.cloud_config import valid_cloud_configs
from agent.userdata.parts import INCLUDE, INCLUDE_ONCE, TEMPLATE

_MERGE_KEYS = ("merge_how", "merge_type")


class RehearsedUserdata:
    def __init__(self, preflight: Preflight, parse: Parse, *, fails: bool, is_strict: bool) -> None:
        """Raises if no launch would begin, or none could end."""
        self._preflight = preflight
        self._file = preflight.userdata.name
        self._parse = parse
        self._is_strict = is_strict
        self._cloud_init = PlayedCloudInit(preflight, fails=fails)
        self._lines = self._lines_to_play()
        self._not_played = list(self._never_played())

    def launch(self, layout: Layout, added: Sequence[str]) -> Launch:
        """`added` are the user's own arguments for `run`. They come last, and so override the line's."""
        calls = []
        for line in self._lines:
            if self._has_wrong_flags(line):
                # `run` fails the launch for that, as it would at a boot.
                arguments = [_with_stand_ins(word) for word in line.arguments[1:]]
            else:
                arguments = self._arguments(line, layout, added)
            calls.append([*arguments, *added])
        without_repeats = list(dict.fromkeys(self._not_played))
        return Launch(calls, cloud_init=self._cloud_init, not_played=without_repeats)

    def _has_wrong_flags(self, line: Call) -> bool:
        return any(wrong_flags(line, self._parse))

    def _lines_to_play(self) -> list[Call]:
        calls = [call for call in self._preflight.calls if call.program in self._cloud_init.started_programs]
        lines = [call for call in calls if call.is_line]
        if not lines:
            message = f"cloud-init would never run `{AGENT} run {LINE_FLAG}` from {self._file}, so no one would be told"
            raise AgentError("config_invalid", message, "put that line in a script that runs")
        if any(not problem.warning for problem in mutual_waits(calls)):
            message = f"the calls of {AGENT} in {self._file} conflict, so there is no launch to rehearse"
            raise AgentError("config_invalid", message, "keep only the line")
        certain_lines = [line for line in lines if line.is_certain]
        return certain_lines or lines[:1]

    def _never_played(self) -> Iterator[str]:
        parts = self._preflight.parts
        names = ", ".join(program.name for program in self._cloud_init.started_programs)
        yield f"the commands of {names}: none was run, so their exit codes are assumed"
        for call in self._preflight.calls:
            if call not in self._lines:
                yield f"the call of {AGENT} at {call.position}"
            elif not call.is_certain:
                yield f"the condition around the line at {call.position}: it is taken to hold"

        keys: set[str] = set()
        for _, config in valid_cloud_configs(parts):
            keys.update(config)
        other_keys = sorted(keys.difference(PLAYED_KEYS, _MERGE_KEYS))
        if other_keys:
            yield f"what the cloud-config does to the host: {', '.join(other_keys)}"
        for part in self._preflight.userdata.parts:
            if part.type in (INCLUDE, INCLUDE_ONCE):
                yield f"what {part.name} includes"
            elif part.type == TEMPLATE:
                yield f"the Jinja of {part.name}: it was not rendered"
        yield "the host's units, any --ready, and what the userdata does at a later boot"

    def _arguments(self, line: Call, layout: Layout, added: Sequence[str]) -> list[str]:
        """Return the line's flags, and a config that can be read on this machine."""
        words = self._known_words(line)
        options = self._parse(["run", *words])
        flags = _without_last(words, options.config)
        if options.init or self._parse(["run", *added]).config:
            return flags
        if _is_unsupplied(options.config, layout):
            supply = f"--object {options.config.partition('#sha256=')[0]}=FILE"
            self._cannot_play(f"the config of the line at {line.position}: supply it with {supply}")
            return flags
        if is_remote(options.config):
            return words
        is_named_by_another = any(self._names_a_config(other) for other in self._lines if other is not line)
        if is_named_by_another and not options.config:
            return flags
        folder = layout.root / "userdata"
        folder.mkdir(mode=0o700, exist_ok=True)
        return [*flags, *self._local_config(line, options.config, folder)]

    def _names_a_config(self, line: Call) -> bool:
        if self._has_wrong_flags(line):
            return False
        options = self._parse(["run", *self._known_words(line)])
        return bool(options.config)

    def _local_config(self, line: Call, named: str, folder: Path) -> list[str]:
        """A path on the instance is never looked for on this machine."""
        parts = self._preflight.parts
        if line.program.is_config:
            return [_save(folder, line.program.name, line.program.source.text)]
        path = named.partition("#sha256=")[0] or DEFAULT_CONFIG
        source = written_file(self._file, parts, path)
        if source is None:
            self._cannot_play_config(line, named)
            return []
        saved = _save(folder, path, source.text)
        self._save_written_files(folder)
        return [saved]

    def _save_written_files(self, folder: Path) -> None:
        """The config may include these files. One that cannot be saved is missed only if it does."""
        parts = self._preflight.parts
        for path in written_paths(parts):
            source = written_file(self._file, parts, path)
            if source:
                with contextlib.suppress(OSError, ValueError):
                    _save(folder, path, source.text)

    def _cannot_play_config(self, line: Call, named: str) -> None:
        advice = "to rehearse it, name a copy after --"
        if named:
            self._cannot_play(
                f"the config {named} of the line at {line.position}, which is not in write_files: {advice}"
            )
        else:
            self._not_played.append(f"any {DEFAULT_CONFIG} that the image has or a script writes: {advice}")

    def _known_words(self, line: Call) -> list[str]:
        """A stand-in takes the place of a flag's value where that flag allows it. Other unknown words are left out."""
        words: list[str] = []
        for word in line.arguments[1:]:
            if UNKNOWN not in word:
                words.append(word)
                continue
            flag = []
            if words and self._awaits_value(words[-1]):
                flag.append(words.pop())
            words += self._in_place_of(flag, word, line)
        return words

    def _in_place_of(self, flag: list[str], word: str, line: Call) -> list[str]:
        """Return what is played for a word that only a boot knows, and for the flag before it if that takes it."""
        filled = [*flag, _with_stand_ins(word)]
        shown = " ".join([*flag, word]).replace(UNKNOWN, "...")
        what = f"`{shown}` of the line at {line.position}, which only a boot knows"
        if filled[0].startswith("--") and self._is_valid(filled):
            self._cannot_play(f"{what}: it became {filled[-1]}")
            return filled
        self._cannot_play(f"{what}: it was left out")
        return []

    def _awaits_value(self, word: str) -> bool:
        return word.startswith("--") and "=" not in word and not self._is_valid([word])

    def _is_valid(self, words: Sequence[str]) -> bool:
        try:
            self._parse(["run", *words])
        except AgentError:
            return False
        return True

    def _cannot_play(self, what: str) -> None:
        if self._is_strict:
            raise AgentError("input_unknown", f"a rehearsal cannot play {what}", "supply that, or leave out --strict")
        self._not_played.append(what)


def _is_unsupplied(source: str, layout: Layout) -> bool:
    """A bucket that was supplied is taken as complete, so a wrong key in it fails the launch."""
    return source.startswith("s3://") and Location.parse(source).bucket not in Rehearsal.of(layout).buckets


def _with_stand_ins(word: str) -> str:
    return word.replace(UNKNOWN, STAND_IN)


def _without_last(words: Sequence[str], unwanted: str) -> list[str]:
    kept = list(reversed(words))
    if unwanted:
        kept.remove(unwanted)
    return list(reversed(kept))


def _save(folder: Path, path_on_instance: str, text: str) -> str:
    """No `..` can lead out of the folder, as the path is first made absolute."""
    path = folder / posixpath.normpath(f"/{path_on_instance}").lstrip("/")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, text.encode("utf-8", "surrogateescape"), 0o600, sync=False)
    return str(path)
