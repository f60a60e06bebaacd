"""Max pooling of every kind, and unpooling. In the graph a 1D pool is a 2D pool of height one."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfix.patterns.algorithms.windows import adaptive_maxima, adaptive_windows, maxima, sliding_windows, window_maxima
from fxfix.patterns.fault import ACLNN, GE, Call, Documented, Example, Fault, ReadInSource, Scope, Trigger
from fxfix.patterns.toolkit import along, aten, widened

_FORWARD, _BACKWARD = aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default
_PROTOTYPE = Documented("CANN ops-nn, pooling/max_pool3d_with_argmax_v2/op_graph/max_pool_with_argmax_v1_proto.h")
_CONVERTER = ReadInSource("torchair, ge_converter/aten/max_pool2d_with_indices.py")
_AxisWindows = TypeVar("_AxisWindows")

MAX_POOL_STRIDE = Fault(
    "max_pool_stride",
    op=[_FORWARD, _BACKWARD],
    when=lambda stride: max(stride) > 127 or math.prod(stride) > 7931,
    reason="MaxPoolWithArgmaxV1 takes strides up to 127, with a product up to 7931",
    applies=Scope(routes={GE}),
    evidence=_PROTOTYPE,
    examples=[Example(lambda x: F.max_pool1d(x, 128, ceil_mode=True), lambda: [torch.randn(2, 3, 300)])],
)

MAX_POOL_KERNEL = Fault(
    "max_pool_kernel",
    op=[_FORWARD, _BACKWARD],
    when=lambda kernel_size: math.prod(kernel_size) > 1032,
    reason="MaxPoolWithArgmaxV1 takes kernels of up to 1032 elements",
    applies=Scope(routes={GE}),
    evidence=_PROTOTYPE,
    examples=[Example(lambda x: F.max_pool2d(x, 33), lambda: [torch.randn(1, 40, 68)])],
)

MAX_POOL_INDICES = Fault(
    "max_pool_indices",
    op=[_FORWARD, _BACKWARD],
    when=lambda call: _reads_wrong_indices(call),
    mended=lambda call: call.op is _FORWARD and _finds_indices(call),
    reason="the converter returns the pooled values, cast to integers, in place of their indices",
    applies=Scope(routes={GE, ACLNN}),  # aclnn only for a backward that has left a GE graph
    evidence=_CONVERTER,
    examples=[Example(lambda x: F.max_pool1d(x, 3, 2, 1, return_indices=True), lambda: [torch.randn(2, 3, 9)])],
)

MAX_POOL_DILATION = Fault(
    "max_pool_dilation",
    op=[_FORWARD, _BACKWARD],
    when=lambda dilation: max(dilation) > 1,
    reason="aclnn's max pool takes no dilation",
    applies=Scope(routes={ACLNN}, families={"A2", "A3"}),
    evidence=Documented("CANN ops-nn, pooling/max_pool3d_with_argmax_v2/docs/aclnnMaxPool2dWithIndices.md"),
    examples=[Example(lambda x: F.max_pool1d(x, 3, 2, dilation=2), lambda: [torch.randn(2, 3, 12)])],
)

MAX_POOL_UNCONVERTED = Fault(
    "max_pool_unconverted",
    trigger=Trigger.REFUSAL,
    reason="torchair has no converter for adaptive and fractional max pools, unpooling, or a 3D pool's gradient",
    applies=Scope(routes={GE}),
    evidence=ReadInSource("torchair, ge_converter/aten"),
    examples=[Example(lambda x: F.adaptive_max_pool1d(x, 4), lambda: [torch.randn(2, 3, 10, requires_grad=True)])],
)


def _reads_wrong_indices(call: Call) -> bool:
    if call.op is _FORWARD:
        return GE in call.routes and call.used[1]
    # GE's own backward ignores the indices that were saved for it. Any other would trust them.
    return GE in call.graph_routes - call.routes and MAX_POOL_INDICES.name not in call.made_by


def _finds_indices(call: Call) -> bool:
    """Does anything read the pool's second output? The faulty converter leaves it unread."""
    lowered = call.lowered()
    if lowered is None:
        return False
    read = {source for op in lowered for source in op.inputs}
    return all(f"{op.name}:1" in read for op in lowered if op.type.startswith("MaxPool"))


