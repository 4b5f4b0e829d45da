"""First boots of a Debian image that packaging/install.sh made, in a container with no network but loopback."""

import os
import shutil
import subprocess
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from boot.harness import settings
from boot.harness.cache import cached
from boot.harness.commands import host
from boot.harness.container import Machine
from boot.harness.debian import DEBIAN_12
from boot.harness.images import images_of
from boot.harness.network import private_network
from boot.harness.nspawn import nspawn
from boot.harness.overlay import inside, overlay, write
from harness import until

from agent.tools.simulator import Hook, SimulatedAws

from . import peers
from .lazy_volume import lazy_volume
from .report import figure, spread
from .stand_in import GROUP, HOOK, RESOURCE, STACK
from .trial import Unfair

AGENT, PEER = "agent", "one aws call"
SCRIPTS = {AGENT: "bootstrap-agent run\n", PEER: peers.ONE_CALL}
PLACES = {  # whether the volume is new, whether systemd runs, and the target
    "cold, with nothing else read": (True, False, 0.5),
    "cold, as userdata under systemd": (True, True, 0.5),
    "warm, as userdata under systemd": (False, True, 0.75),
}


class Sample(NamedTuple):
    seconds: float
    reads: int = 0
    blocks: int = 0


def cold(bench):
    """the one-step boot on a volume that fetches each block at its first read; and under systemd"""
    if os.geteuid() or not bench.peer_count:
        print("  left out: it needs root on Debian, and the AWS CLI")
        return
    host(Path(__file__).parents[1] / "tests/boot/install-tools", "--fuse")
    peers.environment()
    layers = [*images_of(DEBIAN_12).installed, cached("peers", _peer_versions(), _copy_peers)]
    image = cached("volume", layers, partial(_make_image, layers)) / "disk"
    for place, (is_cold, has_systemd, target) in PLACES.items():
        print(f"  {place}")
        turns = {name: partial(_turn, image if is_cold else None, layers, has_systemd, name) for name in SCRIPTS}
        medians = {}
        for name, samples in bench.interleave(turns).items():
            _, reads, blocks = map(median, zip(*samples))
            note = f"  {reads:.0f} reads, {blocks:.0f} blocks fetched" * is_cold
            medians[name] = spread(f"  {name}", [sample.seconds for sample in samples], "s", note)
        figure(f"  {AGENT} / {PEER}", medians[AGENT] / medians[PEER], "x", "<=", target)


def _peer_versions():
    return sorted(peers.TOOLS.glob("conda-meta/*.json"))


def _copy_peers(layer):
    """To the same path, which their scripts hold."""
    shutil.copytree(peers.TOOLS, inside(layer, str(peers.TOOLS)), symlinks=True)


def _make_image(layers, directory):
    with overlay(layers) as root:
        host("mke2fs", "-q", "-t", "ext4", "-d", root, directory / "disk", "8G")


def _turn(image, layers, has_systemd, name):
    with ExitStack() as stack:
        volume = image and stack.enter_context(lazy_volume(image))
        root = stack.enter_context(overlay([volume.root] if volume else layers))
        network = stack.enter_context(private_network())
        aws = stack.enter_context(SimulatedAws())
        aws.add_stack(STACK, RESOURCE)
        aws.add_group(GROUP, [Hook(HOOK, heartbeat_timeout=300)])
        variables = {**aws.environment(), "WORK": "/"}
        if name == PEER:
            variables.update(peers.environment(), **aws.user_credentials)
        write(root, "/etc/bootstrap-agent/config.yaml", "steps: [{run: /bin/echo 0 > /done}]")
        script = f"#!/bin/bash\necho $EPOCHREALTIME > /began\n{SCRIPTS[name]}"
        if has_systemd:
            machine = Machine(root, Path(stack.enter_context(TemporaryDirectory()), "console"), {}, network)
            stack.callback(machine.kill)
            exports = "".join(f"export {key}='{value}'\n" for key, value in variables.items())
            machine.boot(script.replace("\n", f"\n{exports}", 1))
            until(lambda: aws.stack.signals, 300)
        else:
            _run_alone(root, network, script, variables)
        if aws.stack.signals != ["SUCCESS"] or (name == AGENT and aws.group.results != [(HOOK, "CONTINUE")]):
            raise Unfair(f"AWS heard {aws.stack.signals} and {aws.group.results} from {name}")
        began = float((root / "began").read_text())
        ended = next(event.time for event in aws.events if event.text.startswith("SUCCESS"))
        return Sample(ended - began, *(volume.reads(began, ended) if volume else ()))


def _run_alone(root, network, script, variables):
    settings.prepare(root)
    write(root, "/userdata", script, 0o755)
    options = ["--as-pid2", "--console=pipe", f"--network-namespace-path={network}"]
    with nspawn(root) as container:
        argv = [*container, *options, *(f"--setenv={key}={value}" for key, value in variables.items()), "/userdata"]
        subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=False)
