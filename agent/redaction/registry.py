"""The values that a process knows to be secrets, and those that it only masks."""

from __future__ import annotations

import contextlib
import json
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import unquote, urlsplit

from agent.redaction import names
from agent.redaction.forms import SHORTEST_PIECE, encode, forms_of, texts_in
from agent.redaction.stream import LONGEST_LINE, MaskedStream

# Each value that a shell printed slows all masking a little, and a loop can print any number of them.
MOST_PRINTED = 100
_ORDINARY_WORD = re.compile(rb"[A-Za-z][a-z]{0,14}|[0-9]{1,8}")


class Secrets:
    """What is added is a secret: it is masked, and `is_in` finds it. What is hidden is a guess, and is only masked."""

    def __init__(self) -> None:
        # This is replaced and never changed, so that other threads can read it without a lock.
        self.known: tuple[bytes, ...] = ()
        # This says whether every secret that the instance's runs have used is known. It is None until that is asked.
        self.is_complete: bool | None = None
        # This is set when a step could print a secret that an earlier process had, and this one lacks.
        self.withholds_output = False

        self._added: dict[bytes, None] = {}
        self._hidden: dict[bytes, None] = {}
        self._printed: dict[bytes, list[bytes]] = {}
        self._lock = threading.Lock()

    def add(self, secret: str, *, with_lines: bool = True) -> None:
        self._register(self._added, forms_of(secret, with_lines=with_lines))

    def add_pieces(self, value: object) -> None:
        """Add the texts in something that was made from a secret."""
        self._register(self._added, _forms_in(value))

    def add_value(self, value: object) -> None:
        """Add a capture, which need not be text."""
        if isinstance(value, str):
            self.add(value)
        else:
            self.add_pieces(value)

    def add_document(self, text: str) -> None:
        """Add a secret that may be JSON, whose fields a script could print one by one."""
        self.add(text)
        with contextlib.suppress(ValueError, RecursionError):
            self.add_pieces(json.loads(text))

    def add_documents(self, value: object) -> None:
        """Add each text in a reply from AWS, as a secret that may be JSON."""
        for text in texts_in(value):
            self.add_document(text)

    def add_url(self, url: str) -> None:
        with contextlib.suppress(ValueError):
            parts = urlsplit(url)
            self.add_pieces([parts.password, unquote(parts.password or "")])
            if names.SIGNED_QUERY.search(encode(url)):
                self.add(parts.query)

    def is_in(self, value: object) -> bool:
        """Return whether a value that no expression made, such as a command's output, holds a secret."""
        texts = [value] if isinstance(value, str) else texts_in(value)
        for text in texts:
            data = encode(text)
            if names.SIGNED_QUERY.search(data):
                return True
            if any(_occurs_in(form, data) for form in tuple(self._added)):
                return True
        return False

    def hide(self, values: Iterable[str]) -> None:
        self._register(self._hidden, _forms_in(list(values)))

    def hide_named(self, data: object) -> None:
        """Mask what is called a secret in a script, an environment or any nested data."""
        self.hide(named_secrets(data))

    def hide_traced(self, log: bytes) -> None:
        """Mask the secrets that a whole log traces. Its end, which is shown, may use one long after it was assigned."""
        self.hide_printed([found.value for found in names.in_output(b"\n" + log)])

    def hide_printed(self, values: Sequence[bytes]) -> None:
        """Mask values that a shell printed. Once there are too many, the first ones and the latest are kept."""
        new = [value for value in dict.fromkeys(values) if value not in self._printed]
        new = [value for value in new if SHORTEST_PIECE <= len(value) <= LONGEST_LINE]
        if not new:
            return
        if len(new) > MOST_PRINTED:
            new = [*new[:MOST_PRINTED], new[-1]]

        with self._lock:
            for value in new:
                if len(self._printed) >= MOST_PRINTED:
                    self._printed.popitem()
                self._printed[value] = _forms_of_printed(value)
            self._publish()

    def mask(self, text: str) -> str:
        return MaskedStream(self).feed(encode(text), last=True).decode("utf-8", "replace")

    def mask_again(self, masked: bytes) -> bytes:
        """Mask the secrets that were added since. This makes no guesses, as on a long log they would take long."""
        for form in sorted(self._added, key=len, reverse=True):
            masked = masked.replace(form, names.MASK)
        return masked

    def _register(self, forms: dict[bytes, None], more: Iterable[bytes]) -> None:
        new = {form: None for form in more if form not in forms}
        if new:
            with self._lock:
                forms.update(new)
                self._publish()

    def _publish(self) -> None:
        known = [*self._added, *self._hidden]
        for forms in self._printed.values():
            known += forms
        self.known = tuple(dict.fromkeys(known))


def _forms_in(value: object) -> Iterator[bytes]:
    for text in texts_in(value):
        yield from forms_of(text)


def _forms_of_printed(value: bytes) -> list[bytes]:
    """The value may be a document, such as JSON, that names secrets of its own."""
    text = value.decode("utf-8", "replace")
    forms = forms_of(text)
    for secret in named_secrets(text):
        forms += forms_of(secret)
    return forms


def named_secrets(data: object) -> Iterator[str]:
    """Yield the values in nested data whose key says that they are secret, and those that its texts write out."""
    if isinstance(data, dict):
        for key, value in data.items():
            if isinstance(value, str) and names.is_secret_name(str(key)) and names.may_be_secret(encode(value)):
                yield from texts_in(value)
            yield from named_secrets(value)
    elif isinstance(data, (list, tuple)):
        for before, item in zip(["", *data], data):
            is_after_flag = isinstance(before, str) and before.startswith("-") and not str(item).startswith("-")
            if is_after_flag:
                yield from named_secrets({before: item})
            else:
                yield from named_secrets(item)
    elif isinstance(data, str):
        for found in names.in_script(encode(data)):
            value = found.value.decode("utf-8", "replace")
            yield from texts_in([value, unquote(value)])


def _occurs_in(form: bytes, text: bytes) -> bool:
    """A secret's field may be an ordinary word, such as postgres. In a longer name or a path, that is chance."""
    if form not in text:
        return False
    if len(form) >= SHORTEST_PIECE and not _ORDINARY_WORD.fullmatch(form):
        return True
    return bool(re.search(rb"(?<![\w/.-])%b(?![\w/.-])" % re.escape(form), text))
