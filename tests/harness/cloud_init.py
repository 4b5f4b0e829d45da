"""A stand-in for cloud-init, under a host's root. It keeps the same records; tests/boot has the real one."""

import json
import os
import subprocess
import textwrap
import time

PROGRAM = r"""#!/bin/sh
root=$BOOTSTRAP_AGENT_ROOT
run=$root/run/cloud-init
semaphore=$root/var/lib/cloud/instance/sem/config_scripts_user
status() {
    init="{\"start\": 1, \"finished\": 2, \"errors\": [$EARLIER_ERROR]}"
    final="{\"start\": 3, \"finished\": $1, \"errors\": [$2]}"
    echo "{\"v1\": {\"init\": $init, \"modules-final\": $final}}" >"$run/new" && mv "$run/new" "$run/status.json"
}
status null
if [ -n "$AT_EVERY_BOOT" ] || [ ! -e "$semaphore" ]; then
    [ -n "$AT_EVERY_BOOT" ] || echo "$$: $(date +%s.%N)" >"$semaphore"
    sh "$root/var/lib/cloud/instance/scripts/part-001" >>"$root/var/log/cloud-init-output.log" 2>&1 ||
        error="\"('scripts-user', RuntimeError('Runparts: 1 failures (part-001) in 1 attempted commands'))\""
fi
status 4 "$error"
touch "$run/result.json"
"""


def start_cloud_init(host, script, *, config=None, at_every_boot=False, **variables):
    """Boots with a script for userdata. `config` is a cloud-config beside it, which is stored and never acted on."""
    config = dict(config or {})
    if at_every_boot:
        config["cloud_final_modules"] = [["scripts-user", "always"]]
        variables["AT_EVERY_BOOT"] = "1"

    userdata = f"#!/bin/sh\n{textwrap.dedent(script)}\n"
    _write(host, "run/cloud-init/.instance-id", "i-1")
    _write(host, "var/lib/cloud/instance/user-data.txt", userdata)
    _write(host, "var/lib/cloud/instance/scripts/part-001", userdata)
    _write(host, "var/lib/cloud/instance/cloud-config.txt", json.dumps(config))
    _write(host, "var/lib/cloud/instance/sem/consume_data", "")
    (host.root / "var/log").mkdir(exist_ok=True)

    program = _write(host, "usr/bin/cloud-init", PROGRAM)
    program.chmod(0o755)
    return host.spawn("modules", program=[program], env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def leave_scripts_begun(host, at=None):
    """Leave things as a boot does once cloud-init has begun the scripts, which it then never runs again."""
    semaphore = _write(host, "var/lib/cloud/instance/sem/config_scripts_user", "1: 1")
    written_at = at or time.time() - 60
    os.utime(semaphore, (written_at, written_at))


def output_of(host):
    return (host.root / "var/log/cloud-init-output.log").read_text()


def _write(host, name, text):
    path = host.root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path
