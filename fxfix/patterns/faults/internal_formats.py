"""Tensors that torch_npu keeps in one of the chip's own layouts, as it may a convolution's weights."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from fxfix.patterns.fault import ACLNN, Call, Documented, Example, Fault, Reported, Scope
from fxfix.patterns.toolkit import aten

_PLAIN_FORMATS = (0, 1, 2, 27, 30)  # aclFormat: NCHW, NHWC, ND, NDHWC and NCDHW


def _has_internal_format(x: Sequence[Tensor], call: Call) -> bool:
    if call.graph_routes:  # a trace does not know, so what looks like a convolution's weight counts
        return any(tensor.dim() >= 4 for tensor in x)
    format_of = sys.modules["torch_npu"].get_npu_format
    return any(tensor.device.type == "npu" and int(format_of(tensor)) not in _PLAIN_FORMATS for tensor in x)


FOREACH_FORMAT = Fault(
    "foreach_format",
    op=aten._foreach_norm.Scalar,
    when=_has_internal_format,
    reason="the norm of many tensors at once, as in gradient clipping, refuses the chip's internal formats",
    applies=Scope(routes={ACLNN}, families={"A2", "A3"}),
    evidence=[
        Reported("https://github.com/ultralytics/ultralytics/pull/22270"),
        Documented("CANN ops-nn, foreach/foreach_norm/docs/aclnnForeachNorm.md"),
    ],
    symptoms=[r"(?P<kernel>aclnnForeachNorm)\b[\s\S]{0,600}(?i:format)"],
    examples=[Example(lambda *grads: torch._foreach_norm(grads), lambda: [torch.randn(4, 3, 2, 2), torch.randn(4)])],
)


@FOREACH_FORMAT.cure
def norm_of_each(x: Sequence[Tensor], ord: float, dtype: torch.dtype | None) -> list[Tensor]:
    """Take one norm for each tensor."""
    return [torch.linalg.vector_norm(tensor, ord, dtype=dtype) for tensor in x]
