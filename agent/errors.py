"""The errors that a user can act on. Any other exception is a bug in the agent."""

from __future__ import annotations

import errno


class AgentError(Exception):
    """What happened, what to do about it, and a stable code for scripts."""

    def __init__(self, code: str, message: str, hint: str = "", *, answer: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.hint = hint
        self.answer = answer  # the other side's own name for the error, such as NoSuchKey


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


def is_our_trouble(error: BaseException | None) -> bool:
    """Whether this process lacked memory, a file descriptor or a process. That says nothing of what it looked at."""
    shortages = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ENOBUFS)
    while error:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in shortages):
            return True
        error = error.__cause__ or error.__context__
    return False


class Relieved(Exception):
    """The launch was only awaiting cloud-init, and another `run` is taking its place."""


def explain(error: BaseException, code: str) -> AgentError:
    """Any exception as an AgentError. `code` is for those that the operating system raised."""
    if isinstance(error, AgentError):
        return error
    if isinstance(error, OSError):
        path = error.filename2 or error.filename
        subject = f"{path}: " if isinstance(path, str) else ""
        return AgentError(code, f"{subject}{error.strerror or error}", _os_hint(error))
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "start new thread" in str(error)):
        return AgentError(code, "the machine is out of memory or of processes", "find what uses them up")
    return AgentError(
        "internal_error",
        f"{type(error).__name__}: {error}",
        "this is a bug in bootstrap-agent: please report it, with the traceback from agent.jsonl",
    )


def _os_hint(error: OSError) -> str:
    return {
        errno.ENOSPC: "free some space, or give the instance a larger volume",
        errno.EROFS: "the filesystem is read-only: look in dmesg for the cause",
        errno.EACCES: "run as root, or use a path that this user may write",
        errno.EPERM: "run as root",
    }.get(error.errno or 0, "")


def suggestion(word: str, choices: list[str]) -> str:
    """'did you mean "x"?' for a likely typo, else nothing."""
    import difflib

    close = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.7)
    return f'did you mean "{close[0]}"?' if close else ""
