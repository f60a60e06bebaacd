"""Pairwise distances."""

from typing import Any

import torch
from torch import Tensor

from fxfix.patterns.fault import ACLNN, Example, Fault, ReadInSource, Scope
from fxfix.patterns.toolkit import aten

_BACKWARD = aten._cdist_backward.default

CDIST_GRADIENT_STRIDES = Fault(
    "cdist_gradient_strides",
    op=_BACKWARD,
    when=lambda x1, x2: not (x1.is_contiguous() and x2.is_contiguous()),
    reason="torch_npu's `cdist` saves its points as they are, and its gradient takes contiguous ones only",
    applies=Scope(routes={ACLNN}),
    evidence=ReadInSource("op-plugin, op_plugin/ops/aclops/CdistBackwardKernelNpu.cpp"),
    symptoms=[r"_cdist_backward requires X[12] to be contiguous"],
    examples=[
        Example(
            lambda x, y: torch.cdist(x.t(), y, 1),
            lambda: [torch.randn(5, 4, requires_grad=True), torch.randn(3, 5)],
        )
    ],
)


@CDIST_GRADIENT_STRIDES.cure
def contiguous_points(grad: Tensor, x1: Tensor, x2: Tensor, p: float, cdist: Tensor) -> Any:
    """Copy the points first."""
    return _BACKWARD(grad, x1.contiguous(), x2.contiguous(), p, cdist)
