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


class Place(NamedTuple):
    name: str
    is_cold: bool  # The volume is new.
    has_systemd: bool


PLACES = (
    Place("cold, with nothing else read", is_cold=True, has_systemd=False),
    Place("cold, as userdata under systemd", is_cold=True, has_systemd=True),
    Place("warm, as userdata under systemd", is_cold=False, has_systemd=True),
)


class Sample(NamedTuple):
    seconds: float
    reads: int = 0
    blocks: int = 0


def cold(bench):
    """the one-step boot on a volume that fetches each block at its first read; and under systemd"""
    is_root = os.geteuid() == 0
    if not is_root or not bench.peer_count:
        print("  left out: it needs root on Debian, and the AWS CLI")
        return

    host(Path(__file__).parents[1] / "tests/boot/install-tools")
    peers.environment()  # This installs the tools.
    peer_layer = cached("peers", _peer_versions(), _copy_peers)
    layers = [*images_of(DEBIAN_12).installed, peer_layer]
    image = cached("volume", layers, partial(_make_image, layers)) / "disk"

    for place in PLACES:
        print(f"  {place.name}")
        contenders = {name: partial(_turn, place, image, layers, name) for name in SCRIPTS}
        samples = bench.interleave(contenders)
        agent_seconds = _print_times(AGENT, samples[AGENT], place)
        peer_seconds = _print_times(PEER, samples[PEER], place)
        figure(f"  {AGENT} / {PEER}", agent_seconds / peer_seconds, "x")


def _print_times(name, turns, place):
    """Return the median, with the wait for each block added."""
    note = ""
    if place.is_cold:
        seconds = median(turn.seconds for turn in turns)
        reads = median(turn.reads for turn in turns)
        blocks = median(turn.blocks for turn in turns)
        note = f"  {seconds:.2f} s measured, {reads:.0f} reads, {blocks:.0f} blocks"

    modelled = [turn.seconds + turn.blocks * FETCH_SECONDS for turn in turns]
    return spread(f"  {name}", modelled, "s", note)


def _peer_versions():
    return sorted(peers.TOOLS.glob("conda-meta/*.json"))


def _copy_peers(layer):
    """The peers go to the same path in the image, as their scripts hold that path."""
    shutil.copytree(peers.TOOLS, inside(layer, str(peers.TOOLS)), symlinks=True)


def _make_image(layers, directory):
    with overlay(layers) as root:
        host("mke2fs", "-q", "-t", "ext4", "-d", root, directory / "disk", "4G")


def _turn(place, image, layers, name):
    with ExitStack() as stack:
        volume = None
        if place.is_cold:
            volume = stack.enter_context(lazy_volume(image))
            layers = [volume.root]
        root = stack.enter_context(overlay(layers))
        network = stack.enter_context(private_network())
        aws = stack.enter_context(SimulatedAws())
        aws.add_stack(STACK, RESOURCE)
        aws.add_group(GROUP, [Hook(HOOK, heartbeat_timeout=300)])
        write(root, "/etc/bootstrap-agent/config.yaml", "steps: [{run: /bin/echo 0 > /done}]")

        # The script waits at a gate, so that what the boot read before it is not counted.
        os.mkfifo(root / "gate")
        start = _under_systemd if place.has_systemd else _alone
        stack.enter_context(start(root, network, _gated_script(name, aws)))
        until((root / "ready").exists, 300)

        reads_before, blocks_before = _counts(volume)
        began = time.time()
        (root / "gate").write_text("\n")
        until(lambda: aws.stack.signals, 300)
        reads, blocks = _counts(volume)

        _check_signals(name, aws)
        ended = next(event.time for event in aws.events if event.text.startswith("SUCCESS"))
        return Sample(ended - began, reads - reads_before, blocks - blocks_before)


def _gated_script(name, aws):
    variables = aws.environment()
    variables["WORK"] = "/"
    if name == PEER:
        variables.update(peers.environment())
        variables.update(aws.user_credentials)
        variables["instance"] = aws.instance.id

    exports = [f"export {key}='{value}'" for key, value in variables.items()]
    return "\n".join(["#!/bin/bash", *exports, ": > /ready", "read < /gate", SCRIPTS[name]])


def _counts(volume):
    if volume is None:
        return 0, 0
    return volume.counts()


def _check_signals(name, aws):
    if aws.stack.signals != ["SUCCESS"]:
        raise Unfair(f"the stack heard {aws.stack.signals} from {name}")
    until(lambda: aws.group.results)
    if aws.group.results != [(HOOK, "CONTINUE")]:
        raise Unfair(f"the hook heard {aws.group.results}")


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
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with nspawn(root) as container, subprocess.Popen([*container, *options], **quiet) as process:
        try:
            yield
        finally:
            process.terminate()
