"""Read a fake tensor's memory layout without adding guards."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_TYPICAL_SIZE = 8191  # stands for a size that depends on data, and so has no example value


def hint(size: Any) -> int:
    """The example value of a size. Use it only for choices that are right either way."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    if size.node.hint is not None:
        return int(size.node.hint)
    expression = size.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _TYPICAL_SIZE)))


def is_dense_in(tensor: Tensor, order: Sequence[int]) -> bool:
    """Would the tensor be contiguous with its axes in this order?"""
    expected = 1
    for axis in reversed(order):
        size = hint(tensor.shape[axis])
        if size != 1 and hint(tensor.stride(axis)) != expected:
            return any(hint(size) == 0 for size in tensor.shape)
        expected *= size
    return True


def is_contiguous(tensor: Tensor) -> bool:
    return is_dense_in(tensor, range(tensor.dim()))


def storage_order(tensor: Tensor) -> list[int]:
    """The axes from the outermost in memory to the innermost."""
    axes = list(range(tensor.dim()))
    if is_contiguous(tensor) or any(hint(stride) == 0 for stride in tensor.stride()):
        return axes
    return sorted(axes, key=lambda axis: -hint(tensor.stride(axis)))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def same_strides(left: Tensor, right: Tensor) -> bool:
    triples = zip(left.shape, left.stride(), right.stride(), strict=True)
    return all(hint(size) <= 1 or hint(a) == hint(b) for size, a, b in triples)
