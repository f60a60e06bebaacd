"""Keep Ctrl-C working.

As it is imported, torchair takes over SIGINT and SIGTERM, to shut GE down, and then ignores them for good.
The simulator has no GE to shut down.
"""

import importlib.machinery
import signal
import sys
from collections.abc import Sequence
from types import ModuleType

from fxfix.private import hooked

_MODULES = ("torchair.core._backend", "torch_npu.dynamo.torchair.core._backend")


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with hooked(signal, "signal", lambda original, *args: None):
            super().exec_module(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _MODULES else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


def keep_from_torchair() -> None:
    sys.meta_path.insert(0, _Finder())
