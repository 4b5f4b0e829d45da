"""The entry point. Only this module exits the process."""

from __future__ import annotations

import importlib
import os
import sys
from typing import NoReturn

from agent import __version__
from agent.cli import CFN_HELPERS
from agent.errors import AgentError, explain, suggestion

# Each command is a function of that name in that module, which takes the arguments and returns the exit code.
COMMANDS = {
    "run": ("run", "run a config's steps, and tell AWS how they went"),
    "status": ("status", "show how the run went"),
    "logs": ("logs", "show what the steps printed"),
    "fleet": ("fleet", "explain failed boots from their evidence, across a fleet"),
    "validate": ("validate", "check configs and CloudFormation templates, offline"),
    "rehearse": ("rehearse", "try a whole boot against a simulated AWS, on this machine"),
    "fingerprint": ("inputs", "print a digest of a config and of all that it pulls in"),
    "drift": ("inputs", "name the inputs that have changed since this instance booted"),
    "policy": ("policy", "print the least IAM policy for a config"),
    "doctor": ("doctor", "check, on the instance, all that a boot relies on"),
    "schema": ("schema", "print the config's JSON Schema, for editors"),
    "resume": ("run", "finish an interrupted run, then watch the instance (the boot unit runs this)"),
    "install": ("image", "put in the units, at image build"),
    "clean": ("image", "remove all state, before the image's snapshot"),
    "cfn-init": ("cfn", "run a resource's AWS::CloudFormation::Init, as AWS's helper does"),
    "cfn-signal": ("cfn", "signal a resource or a wait handle, as AWS's helper does"),
    "cfn-get-metadata": ("cfn", "print a resource's metadata, as AWS's helper does"),
    "cfn-hup": ("cfn_hup", "run hooks when a stack changes, as AWS's helper does"),
    "_run": ("run", ""),
    "_guard": ("run", ""),
    "_hold": ("run", ""),
    "_hooks": ("run", ""),
    "_stand_in": ("run", ""),
    "_rehearsed": ("rehearsed", ""),
    "_storage": ("storage", ""),
}
CRASHED = 70  # the units restart on this; 1 is a verdict


def main() -> NoReturn:
    _prepare_process()
    called_as = os.path.basename(sys.argv[0])
    arguments = [called_as, *sys.argv[1:]] if called_as in CFN_HELPERS else sys.argv[1:]
    if arguments[:1] != ["cfn-init"]:  # which passes its caller's on to files and commands
        os.umask(0o022)
    try:
        code = _dispatch(arguments)
    except SystemExit as finished:  # from argparse, after --help
        code = int(finished.code or 0)
    except KeyboardInterrupt:
        code = 130
    except BrokenPipeError:
        code = 141
    except Exception as error:
        cause = explain(error, "os_error")
        if cause.code == "internal_error":
            sys.excepthook(type(error), error, error.__traceback__)
        _report(cause)
        code = 2 if cause.code == "bad_usage" else CRASHED if arguments[0] in ("resume", "_guard", "_stand_in") else 1
    if logs := sys.modules.get("agent.logs"):
        logs.console.flush()
    # At once: a thread that is still retrying has been handed over, and a stuck one must not be waited for.
    os._exit(code)


def _dispatch(arguments: list[str]) -> int:
    from agent.cli.output import say

    name = arguments[0] if arguments else ""
    if name in ("--version", "-V"):
        say(f"bootstrap-agent {__version__}")
        return 0
    if name in ("", "-h", "--help", "help"):
        say(_overview(), fd=1 if name else 2)
        return 0 if name else 2
    if name not in COMMANDS:
        if not os.path.isfile(name):
            advice = suggestion(name, [command for command in COMMANDS if COMMANDS[command][1]])
            raise AgentError(
                "bad_usage",
                f'"{name}" is neither a command nor a file',
                advice or "see bootstrap-agent --help",
            )
        arguments.insert(0, name := "run")  # userdata that is the config itself, under our #! line
    module = importlib.import_module(f"agent.cli.{COMMANDS[name][0]}")
    if COMMANDS[name][0] == "run":
        return int(module.dispatch(arguments))
    return int(getattr(module, name.lstrip("_").replace("-", "_"))(arguments[1:]))


def _overview() -> str:
    commands = "\n".join(f"  {name:18}{summary}" for name, (_, summary) in COMMANDS.items() if summary)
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


def _report(error: AgentError) -> None:
    from agent.cli.output import tell

    hint = f"\nhint: {error.hint}" if error.hint else ""
    tell(f"error: {error.message}{hint}")


def _prepare_process() -> None:
    """Make the outcome the same however we were started."""
    for fd in (0, 1, 2):  # a closed one would be taken by the next file opened, and then be written to
        try:
            os.fstat(fd)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    if sys.getfilesystemencoding() != "utf-8":
        isolated = ["-I"] if sys.flags.isolated else []
        program = ["-m", "agent"] if sys.argv[0].endswith("__main__.py") else sys.argv[:1]
        os.execv(sys.executable, [sys.executable, *isolated, "-X", "utf8", *program, *sys.argv[1:]])
