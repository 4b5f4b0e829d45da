"""The command line of the cfn-* commands. It is optparse's, as scripts rely on its prefixes and its values."""

from __future__ import annotations

import optparse
from typing import Any, NoReturn

from agent.aws.instance import Keys
from agent.cfn.stack import Access, read_credential_file
from agent.cli.output import say
from agent.errors import AgentError
from agent.host import process

_EXAMPLES = {
    "cfn-init": "--stack web --resource LaunchTemplate --configsets install",
    "cfn-signal": "-e $? --stack web --resource Group",
    "cfn-get-metadata": "--stack web --resource LaunchTemplate --key AWS::CloudFormation::Init",
    "cfn-hup": "--no-daemon --verbose",
}


class HelperParser(optparse.OptionParser):
    def __init__(self, name: str, description: str, positional: str = "") -> None:
        usage = f"%prog [options] {positional}".rstrip()
        formatter = optparse.IndentedHelpFormatter(indent_increment=2, max_help_position=34, width=100)
        super().__init__(usage, prog=name, description=description, formatter=formatter)

    def add(self, *flags: str, help: str, metavar: str | None = None, default: str = "") -> None:
        """Add a flag that takes text."""
        self.add_option(*flags, help=help, metavar=metavar, default=default)

    def add_switch(self, *flags: str, help: str) -> None:
        self.add_option(*flags, help=help, action="store_true", default=False)

    def add_verbose(self) -> None:
        self.add_switch("-v", "--verbose", help="write more to the log")

    def add_access(self, *short_url_flags: str) -> None:
        """Add the flags that say how to reach CloudFormation."""
        self.add("--region", help="default: the stack id's; else the instance's, or us-east-1 with credentials")
        self.add(*short_url_flags, "--url", help="CloudFormation's endpoint")
        self.add(
            "-f", "--credential-file", metavar="FILE", help="a private file with AWSAccessKeyId= and AWSSecretKey="
        )
        self.add("--role", help="sign with the credentials of this role of the instance")
        self.add("--access-key", metavar="ID", help="sign with this key and --secret-key")
        self.add("--secret-key", metavar="KEY", help="the process list shows it until it is read: prefer -f")
        self.add("--http-proxy", metavar="URL", help="for CloudFormation and wait handles, not for downloads")
        self.add("--https-proxy", metavar="URL", help="likewise, for https://")

    def error(self, message: str) -> NoReturn:
        raise AgentError("bad_usage", message, f"see {self.prog} --help")

    def misuse(self, message: str) -> AgentError:
        """Return the error for flags that are missing, or wrong together. Scripts expect exit 1 for those, not 2."""
        return AgentError("bad_flags", message, f"see {self.prog} --help")

    def print_help(self, file: Any = None) -> None:
        say(f"{self.format_help()}\nexamples:\n  {self.prog} {_EXAMPLES[str(self.prog)]}")


def access_of(parser: HelperParser, options: optparse.Values) -> Access:
    process.hide_secrets_in_argv()
    signer = _signer_of(parser, options)
    return Access(signer, options.region, options.url, options.http_proxy, options.https_proxy)


def _signer_of(parser: HelperParser, options: optparse.Values) -> Keys | str:
    """Return the keys to sign with, or the name of a role. With neither, the name is empty."""
    if options.credential_file:
        return read_credential_file(options.credential_file)
    if options.role:
        return str(options.role)
    if options.access_key and options.secret_key:
        return Keys(options.access_key, options.secret_key)
    if options.access_key or options.secret_key:
        raise parser.misuse("--access-key and --secret-key go together")
    return ""
