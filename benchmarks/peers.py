"""The boot scripts that the agent is measured against, and the tools that they need.

Where there is a choice, it favours the script: its keys, region and every name are given to it.
"""

import functools
import shutil
import subprocess
import sys

from .stand_in import GROUP, HOOK, RESOURCE, STACK
from .workloads import ARCHIVE, CACHE, LARGE, UNPACKED

TOOLS = CACHE / "tools"

_BEGIN = """\
set -euo pipefail
cd "$WORK"
"""
_IDENTIFY = """\
imds=$AWS_EC2_METADATA_SERVICE_ENDPOINT/latest
token=$(curl -fsS -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' "$imds/api/token")
instance=$(curl -fsS -H "X-aws-ec2-metadata-token: $token" "$imds/meta-data/instance-id")
"""
_CONTINUE = f"""\
aws autoscaling complete-lifecycle-action --auto-scaling-group-name {GROUP} --lifecycle-hook-name {HOOK} \\
  --instance-id "$instance" --lifecycle-action-result CONTINUE
"""
_SUCCESS = f"""\
aws cloudformation signal-resource --stack-name {STACK} --logical-resource-id {RESOURCE} \\
  --unique-id "$instance" --status SUCCESS
"""
# This script is for an image that may have no curl, so it is given $instance.
ONLY_SIGNALS = _BEGIN + _CONTINUE + _SUCCESS


def s5cmd_run(work):
    """Parts of 8 MiB, 32 at once, bring the large object in one go. s5cmd's own choice is five of 50 MiB."""
    copies = [f"cp -p 8 -c 32 {work.source}{key} {key}" for key in work.keys]
    return ["s5cmd --log error run <<END", *copies, "END", *_check_and_unpack(work)]


def s5cmd_cp(work, flags):
    if work.is_prefix:
        return [f"s5cmd --log error cp {flags} '{work.source}*' ."]
    copies = [f"s5cmd --log error cp {flags} {work.source}{key} {key}" for key in work.keys]
    return copies + _check_and_unpack(work)


def s5cmd_into_tar(work):
    return [
        f"mkdir {UNPACKED}",
        f"s5cmd --log error cat -p 8 -c 8 {work.source}{ARCHIVE} | tar -xz -C {UNPACKED}",
    ]


def aws_recursive(work):
    return [f"aws s3 cp --only-show-errors --recursive {work.source} .", *_check_and_unpack(work)]


def aws_each(work):
    copies = [f"aws s3 cp --only-show-errors {work.source}{key} {key}" for key in work.keys]
    return copies + _check_and_unpack(work)


def _check_and_unpack(work):
    lines = []
    if LARGE in work.keys and work.checks_digest:
        lines.append(f"sha256sum --check --quiet <<< '{work.files[LARGE]}  {LARGE}'")
    if ARCHIVE in work.keys:
        lines.append(f"mkdir {UNPACKED}")
        lines.append(f"tar -xzf {ARCHIVE} -C {UNPACKED}")
        lines.append(f"rm {ARCHIVE}")
    return lines


def script(lines):
    """Return a script that runs the lines, and then puts their files on the disk, as the agent does."""
    return _BEGIN + _synced(lines)


def signalling_script(lines):
    return _BEGIN + _IDENTIFY + _synced(lines) + _CONTINUE + _SUCCESS


def _synced(lines):
    return "\n".join([*lines, "sync", ""])


@functools.cache
def environment():
    """Return the variables that a peer's script needs. The tools are installed if need be."""
    settings = TOOLS / "aws-config"
    if not settings.exists():
        _install_tools()
        # This client is the default on all but the largest types. The other may ask the real IMDS for the type.
        settings.write_text("[default]\ns3 =\n  preferred_transfer_client = classic\n")

    print(f"  peers: {_version_of('awscli')}, {_version_of('s5cmd')}")
    return {
        "PATH": f"{TOOLS}/bin:/usr/bin:/bin",
        "AWS_CONFIG_FILE": str(settings),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_PAGER": "",
    }


def _install_tools():
    installers = [name for name in ("micromamba", "mamba", "conda") if shutil.which(name)]
    if not installers:
        sys.exit("the peers come from conda-forge: install micromamba, or leave them out with --peers 0")

    shutil.rmtree(TOOLS, ignore_errors=True)
    create = [installers[0], "create", "--quiet", "--yes", "--prefix", TOOLS]
    channel = ["--override-channels", "--channel", "conda-forge"]
    subprocess.run([*create, *channel, "awscli>=2", "s5cmd"], check=True, stdout=sys.stderr)


def _version_of(package):
    """conda names each package's record NAME-VERSION-BUILD.json."""
    record = next(TOOLS.glob(f"conda-meta/{package}-[0-9]*"))
    name_and_version, _, _build = record.name.rpartition("-")
    return name_and_version
