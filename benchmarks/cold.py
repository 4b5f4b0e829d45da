"""First boots of a Debian image that packaging/install.sh made, in a container with no network but loopback."""

import os
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager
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
from .lazy_volume import FETCH_SECONDS, lazy_volume
from .report import figure, spread
from .stand_in import GROUP, HOOK, RESOURCE, STACK
from .trial import Unfair

AGENT = "agent"
PEER = "two aws calls"
SCRIPTS = {AGENT: "bootstrap-agent run\n", PEER: peers.ONLY_SIGNALS}
# For each place, this tells whether the volume is new, and whether systemd runs.
PLACES = {
    "cold, with nothing else read": (True, False),
    "cold, as userdata under systemd": (True, True),
    "warm, as userdata under systemd": (False, True),
}


class Sample(NamedTuple):
    seconds: float
    reads: int = 0
    blocks: int = 0


def cold(bench):
    """the one-step boot on a volume that fetches each block at its first read; and under systemd"""
    if os.geteuid() != 0 or not bench.peer_count:
        print("  left out: it needs root on Debian, and the AWS CLI")
        return
    host(Path(__file__).parents[1] / "tests/boot/install-tools")
    peers.environment()
    layers = [*images_of(DEBIAN_12).installed, cached("peers", _peer_versions(), _copy_peers)]
    image = cached("volume", layers, partial(_make_image, layers)) / "disk"
    for place, (is_cold, has_systemd) in PLACES.items():
        print(f"  {place}")
        turns = {name: partial(_turn, image if is_cold else None, layers, has_systemd, name) for name in SCRIPTS}
        medians = {}
        for name, samples in bench.interleave(turns).items():
            seconds = median(sample.seconds for sample in samples)
            reads = median(sample.reads for sample in samples)
            blocks = median(sample.blocks for sample in samples)
            note = f"  {seconds:.2f} s measured, {reads:.0f} reads, {blocks:.0f} blocks" if is_cold else ""
            modelled = [sample.seconds + sample.blocks * FETCH_SECONDS for sample in samples]
            medians[name] = spread(f"  {name}", modelled, "s", note)
        figure(f"  {AGENT} / {PEER}", medians[AGENT] / medians[PEER], "x", "<=", 0.7)


def _peer_versions():
    return sorted(peers.TOOLS.glob("conda-meta/*.json"))


def _copy_peers(layer):
    """The peers go to the same path in the image, as their scripts hold that path."""
    shutil.copytree(peers.TOOLS, inside(layer, str(peers.TOOLS)), symlinks=True)


def _make_image(layers, directory):
    with overlay(layers) as root:
        host("mke2fs", "-q", "-t", "ext4", "-d", root, directory / "disk", "4G")


def _turn(image, layers, has_systemd, name):
    with ExitStack() as stack:
        volume = stack.enter_context(lazy_volume(image)) if image else None
        root = stack.enter_context(overlay([volume.root] if volume else layers))
        network = stack.enter_context(private_network())
        aws = stack.enter_context(SimulatedAws())
        aws.add_stack(STACK, RESOURCE)
        aws.add_group(GROUP, [Hook(HOOK, heartbeat_timeout=300)])
        variables = {**aws.environment(), "WORK": "/"}
        if name == PEER:
            variables.update(peers.environment(), **aws.user_credentials, instance=aws.instance.id)
        write(root, "/etc/bootstrap-agent/config.yaml", "steps: [{run: /bin/echo 0 > /done}]")

        # The script waits at a gate, so that what the boot read before it is not counted.
        os.mkfifo(root / "gate")
        exports = "".join(f"export {key}='{value}'\n" for key, value in variables.items())
        script = f"#!/bin/bash\n{exports}: > /ready\nread < /gate\n{SCRIPTS[name]}"
        start = _under_systemd if has_systemd else _alone
        stack.enter_context(start(root, network, script))
        until((root / "ready").exists, 300)

        reads_before, blocks_before = volume.counts() if volume else (0, 0)
        began = time.time()
        (root / "gate").write_text("\n")
        until(lambda: aws.stack.signals, 300)
        reads, blocks = volume.counts() if volume else (0, 0)

        if aws.stack.signals != ["SUCCESS"]:
            raise Unfair(f"the stack heard {aws.stack.signals} from {name}")
        until(lambda: aws.group.results)
        if aws.group.results != [(HOOK, "CONTINUE")]:
            raise Unfair(f"the hook heard {aws.group.results}")
        ended = next(event.time for event in aws.events if event.text.startswith("SUCCESS"))
        return Sample(ended - began, reads - reads_before, blocks - blocks_before)


@contextmanager
def _under_systemd(root, network, script):
    with TemporaryDirectory() as directory:
        machine = Machine(root, Path(directory, "console"), {}, network)
        try:
            machine.boot(script)
            yield
        finally:
            machine.kill()


@contextmanager
def _alone(root, network, script):
    settings.prepare(root)
    write(root, "/userdata", script, 0o755)
    options = ["--as-pid2", "--console=pipe", f"--network-namespace-path={network}", "/userdata"]
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with nspawn(root) as container, subprocess.Popen([*container, *options], **quiet) as process:
        try:
            yield
        finally:
            process.terminate()
