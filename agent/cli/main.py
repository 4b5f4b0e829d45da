"""The entry point. Only this module exits the process."""

from __future__ import annotations

import importlib
import os
import sys
from types import ModuleType
from typing import NamedTuple, NoReturn

from agent.cli import CFN_HELPERS
from agent.cli.output import say, say_masked
from agent.errors import AgentError, explain, suggestion
from agent.host.build import this_build
from agent.terminal import STDERR, STDIN, STDOUT


class Command(NamedTuple):
    """A module in agent.cli has a function named after the command, which takes arguments and returns an exit code."""

    module: str
    summary: str = ""  # The commands that the agent starts for itself have none, and are not listed.


COMMANDS = {
    "run": Command("run", "run a config's steps, and tell AWS how they went"),
    "status": Command("status", "show how the run went"),
    "logs": Command("logs", "show what the steps printed"),
    "fleet": Command("fleet", "explain failed boots from their evidence, across a fleet"),
    "validate": Command("validate", "check configs, userdata and CloudFormation templates, offline"),
    "rehearse": Command("rehearse", "try a whole boot against a simulated AWS, on this machine"),
    "fingerprint": Command("inputs", "print a digest of a config and of all that it pulls in"),
    "drift": Command("drift", "name the inputs that have changed since this instance booted"),
    "policy": Command("policy", "print the least IAM policy for a config"),
    "doctor": Command("doctor", "check, on the instance, all that a boot relies on"),
    "schema": Command("schema", "print the config's JSON Schema, for editors"),
    "resume": Command("run", "finish an interrupted run, then watch the instance (the boot unit runs this)"),
    "install": Command("image", "put in the units, at image build"),
    "clean": Command("image", "remove all state, before the image's snapshot"),
    "cfn-init": Command("cfn", "run a resource's AWS::CloudFormation::Init, as AWS's helper does"),
    "cfn-signal": Command("cfn", "signal a resource or a wait handle, as AWS's helper does"),
    "cfn-get-metadata": Command("cfn", "print a resource's metadata, as AWS's helper does"),
    "cfn-hup": Command("cfn_hup", "run hooks when a stack changes, as AWS's helper does"),
    "_run": Command("run"),
    "_guard": Command("run"),
    "_hold": Command("run"),
    "_hooks": Command("run"),
    "_drain_wait": Command("run"),
    "_stand_in": Command("run"),
    "_rehearsed": Command("rehearsed"),
    "_storage": Command("storage"),
}

# The units restart these commands after EXIT_CRASHED. They could not after EXIT_FAILED, which is a verdict.
_RESTARTED_COMMANDS = ("resume", "_guard", "_stand_in")
EXIT_FAILED = 1
EXIT_BAD_USAGE = 2
EXIT_CRASHED = 70
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141


def main() -> NoReturn:
    _open_standard_streams()
    _restart_in_utf8()

    arguments = sys.argv[1:]
    called_as = os.path.basename(sys.argv[0])
    if called_as in CFN_HELPERS:
        arguments.insert(0, called_as)
    name = arguments[0] if arguments else ""

    # cfn-init passes its caller's umask on to files and commands.
    if name != "cfn-init":
        os.umask(0o022)

    try:
        code = run_command_line(arguments)
    except SystemExit as finished:
        # argparse raises this after --help.
        code = int(finished.code or 0)
    except KeyboardInterrupt:
        code = EXIT_INTERRUPTED
    except BrokenPipeError:
        code = EXIT_BROKEN_PIPE
    except Exception as error:
        code = _report(error, name)

    _flush_console()
    # No thread is waited for: one that is still retrying has been handed over, and another may be stuck.
    os._exit(code)


def run_command_line(arguments: list[str]) -> int:
    name = arguments[0] if arguments else ""
    if not name:
        say(_overview(), fd=STDERR)
        return EXIT_BAD_USAGE
    if name in ("-h", "--help", "help"):
        say(_overview())
        return 0
    if name in ("--version", "-V"):
        say(f"bootstrap-agent {this_build()}")
        return 0

    if name in COMMANDS:
        return _run_command(name, arguments[1:])
    if os.path.isfile(name):
        # The userdata is the config itself, under a #! line that names this program.
        return _run_command("run", arguments)
    raise AgentError("bad_usage", f'"{name}" is neither a command nor a file', hint_for_unknown_command(name))


def hint_for_unknown_command(name: str) -> str:
    return suggestion(name, list(_listed_commands())) or "see bootstrap-agent --help"


def import_command(name: str) -> ModuleType:
    """Load a command only when it is called, so that `run` and `status` never wait for what the others need."""
    return importlib.import_module(f"agent.cli.{COMMANDS[name].module}")


def function_name(command: str) -> str:
    return command.lstrip("_").replace("-", "_")


def _run_command(name: str, arguments: list[str]) -> int:
    module = import_command(name)
    if COMMANDS[name].module == "run":
        # These commands share one entry, where their machine is chosen.
        return int(module.dispatch([name, *arguments]))

    function = getattr(module, function_name(name))
    return int(function(arguments))


def _listed_commands() -> dict[str, Command]:
    return {name: command for name, command in COMMANDS.items() if command.summary}


def _overview() -> str:
    commands = "\n".join(f"  {name:18}{command.summary}" for name, command in _listed_commands().items())
    return (
        "usage: bootstrap-agent COMMAND [options]\n\n"
        "Runs an EC2 instance's boot steps, and always tells AWS how they went.\n\n"
        f"commands:\n{commands}\n\n"
        "examples:\n"
        "  bootstrap-agent run --after-cloud-init\n"
        "  bootstrap-agent run s3://acme-boot/web/9f2c41d7.yaml\n"
        "  bootstrap-agent status\n\n"
        "Each command has its own --help. --version prints the version."
    )


def _report(error: Exception, command: str) -> int:
    """Print the error that ended a command, and return the exit code for it."""
    cause = explain(error, "os_error")
    if cause.code == "internal_error":
        sys.excepthook(type(error), error, error.__traceback__)

    text = f"error: {cause.message}"
    if cause.hint:
        text += f"\nhint: {cause.hint}"
    say_masked(text)

    if cause.code == "bad_usage":
        return EXIT_BAD_USAGE
    if command in _RESTARTED_COMMANDS:
        return EXIT_CRASHED
    return EXIT_FAILED


def _flush_console() -> None:
    # A command that has not loaded the logs has queued nothing, and `status` must never load structlog.
    logs = sys.modules.get("agent.logs")
    if logs:
        logs.console.flush()


def _open_standard_streams() -> None:
    """A stream that the caller closed would be taken by the next file opened, and then be written to."""
    for fd in (STDIN, STDOUT, STDERR):
        try:
            os.fstat(fd)
        except OSError:
            # A new descriptor gets the lowest free number, which is this one.
            replacement = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(replacement, True)


def _restart_in_utf8() -> None:
    """Make the outcome the same in any locale."""
    if sys.getfilesystemencoding() == "utf-8":
        return

    argv = [sys.executable]
    if sys.flags.isolated:
        argv.append("-I")
    argv += ["-X", "utf8"]
    if sys.argv[0].endswith("__main__.py"):
        argv += ["-m", "agent"]
    else:
        argv.append(sys.argv[0])
    os.execv(sys.executable, argv + sys.argv[1:])
