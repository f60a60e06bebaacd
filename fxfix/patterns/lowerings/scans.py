"""Products and running reductions, in a logarithmic number of elementwise steps."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fxfix.patterns.fault import Call
from fxfix.patterns.lowering import lowering
from fxfix.patterns.toolkit import along, aten, is_static, pad_axis, widened

Parts = Sequence[Tensor]


def places_along(x: Tensor, axis: int) -> Tensor:
    """Each element's place on one axis, shaped to broadcast."""
    return along(torch.arange(x.shape[axis], device=x.device), axis, x.dim())


def scan(combine: Callable[[Parts, Parts], Parts], parts: Parts, axis: int) -> Parts:
    """Every prefix under the associative `combine(earlier, later)`. Each step doubles how far back a place has seen."""
    if parts[0].dim() == 0:
        return parts
    size, places = parts[0].shape[axis], places_along(parts[0], axis)
    # A symbolic size is guarded coarsely, or the graph would compile again each time that it doubles.
    steps = max(size - 1, 0).bit_length() if is_static(size) else next(n for n in (8, 16, 24, 40) if size <= 1 << n)
    for reach in (1 << step for step in range(steps)):
        combined = combine([part.roll(reach, axis) for part in parts], parts)
        in_reach = places >= reach
        parts = [
            old if new is old else torch.where(in_reach, new, old) for new, old in zip(combined, parts, strict=True)
        ]
    return parts


def _factors(x: Tensor, dtype: torch.dtype) -> Tensor:
    return widened(x.to(dtype)) if dtype != torch.bool else x.bool().int()


@lowering(aten.cumprod.default)
def cumprod_by_doubling(x: Tensor, dim: int, call: Call) -> Tensor:
    """Multiply by the product 1, 2, 4, ... places back."""
    x = _factors(x, call.result.dtype)
    if x.is_floating_point():  # after a zero, a partial product that overflowed would make NaN
        x = torch.where(((x == 0).cumsum(dim, dtype=torch.int32) > 0) & x.isfinite(), x.sign(), x)
    return scan(lambda earlier, later: [earlier[0] * later[0]], [x], dim)[0].to(call.result.dtype)


@lowering(aten.prod.default, aten.prod.dim_int)
def prod_by_halving(x: Tensor, call: Call, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Multiply the two halves until one element is left."""
    if dim is None or x.dim() == 0:
        x, dim, keepdim = x.flatten(), 0, False
    x = _factors(x, call.result.dtype)
    if not is_static(x.shape[dim]):
        x = x.cumprod(dim).narrow(dim, -1, 1)
    while (size := x.shape[dim]) != 1:
        x = torch.mul(*pad_axis(x, dim, 0, size % 2, 1).chunk(2, dim)) if size else pad_axis(x, dim, 0, 1, 1)
    return (x if keepdim else x.squeeze(dim)).to(call.result.dtype)


@lowering(aten.cummax.default, aten.cummin.default)
def extreme_by_doubling(x: Tensor, dim: int, call: Call) -> Parts:
    """Compare with the extreme 1, 2, 4, ... places back. NaN wins, and so does the later of a tie."""
    beats = torch.ge if call.op is aten.cummax.default else torch.le

    def combine(earlier: Parts, later: Parts) -> Parts:
        wins = beats(later[0], earlier[0]) | (later[0] != later[0])
        return [torch.where(wins, new, old) for old, new in zip(earlier, later, strict=True)]

    places = places_along(x, dim).expand(x.shape) if x.dim() else x.new_zeros((), dtype=torch.int64)
    return scan(combine, [x, places], dim)


@lowering(aten.logcumsumexp.default, aten._logcumsumexp.default)
def logcumsumexp_by_doubling(x: Tensor, dim: int) -> Tensor:
    """Take `logaddexp` with the total 1, 2, 4, ... places back."""
    return scan(lambda earlier, later: [torch.logaddexp(earlier[0], later[0])], [widened(x)], dim)[0].to(x.dtype)
