"""A stand-in for cloud-init's final stage, under a host's root. tests/boot has the real one."""

import subprocess
import textwrap

PROGRAM = r"""#!/bin/sh
run=$BOOTSTRAP_AGENT_ROOT/run/cloud-init log=$BOOTSTRAP_AGENT_ROOT/var/log
mkdir -p "$run" "$log"
status() {
    init="{\"start\": 1, \"finished\": 2, \"errors\": [$EARLIER_ERROR]}"
    final="{\"start\": 3, \"finished\": $1, \"errors\": [$2]}"
    echo "{\"v1\": {\"init\": $init, \"modules-final\": $final}}" >"$run/new" && mv "$run/new" "$run/status.json"
}
status null
sh "$2" >>"$log/cloud-init-output.log" 2>&1 ||
    error="\"('scripts-user', RuntimeError('Runparts: 1 failures (part-001) in 1 attempted commands'))\""
status 4 "$error"
touch "$run/result.json"
"""


def start_cloud_init(host, userdata, **variables):
    program = host.root / "usr/bin/cloud-init"
    program.parent.mkdir(parents=True, exist_ok=True)
    program.write_text(PROGRAM)
    program.chmod(0o755)
    script = host.config(textwrap.dedent(userdata), "userdata")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return host.spawn("modules", script, program=[program], env=variables, **quiet)


def output_of(host):
    return (host.root / "var/log/cloud-init-output.log").read_text()