def _pooled(
    x: Tensor, axes: Sequence[_AxisWindows], pool: Callable[[Tensor, _AxisWindows], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """Pool from the last axis to the first, which settles ties in eager's order."""
    values, indices = pool(x, axes[0])
    for done, windows in enumerate(axes[1:], 1):
        values, places = pool(values, windows)
        # Dilation can make a window miss the input altogether, and its place then lies beyond the end.
        inner = indices.gather(x.dim() - 1 - done, places.clamp(max=x.shape[-1 - done] - 1))
        indices = places * math.prod(x.shape[-done:]) + inner
    return values, indices


def _scattered(grad_output: Tensor, x: Tensor, indices: Tensor, rank: int) -> Tensor:
    shares, places = widened(grad_output).flatten(-rank), indices.flatten(-rank)
    size = math.prod(x.shape[-rank:])
    grad = shares.new_zeros(*x.shape[:-rank], size).scatter_add(shares.dim() - 1, places.clamp(max=size - 1), shares)
    return grad.reshape(x.shape).to(x.dtype)


@MAX_POOL_STRIDE.cure_for(_FORWARD, name="window_maxima")
@MAX_POOL_KERNEL.cure_for(_FORWARD, name="window_maxima")
@MAX_POOL_INDICES.cure_for(_FORWARD, name="window_maxima")
@MAX_POOL_DILATION.cure_for(_FORWARD, name="window_maxima")
@MAX_POOL_UNCONVERTED.cure_for(_FORWARD, aten.max_pool3d_with_indices.default, name="window_maxima")
def pool_by_axis(x: Tensor, **geometry: Any) -> tuple[Tensor, Tensor]:
    """Find each window's maximum and its place, one axis at a time."""
    return _pooled(x, sliding_windows(x, **geometry), window_maxima)


@MAX_POOL_STRIDE.cure_for(_BACKWARD, name="window_maxima")
@MAX_POOL_KERNEL.cure_for(_BACKWARD, name="window_maxima")
@MAX_POOL_DILATION.cure_for(_BACKWARD, name="window_maxima")
@MAX_POOL_UNCONVERTED.cure_for(_BACKWARD, name="window_maxima")
def scatter_to_maxima(grad_output: Tensor, x: Tensor, indices: Tensor, **geometry: Any) -> Tensor:
    """Find the maxima again, as the saved indices may be GE's wrong ones, and add each gradient there."""
    return _scattered(grad_output, x, pool_by_axis(x, **geometry)[1], 2)


@MAX_POOL_INDICES.cure_for(_BACKWARD)
def pool_again(grad_output: Tensor, x: Tensor, indices: Tensor, **geometry: Any) -> Any:
    """Pool again for the true indices."""
    return _BACKWARD(grad_output, x, **geometry, indices=_FORWARD(x, **geometry)[1])


@MAX_POOL_UNCONVERTED.cure_for(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_window_maxima(x: Tensor, output_size: list[int]) -> tuple[Tensor, Tensor]:
    """Find each window's maximum and its place, one axis at a time."""
    return _pooled(x, adaptive_windows(x.shape, output_size), adaptive_maxima)


@MAX_POOL_UNCONVERTED.cure_for(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def sampled_window_maxima(
    x: Tensor, kernel_size: list[int], output_size: list[int], random_samples: Tensor
) -> tuple[Tensor, Tensor]:
    """Place each channel's windows by its samples, and find their maxima one axis at a time."""
    rank = len(kernel_size)
    samples = widened(random_samples if x.dim() == rank + 2 else random_samples[0])

    def pool(values: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        kernel, count = kernel_size[axis], output_size[axis]
        sample = samples[..., -1 - axis if rank == 2 else axis]  # width comes first in 2D, and last in 3D
        starts = _sampled_starts(sample[(..., *[None] * rank)], axis, x.shape[axis] - kernel, count)
        places = starts.unsqueeze(axis - 1) + along(torch.arange(kernel, device=x.device), axis - 1, x.dim() + 1)
        shape = list(values.shape)
        shape[axis] = kernel * count
        read = values.gather(x.dim() + axis, places.flatten(axis - 1, axis).expand(shape))
        values, taps = maxima(read.unflatten(axis, (kernel, count)), axis - 1)
        return values, starts + taps

    return _pooled(x, range(-1, -rank - 1, -1), pool)


def _sampled_starts(sample: Tensor, axis: int, last: int, count: int) -> Tensor:
    numbers = along(torch.arange(count, device=sample.device), axis, sample.dim())
    step = sample.new_full((), last) / (count - 1 if count > 1 else 1)
    starts = ((numbers.to(sample.dtype) + sample) * step).long() - (sample * step).long()
    return torch.where(numbers < count - 1, starts, starts.new_full((), last))


@MAX_POOL_UNCONVERTED.cure_for(
    aten.max_pool3d_with_indices_backward.default,
    aten.adaptive_max_pool2d_backward.default,
    aten.adaptive_max_pool3d_backward.default,
    aten.fractional_max_pool2d_backward.default,
    aten.fractional_max_pool3d_backward.default,
)
def scatter_to_indices(grad_output: Tensor, x: Tensor, indices: Tensor, call: Call) -> Tensor:
    """Add each gradient at its saved index."""
    return _scattered(grad_output, x, indices, 3 if "3d" in call.op.name() else 2)


@MAX_POOL_UNCONVERTED.cure_for(aten.max_unpool2d.default, aten.max_unpool3d.default)
def scatter_into_zeros(x: Tensor, indices: Tensor, output_size: list[int]) -> Tensor:
    """Write each value at its index in a plane of zeros."""
    rank = len(output_size)
    planes = x.new_zeros(*x.shape[:-rank], math.prod(output_size))
    written = planes.scatter(planes.dim() - 1, indices.flatten(-rank), x.flatten(-rank))
    return written.reshape(*x.shape[:-rank], *output_size)
