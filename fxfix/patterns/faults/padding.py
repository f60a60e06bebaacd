"""Padding."""

import torch
import torch.nn.functional as F

from fxfix.patterns.fault import GE, Example, Fault, ReadInSource, Scope
from fxfix.patterns.lowerings.padding import add_to_sources, read_from_sources
from fxfix.patterns.toolkit import aten, is_static

REPLICATION_PAD_1D = Fault(
    "replication_pad_1d",
    op=[aten.replication_pad1d.default, aten.replication_pad1d_backward.default],
    when=lambda x, padding: x.dim() == 2 or (is_static(*padding) and padding[0] == -padding[1] != 0),
    reason="the 1D converters assume a batch axis, and take amounts that cancel for no padding at all",
    applies=Scope(routes={GE}),
    evidence=ReadInSource("torchair, ge_converter/aten/replication_pad1d.py and replication_pad1d_backward.py"),
    examples=[Example(lambda x: F.pad(x, [1, 2], "replicate"), lambda: [torch.randn(4, 5, requires_grad=True)])],
)


REPLICATION_PAD_1D.cure_for(aten.replication_pad1d.default)(read_from_sources)
REPLICATION_PAD_1D.cure_for(aten.replication_pad1d_backward.default)(add_to_sources)
