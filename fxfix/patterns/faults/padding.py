"""Padding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfix.patterns.converted import lowers_with
from fxfix.patterns.fault import GE, Call, Example, Fault, ReadInSource, Scope
from fxfix.patterns.lowerings.padding import add_to_sources, read_from_sources
from fxfix.patterns.toolkit import aten, is_static


def _is_mended(x: Tensor, call: Call) -> bool:
    lowered = call.lowered() or ()
    axes = x.dim() + sum(len(op.attrs["axes"]) for op in lowered if op.type == "Unsqueeze")
    if lowers_with(call, "PadV3", "PadV3Grad"):
        return x.dim() == 2 and axes == 4  # as many as it is given amounts for
    return any(op.type not in ("Data", "Unsqueeze", "Identity", "TensorMove", "NetOutput") for op in lowered)


REPLICATION_PAD_1D = Fault(
    "replication_pad_1d",
    op=[aten.replication_pad1d.default, aten.replication_pad1d_backward.default],
    when=lambda x, padding: x.dim() == 2 or (is_static(*padding) and padding[0] == -padding[1] != 0),
    mended=_is_mended,
    reason="the 1D converters assume a batch axis, and take amounts that cancel for no padding at all",
    applies=Scope(routes={GE}),
    evidence=ReadInSource("torchair, ge_converter/aten/replication_pad1d.py and replication_pad1d_backward.py"),
    examples=[Example(lambda x: F.pad(x, [1, 2], "replicate"), lambda: [torch.randn(4, 5, requires_grad=True)])],
)


REPLICATION_PAD_1D.cure_for(aten.replication_pad1d.default)(read_from_sources)
REPLICATION_PAD_1D.cure_for(aten.replication_pad1d_backward.default)(add_to_sources)
