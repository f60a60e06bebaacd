"""Views, copies and factories."""

import torch
from torch import Tensor

from fxfix.patterns.fault import Example
from fxfix.patterns.toolkit import aten, is_static
from fxfix.patterns.unconverted import unconverted

SHAPES = unconverted(
    "shape",
    "roll, diagonal, and some other views and factories",
    Example(lambda x: x.roll((2, -1), (0, 1)), lambda: [torch.randn(4, 5, requires_grad=True)]),
)


@SHAPES.cure_for(aten.roll.default)
def roll_by_slices(x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    """Swap two slices along each axis."""
    if not dims:
        return roll_by_slices(x.flatten(), shifts, [0]).reshape(x.shape)
    if x.numel() == 0 or x.dim() == 0:
        return x
    for shift, axis in zip(shifts, dims, strict=True):
        size = x.shape[axis]
        if not is_static(size, shift):  # slices would be guarded on where the cut falls
            x = x.index_select(axis, (torch.arange(size, device=x.device) - shift).remainder(size))
        elif cut := -shift % size:
            x = torch.cat([x.narrow(axis, cut, size - cut), x.narrow(axis, 0, cut)], axis)
    return x
