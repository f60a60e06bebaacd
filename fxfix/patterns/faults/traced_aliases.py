"""Older names of `torch.linalg`'s functions, to which torch_npu gives kernels of their own."""

from typing import Any

import torch
from torch import Tensor

from fxfix.patterns.fault import Example, Fault, ReadInSource, Trigger
from fxfix.patterns.toolkit import aten

TRACED_SLOGDET = Fault(
    "traced_slogdet",
    trigger=Trigger.TRACING,
    reason="torch_npu runs its real kernel for `slogdet` on the fake tensors of a trace, which have no memory",
    evidence=ReadInSource("op-plugin, op_plugin/config/op_plugin_functions.yaml"),
    examples=[Example(lambda x: tuple(x.slogdet()), lambda: [torch.eye(2) + torch.rand(2, 2) / 2])],
)


@TRACED_SLOGDET.cure_for(aten.slogdet.default)
def slogdet_by_linalg(x: Tensor) -> Any:
    """Trace `torch.linalg.slogdet`, as PyTorch does for other devices."""
    return tuple(torch.linalg.slogdet(x))
