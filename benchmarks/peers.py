"""The boot scripts that the agent is measured against, and the tools that they need.

Where there is a choice, it favours the script: its keys, region and every name are given to it, and it syncs nothing.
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
    return ["s5cmd --log error run <<END", *(f"cp {work.source}{key} {key}" for key in work.keys), "END"]


def s5cmd_cp(work):
    return [f"s5cmd --log error cp {work.source}{key} {key}" for key in work.keys]


def no_download(work):
    return []


def aws_recursive(work):
    return [f"aws s3 cp --only-show-errors --recursive {work.source} ."]


def aws_each(work):
    return [f"aws s3 cp --only-show-errors {work.source}{key} {key}" for key in work.keys]


def script(work, download, signals=True):
    lines = download(work)
    if LARGE in work.keys:
        lines.append(f"sha256sum --check --quiet <<< '{work.files[LARGE]}  {LARGE}'")
    if ARCHIVE in work.keys:
        lines += [f"mkdir {UNPACKED}", f"tar -xzf {ARCHIVE} -C {UNPACKED}", f"rm {ARCHIVE}"]
    body = "".join(f"{line}\n" for line in lines + work.commands)
    if not signals:
        return _BEGIN + body
    return _BEGIN + _IDENTIFY + body + _CONTINUE + _SUCCESS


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
    create = [installers[0], "create", "-q", "-y", "-p", TOOLS, "--override-channels", "-c", "conda-forge"]
    subprocess.run([*create, "awscli>=2", "s5cmd"], check=True, stdout=sys.stderr)


def _version_of(package):
    """conda names each package's record NAME-VERSION-BUILD.json."""
    record = next(TOOLS.glob(f"conda-meta/{package}-[0-9]*"))
    return record.name.rpartition("-")[0]
