"""Run a graph in higher precision, exactly or with fresh rounding errors, to learn how much rounding can do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_map, tree_map_only

from fxfix import report
from fxfix.failures import must_pass_through
from fxfix.graph import meta, nodes

aten = torch.ops.aten
_HALF = (torch.float16, torch.bfloat16)
_CPU = torch.device("cpu")


class Widened(Interpreter):
    """With a `seed`, each result is rounded to its node's dtype, up or down at random."""

    def __init__(self, gm: GraphModule, seed: int | None = None) -> None:
        super().__init__(gm)
        self.extra_traceback = False
        self._generator = None if seed is None else torch.Generator().manual_seed(seed)
        tensors = [tensor for node in gm.graph.nodes for tensor in nodes.tensors_in(node.meta.get(meta.VALUE))]
        # An NPU has no float64. Float32 is enough to judge half precision; to judge float32 takes the CPU.
        self._on_device = nodes.is_on_npu(tensors) and any(tensor.dtype in _HALF for tensor in tensors)
        self._wider = dict.fromkeys(_HALF, torch.float32)
        if not self._on_device:
            self._wider = {**dict.fromkeys((*_HALF, torch.float32), torch.float64), torch.complex64: torch.complex128}

    def run_node(self, node: Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        op: Any = node.target
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if nodes.written_nodes(node) or (nodes.viewed_node(node) and op is not aten.view.dtype):
            return op(*args, **kwargs)
        if getattr(op, "namespace", None) in ("aten", "prims") and op is not aten.view.dtype:
            try:
                args, kwargs = tree_map(self._widen, (args, kwargs))
                return self._rounded(op(*args, **kwargs), nodes.value_of(node))
            except RuntimeError as error:
                if must_pass_through(error):
                    raise
                report.logger.debug("%s has no wider form, so it runs as traced: %s", op, error)
        args, kwargs = map_arg((node.args, node.kwargs), self._as_traced)
        return op(*args, **kwargs)

    def _widen(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(value.device if self._on_device else _CPU, self._wider.get(value.dtype, value.dtype))
        if isinstance(value, torch.device) and not self._on_device:
            return _CPU
        return self._wider.get(value, value) if isinstance(value, torch.dtype) else value

    def _as_traced(self, source: Node) -> Any:
        value, traced = self.env[source], nodes.value_of(source)
        return (
            value.to(traced.device, traced.dtype) if isinstance(value, Tensor) and isinstance(traced, Tensor) else value
        )

    def _rounded(self, value: Any, traced: Any) -> Any:
        if self._generator is None:
            return value
        if isinstance(value, Sequence) and isinstance(traced, Sequence):
            return [self._rounded(*pair) for pair in zip(value, traced, strict=True)]
        if not isinstance(value, Tensor) or not isinstance(traced, Tensor) or traced.dtype not in self._wider:
            return value
        nudge = (torch.rand(value.shape, generator=self._generator, device=_CPU) - 0.5).to(value.device)
        nearest = value.to(traced.dtype)
        nudged = (value + value * nudge * torch.finfo(traced.dtype).eps).to(traced.dtype)
        # What is exact stays exact, or a maximum would no longer equal its element.
        return torch.empty_like(value).copy_(torch.where(nearest == value, nearest, nudged))


def on_cpu(values: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), values)
