"""Reads a bundle of trusted certificates once for each client.

urllib3 reads it again for each connection, into the same context, and botocore offers no way to prevent that.
With OpenSSL 3.0, a reading costs as much CPU as tens of megabytes of download do.
"""

from __future__ import annotations

import os
import ssl
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

read_bundle = ssl.SSLContext.load_verify_locations


@dataclass
class _Loaded:
    bundle: object = None  # This tells one file, as it was at one time, from any other.
    lock: threading.Lock = field(default_factory=threading.Lock)


_loaded_by_context: weakref.WeakKeyDictionary[ssl.SSLContext, _Loaded] = weakref.WeakKeyDictionary()


def read_each_bundle_once() -> None:
    ssl.SSLContext.load_verify_locations = _load_unless_loaded  # type: ignore[method-assign, assignment]


def _load_unless_loaded(context: ssl.SSLContext, cafile: Any = None, capath: Any = None, cadata: Any = None) -> None:
    is_one_file = cafile and not capath and not cadata
    if not is_one_file:
        read_bundle(context, cafile, capath, cadata)
        return

    # A step may add a certificate to the bundle, which then has to be read again.
    status = os.stat(cafile)
    bundle = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
    loaded = _loaded_by_context.setdefault(context, _Loaded())
    with loaded.lock:
        if loaded.bundle != bundle:
            read_bundle(context, cafile)
            loaded.bundle = bundle
