"""torchair declares a symbolic float that a graph takes as float32, and then feeds it eight bytes."""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from fxfix.passes.protocol import Runner
from fxfix.private import private


def with_floats_as_declared(example_inputs: Sequence[Any], runner: Runner) -> Runner:
    narrow = {index for index, value in enumerate(example_inputs) if _is_declared_narrow(value)}
    if not narrow:
        return runner
    return lambda *args: runner(*(numpy.float32(arg) if index in narrow else arg for index, arg in enumerate(args)))


def _is_declared_narrow(value: Any) -> bool:
    if not isinstance(value, torch.SymFloat):
        return False
    graph = importlib.import_module("torchair.ge._ge_graph")
    return bool(private(graph, "sym_to_ge_dtype")(value) == graph.DataType.DT_FLOAT)
