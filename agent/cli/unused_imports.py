"""Spares every process what its libraries import and never use for us: a tenth of a boot's start-up."""

from __future__ import annotations

import _thread
import importlib
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# A library does without each of these, but loads any that is installed.
_OPTIONAL = (
    *("better_exceptions", "greenlet", "rich", "twisted"),  # structlog's
    *("chardet", "charset_normalizer"),  # requests'
    "dateutil.tz.win",  # botocore's
    "tornado",  # tenacity's
)
# Imported whatever happens. Nothing of ours uses one; if a later release of a library does, it is loaded then.
_DEFERRED = ("asyncio", "mimetypes", "structlog.stdlib", "structlog.threadlocal")


def skip_unused_imports() -> None:
    modules: dict[str, Any] = sys.modules
    for name in _OPTIONAL:
        modules.setdefault(name, None)  # makes its import fail
    warnings.filterwarnings("ignore", "Unable to find acceptable character detection")  # we never guess an encoding
    for name in _DEFERRED:
        modules.setdefault(name, _Deferred(name))


class _Deferred(ModuleType):
    """importlib's LazyLoader will not do: before Python 3.13, the `import` statement itself counts as a use."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__spec__, self._making_way = ModuleSpec(name, None), _thread.allocate_lock()

    def __getattr__(self, attribute: str) -> Any:
        if attribute == "__file__":  # `inspect` asks this of every module, which is no use of it
            raise AttributeError(attribute)
        with self._making_way:
            if sys.modules.get(self.__name__) is self:
                del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), attribute)
