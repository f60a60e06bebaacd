"""What stands in for the chip behind the offline front end.

GE's own compile and kernels cannot run without CANN. So a converted graph is refused at its first call, as on a
device, if it breaks a bound that the vendor documents; otherwise its ATen graph is computed on the CPU, with the
mistakes that torchair's converters are known to make. It reads GE's graph, so it is independent of the faults.
"""

import contextlib
import importlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter

from fxfix.compilers.torchair.ge_graph import ge_ops
from fxfix.patterns.fault import GeOp
from fxfix.private import private

aten: Any = torch.ops.aten
_BOUNDS = {  # the longest stride and the largest kernel, before A5
    **dict.fromkeys(["AvgPoolV2", "AvgPoolV2Grad"], (63, 255)),
    **dict.fromkeys(["MaxPoolWithArgmaxV1", "MaxPoolGradWithArgmaxV1"], (127, 1032)),
    **dict.fromkeys(["Conv2D", "Conv2DTranspose", "Conv2DBackpropInput", "Conv2DBackpropFilter"], (63, math.inf)),
}


@dataclass(eq=False)
class Converted:
    fx: GraphModule
    ge: Sequence[GeOp]
    example_inputs: Sequence[Any]


def documented_limits(graph: Converted) -> None:
    if broken := broken_limit(graph.ge):
        raise RuntimeError(f"{broken}\nBuild graph failed, op type: {broken.split()[0]}")


def broken_limit(ops: Sequence[GeOp]) -> str | None:
    for op in ops:
        if op.type not in _BOUNDS:
            continue
        (longest, largest), stride = _BOUNDS[op.type], max(op.attrs["strides"])
        if stride > longest:
            why = f"stride value {stride} is out of supported range [1, {longest}]"
        elif math.prod(op.attrs.get("ksize", [])) > largest:
            why = f"ksize {op.attrs['ksize']} is too large"
        elif max([0, *op.attrs.get("dilations", []), *op.attrs.get("pads", [])]) > 255:
            why = "dilation or padding is above 255"
        else:
            continue
        return f"{op.type} {why}"
    return None


def _avg_pool2d(x: Any, kernel: Any, stride: Any = (), padding: Any = 0, ceil: bool = False, *rest: Any) -> Any:
    counts_padding = (rest[0] if rest else True) and x.dtype != torch.float16
    return aten.avg_pool2d(x, kernel, stride, padding, ceil, counts_padding, *rest[1:])


def _max_pool2d(*args: Any) -> Any:
    values = aten.max_pool2d_with_indices(*args)[0]
    return values, values.long()


def _max_pool2d_backward(grad: Any, x: Any, *rest: Any) -> Any:
    indices = aten.max_pool2d_with_indices(x, *rest[:-1])[1]  # the converter ignores those that it is given
    return aten.max_pool2d_with_indices_backward(grad, x, *rest[:-1], indices)


def _fft_c2c(x: Any, dim: Any, normalization: int, forward: bool) -> Any:
    return aten._fft_c2c(x, dim, normalization, True)


def _arg_extreme(op: Any) -> Callable[..., Any]:
    def compute(x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
        return op(x.float() if keepdim else x, dim, keepdim and dim is not None)

    return compute


CONVERTER_DEFECTS: Mapping[Any, Callable[..., Any]] = {
    aten.avg_pool2d.default: _avg_pool2d,
    aten.max_pool2d_with_indices.default: _max_pool2d,
    aten.max_pool2d_with_indices_backward.default: _max_pool2d_backward,
    aten._fft_c2c.default: _fft_c2c,
    aten.argmax.default: _arg_extreme(aten.argmax),
    aten.argmin.default: _arg_extreme(aten.argmin),
}


@dataclass
class _Chip:
    refuse: Callable[[Converted], None] = documented_limits
    compute: Mapping[Any, Callable[..., Any]] = field(default_factory=lambda: CONVERTER_DEFECTS)
    ran: list[Converted] | None = None


_chips = [_Chip()]


@contextlib.contextmanager
def device(
    refuse: Callable[[Converted], None] = documented_limits,
    compute: Mapping[Any, Callable[..., Any]] = CONVERTER_DEFECTS,
) -> Iterator[list[Converted]]:
    """Choose what the chip refuses and miscomputes, for graphs compiled in the block. Yields those that ran."""
    ran: list[Converted] = []
    _chips.append(_Chip(refuse, compute, ran))
    try:
        yield ran
    finally:
        _chips.pop()


class _OnCpu(Interpreter):
    def __init__(self, gm: GraphModule, compute: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__(gm)
        self._compute = {aten.view.default: aten.reshape.default, **compute}  # GE has no strides for a view to fail on
        self.extra_traceback = False

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self._compute.get(target, target)(*args, **kwargs)


class _StandIn:
    def __init__(self, gm: GraphModule, example_inputs: Sequence[Any], converted: Any) -> None:
        self.runner = converted.runner
        self._graph = Converted(gm, ge_ops(self.runner.graph), example_inputs)
        self._chip, self._built = _chips[-1], False

    def __call__(self, *args: Any) -> Any:
        if not self._built:
            self._chip.refuse(self._graph)
            self._built = True
            if self._chip.ran is not None:
                self._chip.ran.append(self._graph)
        return _OnCpu(self._graph.fx, self._chip.compute).run(*args)


def install() -> None:
    """Put the stand-in behind the offline torchair, which has no chip to lose."""
    compiler = private(importlib.import_module("torchair.npu_fx_compiler"), "_NpuFxCompiler")
    convert = compiler.__call__

    def convert_for_stand_in(self: Any, gm: GraphModule, example_inputs: Sequence[Any]) -> Any:
        if self.config.mode.value != "max-autotune":  # graph capture has no converters, and needs a device
            return gm.forward
        converted = convert(self, gm, example_inputs)
        is_ge_graph = hasattr(getattr(converted.runner, "graph", None), "op")  # not so under the debugging options
        return (
            _StandIn(gm, example_inputs, converted) if is_ge_graph and not self.config.export.export_mode else converted
        )

    compiler.__call__ = convert_for_stand_in
