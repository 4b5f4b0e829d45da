"""A model of an EBS volume that is new from a snapshot: the first read of each block waits for it to be fetched.

The kernel mounts an ext4 image that is not in the page cache, so directories and inodes are cold too. What the cache
then holds of the image shows which blocks were touched.
"""

import ctypes
import fcntl
import mmap
import os
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from boot.harness.commands import host

from .stand_in import BYTES_PER_SECOND, LATENCY
from .trial import Unfair

BLOCK = 512 << 10  # A snapshot's blocks have this size.
FETCH_SECONDS = LATENCY + BLOCK / BYTES_PER_SECOND  # A block comes as fast as from the simulated S3.
LOOP_SET_FD = 0x4C00


class Volume:
    def __init__(self, image, device, root):
        self._image = image
        self._device = device
        self.root = root

    def counts(self):
        """Count the reads that the disk has had so far, and the blocks that they touched."""
        statistics = Path("/sys/block", self._device.name, "stat").read_text().split()
        reads = int(statistics[0])
        return reads, _cached_blocks(self._image)


@contextmanager
def lazy_volume(path):
    """Mount the image read-only, with none of it in the page cache."""
    with ExitStack() as stack:
        image = stack.enter_context(path.open("rb"))
        os.fsync(image)
        os.posix_fadvise(image.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if _cached_blocks(image):
            raise Unfair(f"{path} stays in the page cache; is it on a tmpfs?")

        # The image must not read ahead by itself, and losetup would open it anew without this advice.
        os.posix_fadvise(image.fileno(), 0, 0, os.POSIX_FADV_RANDOM)

        device = Path(host("losetup", "--find").stdout.strip())
        with device.open("rb") as loop:
            fcntl.ioctl(loop, LOOP_SET_FD, image.fileno())
        stack.callback(host, "losetup", "--detach", device)

        root = Path(stack.enter_context(TemporaryDirectory()))
        host("mount", "-o", "ro", device, root)
        stack.callback(host, "umount", "--lazy", root)
        yield Volume(image, device, root)


def _cached_blocks(image):
    is_cached = _cached_pages(image)
    pages_per_block = BLOCK // mmap.PAGESIZE
    count = 0
    for first in range(0, len(is_cached), pages_per_block):
        pages_of_block = is_cached[first : first + pages_per_block]
        if 1 in pages_of_block:
            count += 1
    return count


def _cached_pages(image):
    """Return a byte for each page of the image, which is 1 if the page cache holds it."""
    with mmap.mmap(image.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        pages = ctypes.create_string_buffer(len(mapped) // mmap.PAGESIZE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(mapped))
        result = ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(len(mapped)), pages)
        if result != 0:
            raise Unfair("the kernel does not say what it has cached")
    return pages.raw
