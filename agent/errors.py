"""The errors that a user can act on. Any other exception is a bug in the agent."""

from __future__ import annotations

import difflib
import errno

_SHORTAGE_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ENOBUFS)
_HINTS_BY_ERRNO: dict[int | None, str] = {
    errno.ENOSPC: "free some space, or give the instance a larger volume",
    errno.EROFS: "the filesystem is read-only: look in dmesg for the cause",
    errno.EACCES: "run as root, or use a path that this user may write",
    errno.EPERM: "run as root",
}
_TYPO_SIMILARITY = 0.7


class AgentError(Exception):
    """What happened, what to do about it, and a stable code for scripts."""

    def __init__(self, code: str, message: str, hint: str = "", *, answer: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.hint = hint
        self.answer = answer  # This is the server's own name for the error, such as NoSuchKey.


class Transient(AgentError):
    """The same request may work later."""


class Throttled(Transient):
    """The request was turned away, so it is known to have had no effect."""


class Denied(AgentError):
    """The request was refused for lack of a permission or of credentials."""


class Missing(AgentError):
    """The thing asked for does not exist."""


class Stopped(AgentError):
    """Time ran out, or the work was called off."""


class Replaced(Exception):
    """The launch was only awaiting cloud-init, and another `run` is taking its place."""


def is_resource_shortage(error: BaseException | None) -> bool:
    """Return whether this process lacked memory, a file descriptor or a process.

    Such an error says nothing about the file or the service that was being read.
    """
    while error:
        if isinstance(error, MemoryError):
            return True
        if isinstance(error, OSError) and error.errno in _SHORTAGE_ERRNOS:
            return True
        error = error.__cause__ or error.__context__
    return False


def explain(error: BaseException, code: str) -> AgentError:
    """Turn any exception into an AgentError. `code` is for those that the operating system raised."""
    if isinstance(error, AgentError):
        return error
    if isinstance(error, OSError):
        return _explain_os_error(error, code)

    lacks_thread = isinstance(error, RuntimeError) and "start new thread" in str(error)
    if lacks_thread or isinstance(error, MemoryError):
        return AgentError(code, "the machine is out of memory or of processes", "find what uses them up")

    return AgentError(
        "internal_error",
        f"{type(error).__name__}: {error}",
        "this is a bug in bootstrap-agent: please report it, with the traceback from agent.jsonl",
    )


def _explain_os_error(error: OSError, code: str) -> AgentError:
    message = error.strerror or str(error)
    path = error.filename2 or error.filename
    if isinstance(path, str):
        message = f"{path}: {message}"
    return AgentError(code, message, _HINTS_BY_ERRNO.get(error.errno, ""))


def suggestion(word: str, choices: list[str]) -> str:
    """Return 'did you mean "x"?' for a likely typo, and otherwise nothing."""
    matches = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=_TYPO_SIMILARITY)
    if not matches:
        return ""
    return f'did you mean "{matches[0]}"?'
