"""Operators that NPU inductor's own decompositions get wrong."""

import torch
from torch import Tensor

from fxfix.patterns.fault import INDUCTOR, Call, Example, Fault, ReadInSource, Scope
from fxfix.patterns.lowerings.special import erfc_by_polynomial
from fxfix.patterns.toolkit import along, aten, not_wrapping


def _is_not_made_of_exp(call: Call) -> bool:
    parts = call.lowered()
    return parts is not None and not any(part.type == "aten.exp.default" for part in parts)


ERFC_DECOMPOSITION = Fault(
    "erfc_decomposition",
    op=aten.erfc.default,
    reason="NPU inductor computes erfc(x) as 1 - exp(x)",
    applies=Scope(routes={INDUCTOR}),
    mended=_is_not_made_of_exp,
    evidence=ReadInSource("torch_npu 2.6.0, 2.8.0 and 2.12.0, torch_npu/_inductor/decomposition.py"),
    examples=[Example(torch.erfc, lambda: [torch.linspace(-3, 9, 24).view(4, 6).requires_grad_()])],
)


ERFC_DECOMPOSITION.cure(erfc_by_polynomial)


def _can_be_called(call: Call) -> bool:
    try:
        return call.lowered() is not None
    except TypeError:
        return False


SCATTER_DECOMPOSITION = Fault(
    "scatter_decomposition",
    op=aten.scatter.src,
    reason="NPU inductor's decomposition of scatter has one parameter too many, so it raises on every call",
    applies=Scope(routes={INDUCTOR}),
    mended=_can_be_called,
    evidence=ReadInSource("torch_npu 2.6.0, torch_npu/_inductor/decomposition.py"),
    symptoms=[r"scatter_src\(\) missing 1 required positional argument"],
    examples=[
        Example(
            lambda x, index, source: x.scatter(-1, index, source),
            lambda: [torch.randn(4, 5, requires_grad=True), torch.tensor([[4, 0], [1, 2], [3, 1]]), torch.randn(4, 3)],
        )
    ],
)


@SCATTER_DECOMPOSITION.cure
def scatter_by_index_put(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """Spell out the other axes' indices, and use index_put."""
    if index.numel() == 0:
        return x.clone()
    target, index, src = torch.atleast_1d(x, index, src)
    indices = [along(torch.arange(size, device=x.device), axis, index.dim()) for axis, size in enumerate(index.shape)]
    indices[dim] = not_wrapping(index, target.shape[dim])
    result: Tensor = target.index_put(tuple(indices), src[tuple(map(slice, index.shape))])
    return result.view(x.shape)
