"""A model of an EBS volume that is new from a snapshot: the first read of each block waits for it to be fetched.

FUSE serves an ext4 image as one file, and the kernel mounts that. So directories and inodes are cold too, and
read-ahead and parallel reads count for what they would.
"""

import multiprocessing
import os
import stat
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from boot.harness.commands import host
from harness import until

from .stand_in import BYTES_PER_SECOND, LATENCY

BLOCK = 512 << 10  # that of a snapshot
FETCH_SECONDS = LATENCY + BLOCK / BYTES_PER_SECOND  # as from the simulated S3


class Volume:
    def __init__(self, directory):
        self.root, self.log = directory / "root", directory / "reads"

    def reads(self, began, ended):
        """How many reads the disk got in that time, and how many blocks they had to fetch."""
        lines = [line.split() for line in self.log.read_text().splitlines()]
        fetched = [int(blocks) for at, blocks in lines if began <= float(at) <= ended]
        return len(fetched), sum(fetched)


@contextmanager
def lazy_volume(image):
    """Mounted read-only, with none of it in the page cache."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))
        volume, served = Volume(directory), directory / "served"
        volume.root.mkdir()
        served.mkdir()
        server = multiprocessing.get_context("spawn").Process(target=_serve, args=(image, served, volume.log))
        server.start()
        stack.callback(server.join)
        stack.callback(host, "umount", "--lazy", served)
        until((served / "disk").exists)
        device = host("losetup", "--find", "--show", "--read-only", "--direct-io=on", served / "disk").stdout.strip()
        stack.callback(host, "losetup", "--detach", device)
        host("mount", "-o", "ro", device, volume.root)
        stack.callback(host, "umount", "--lazy", volume.root)
        yield volume


def _serve(image, directory, log):
    import mfusepy

    source, notes = os.open(image, os.O_RDONLY), os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    ready_at = {}

    class Disk(mfusepy.Operations):
        use_ns = True

        def getattr(self, path, handle=None):
            kind = stat.S_IFDIR if path == "/" else stat.S_IFREG
            return {"st_mode": kind | 0o500, "st_size": os.fstat(source).st_size}

        def read(self, path, size, offset, handle):
            now, blocks = time.time(), range(offset // BLOCK, (offset + size - 1) // BLOCK + 1)
            os.write(notes, f"{now} {sum(block not in ready_at for block in blocks)}\n".encode())
            time.sleep(max(0, max(ready_at.setdefault(block, now + FETCH_SECONDS) for block in blocks) - now))
            return os.pread(source, size, offset)

    mfusepy.FUSE(Disk(), str(directory), foreground=True, ro=True)
