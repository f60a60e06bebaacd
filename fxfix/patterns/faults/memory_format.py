"""Copies into a memory format. GE has no strides, so to it a format means nothing."""

from typing import Any

import torch
from torch import Tensor

from fxfix.patterns.fault import GE, Call, Example, Fault, ReadInSource, Scope, Trigger
from fxfix.patterns.toolkit import aten

MEMORY_FORMAT = Fault(
    "memory_format",
    when=lambda memory_format: memory_format not in (None, torch.contiguous_format),
    trigger=Trigger.REFUSAL,
    reason="torchair copies into the contiguous memory format only",
    applies=Scope(routes={GE}),
    evidence=ReadInSource("torchair, ge_converter/aten/clone.py, _to_copy.py and empty_like.py"),
    examples=[Example(lambda x: x.contiguous(memory_format=torch.channels_last), lambda: [torch.randn(2, 3, 4, 5)])],
)


@MEMORY_FORMAT.cure_for(aten.clone.default)
def plain_copy(x: Tensor) -> Tensor:
    """Copy with the axes permuted into their order in memory."""
    return x  # every cure's result is copied into the layout of the node that it replaces


@MEMORY_FORMAT.cure_for(
    aten._to_copy.default,
    aten.empty_like.default,
    aten.zeros_like.default,
    aten.ones_like.default,
    aten.full_like.default,
)
def without_format(x: Tensor, memory_format: torch.memory_format, call: Call, **rest: Any) -> Any:
    """Leave the format out, and permute the axes into their order in memory."""
    return call.op(x, **rest)
