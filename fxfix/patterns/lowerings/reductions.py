"""Minima, maxima and variances, from the reductions that do convert: `max`, `any`, `sum` and `mean`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fxfix.patterns.lowering import lowering
from fxfix.patterns.toolkit import aten, is_static, widened


def _axes(x: Tensor, dim: Sequence[int] | int | None) -> list[int]:
    """The reduced axes, last first. None, or an empty list, means all."""
    listed = [dim] if isinstance(dim, int) else dim or range(x.dim())
    return sorted((axis % x.dim() for axis in listed), reverse=True) if x.dim() else []


def _comparable(x: Tensor) -> Tensor:
    """ArgMaxWithValue takes floats and int64."""
    return x if x.is_floating_point() else x.long()


def _reversed(x: Tensor) -> Tensor:
    """Reverse the order of values, exactly. Plain negation would overflow on the lowest integer."""
    return -x if x.is_floating_point() else -1 - x


@lowering(aten.amax.default)
def amax_by_max(x: Tensor, dim: Sequence[int] | int | None, keepdim: bool) -> Tensor:
    """Take `max` along each axis in turn."""
    axes, largest = _axes(x, dim), _comparable(x)
    if len(axes) == x.dim():
        return largest.max().reshape([1] * x.dim() * keepdim).to(x.dtype)
    for axis in axes:
        largest = largest.max(axis, keepdim).values
    return largest.to(x.dtype)


@lowering(aten.amin.default, aten.min.default)
def amin_by_max(x: Tensor, dim: Sequence[int] | int | None = None, keepdim: bool = False) -> Tensor:
    """Reverse the order of the values, and take `max`."""
    return _reversed(amax_by_max(_reversed(_comparable(x)), dim, keepdim)).to(x.dtype)


@lowering(aten.min.dim)
def min_by_max(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Reverse the order of the values, and take `max`, which finds the same place among ties."""
    values, indices = _reversed(_comparable(x)).max(dim, keepdim)
    return _reversed(values).to(x.dtype), indices


@lowering(aten.any.dims)
def any_by_axis(x: Tensor, dim: Sequence[int] | int | None, keepdim: bool) -> Tensor:
    """Take `any` along each axis in turn."""
    found = x.bool()
    for axis in [] if dim == [] else _axes(x, dim):
        found = found.any(axis, keepdim)
    return found.to(torch.uint8) if x.dtype == torch.uint8 else found


def _moments(x: Tensor, dim: Sequence[int] | None, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    axes, x = _axes(x, dim), widened(x)
    mean = x.mean(axes, keepdim=True)
    deviations = (x - mean).abs() if x.is_complex() else x - mean
    squares = (deviations * deviations).sum(axes, keepdim)
    count, correction = math.prod(x.shape[axis] for axis in axes), 1 if correction is None else correction
    freedom = max(count - correction, 0) if is_static(count) else (squares.new_full((), count) - correction).relu()
    return squares / freedom, mean.reshape(squares.shape)


@lowering(aten.var_mean.correction, name="two_passes")
def var_mean(x: Tensor, dim: Sequence[int] | None, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Take the mean, and then sum the squared distances from it."""
    variance, mean = _moments(x, dim, correction, keepdim)
    return variance.to(x.dtype.to_real()), mean.to(x.dtype)


@lowering(aten.std_mean.correction, name="two_passes")
def std_mean(x: Tensor, dim: Sequence[int] | None, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Take the mean, and then sum the squared distances from it."""
    variance, mean = _moments(x, dim, correction, keepdim)
    return variance.sqrt().to(x.dtype.to_real()), mean.to(x.dtype)


@lowering(aten.var.correction, name="two_passes")
def var(x: Tensor, dim: Sequence[int] | None, correction: float | None, keepdim: bool) -> Tensor:
    """Take the mean, and then sum the squared distances from it."""
    return var_mean(x, dim, correction, keepdim)[0]


@lowering(aten.std.correction, name="two_passes")
def std(x: Tensor, dim: Sequence[int] | None, correction: float | None, keepdim: bool) -> Tensor:
    """Take the mean, and then sum the squared distances from it."""
    return std_mean(x, dim, correction, keepdim)[0]
