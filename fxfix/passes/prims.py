"""Bring `prims`, where PyTorch's decompositions end, back to ATen."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten: Any = torch.ops.aten


def _broadcast_in_dim(x: Tensor, shape: list[int], dimensions: list[int]) -> Tensor:
    for axis in range(len(shape)):
        if axis not in dimensions:
            x = x.unsqueeze(axis)
    return x.expand(shape)


_BY_NAME: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "convert_element_type": lambda x, dtype: aten._to_copy(x, dtype=dtype),
    "transpose": aten.permute,
    "view_of": aten.alias,
}


@functools.cache
def prims_to_aten() -> dict[Any, Callable[..., Any]]:
    return {getattr(torch.ops.prims, name).default: function for name, function in _BY_NAME.items()}
