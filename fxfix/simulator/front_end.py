"""The offline front end: torchair's real converters, with no NPU and no CANN.

Only torchair's native module is replaced. torchair patches torch for good, so give it a process of its own.
"""

import contextlib
import importlib
import importlib.util
import signal
import sys
import types
import warnings
from pathlib import Path
from typing import Any

from fxfix.errors import CompilerUnavailable
from fxfix.private import hooked
from fxfix.simulator import standin, wheel

NOTE = (
    "Nothing ran on an NPU: torchair's real converters built the GE graph, "
    "and the ATen graph behind it was computed on the CPU."
)
_NATIVE = "torchair.core._torchair"


class _AnyName:
    def __getattr__(self, name: str) -> str:
        return name


def is_offline() -> bool:
    """Is the loaded torchair one without its native module?"""
    return _NATIVE in sys.modules and not hasattr(sys.modules[_NATIVE], "__file__")


def load(root: Path) -> Any:
    """Import torchair from an unpacked wheel, as a top-level package, with `standin` in place of the chip."""
    if "torchair" in sys.modules:
        return sys.modules["torchair"]
    if sys.platform == "win32":
        raise CompilerUnavailable("torchair imports fcntl, so it cannot run on native Windows. Use WSL.")
    folder = wheel.torchair_folder(root)
    spec = importlib.util.spec_from_file_location("torchair", folder / "__init__.py")
    assert spec and spec.loader
    torchair = importlib.util.module_from_spec(spec)
    sys.modules.update({"torchair": torchair, _NATIVE: _native_module()})
    try:
        with hooked(signal, "signal", lambda original, *args: None):  # it would take over SIGINT and SIGTERM
            spec.loader.exec_module(torchair)
    except Exception as error:
        for name in [name for name in sys.modules if name.partition(".")[0] == "torchair"]:
            del sys.modules[name]
        advice = " Run: pip install 'setuptools<80'" if "pkg_resources" in str(error) else ""
        raise CompilerUnavailable(f"Could not import torchair from {folder}: {error}.{advice}") from error
    # These converters are for torch_npu's own operators. Each that is absent warns, and some stop the import;
    # torchair would meet the same error later, in the middle of looking up any other custom operator.
    with warnings.catch_warnings(), contextlib.suppress(ImportError, AttributeError):
        warnings.simplefilter("ignore")
        importlib.import_module("torchair._ge_concrete_graph.ge_converter.custom")
    # A user's converter asks CANN whether its operator's package is installed. On the user's chip it will be.
    asking = importlib.import_module("torchair.ge.ge_custom")
    vars(asking)["_torchair"] = types.SimpleNamespace(get_registered_ir_def=lambda name: ("SUCCESS", [], [], []))
    standin.install()
    return torchair


def _native_module() -> types.ModuleType:
    native = types.ModuleType(_NATIVE)
    vars(native).update(
        dict.fromkeys(["InitializeGraphEngine", "FinalizeGraphEngine", "SetDebugLogPath"], lambda *args: None),
        TorchNpuGraphBase=type("TorchNpuGraphBase", (), {"__init__": lambda self, name: None}),
        TorchDataType=_AnyName(),
        check_cann_compat=lambda *args: "",
        get_registered_ir_def=lambda name: ("ERROR", [], [], []),
    )
    return native
