"""Dtypes that a converter passes on to a GE operator that has no kernel for them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxfix.internals import tree_map
from fxfix.patterns.calls import call_with, lowers_without
from fxfix.patterns.converted import IN_GE, PROTOTYPES, casts
from fxfix.patterns.fault import Call, Decline, Documented, Example, Fault
from fxfix.patterns.numbers import common_dtype, is_integral, rounded
from fxfix.patterns.toolkit import aten

_EVIDENCE = [PROTOTYPES, Documented("CANN's lists of the kernels for each GE operator")]
_BOOL, _SHORT = (torch.bool,), (torch.uint8, torch.int8, torch.int16)
_INTEGERS = (*_SHORT, torch.int32, torch.int64)


class Gap(NamedTuple):
    """A GE operator, the dtypes that it lacks, and one that it has and that holds every short integer."""

    ge_type: str
    lacks: tuple[torch.dtype, ...]
    instead: torch.dtype = torch.int32


_MASKED_FILL, _REMAINDER = Gap("MaskedFill", (torch.uint8, torch.int16)), Gap("FloorMod", _SHORT)
_CLAMP, _POWER, _SUM = Gap("ClipByValueV2", _BOOL), Gap("Pow", _BOOL), Gap("ReduceSum", _BOOL)
GAPS = {
    aten.addcmul.default: Gap("Addcmul", (torch.bool, torch.int16)),
    aten.avg_pool2d.default: Gap("AvgPoolV2", (torch.int64,)),
    aten.clamp.Tensor: _CLAMP,
    aten.cumsum.default: Gap("Cumsum", _BOOL),
    aten.ge.Scalar: Gap("GreaterEqual", _BOOL),
    aten.masked_fill.Scalar: _MASKED_FILL,
    aten.masked_fill.Tensor: _MASKED_FILL,
    aten.max.default: Gap("ReduceMax", _BOOL),
    aten.max.dim: Gap("ArgMaxWithValue", _BOOL + _SHORT, torch.float32),
    aten.max_pool2d_with_indices.default: Gap("MaxPoolWithArgmaxV1", _INTEGERS, torch.float32),
    aten.max_pool3d_with_indices.default: Gap("MaxPool3DWithArgmaxV2", _INTEGERS, torch.float32),
    aten.maximum.default: Gap("Maximum", (torch.bool, torch.int16)),
    aten.neg.default: Gap("Neg", (torch.uint8, torch.int16)),
    aten.pow.Tensor_Scalar: _POWER,
    aten.pow.Scalar: _POWER,
    aten.remainder.Tensor: _REMAINDER,
    aten.remainder.Scalar: _REMAINDER,
    aten.remainder.Scalar_Tensor: _REMAINDER,
    aten.searchsorted.Tensor: Gap("SearchSorted", _BOOL),
    aten.sgn.default: Gap("Sign", _BOOL),
    aten.sign.default: Gap("Sign", _BOOL),
    aten.sort.default: Gap("Sort", _BOOL, torch.float32),
    aten.sum.default: _SUM,
    aten.sum.dim_IntList: _SUM,
    aten.topk.default: Gap("TopKV2", (torch.bool, torch.uint8, torch.int8), torch.float32),  # k would get x's dtype
}
_OPERANDS = ("x", "other", "tensor1", "tensor2", "min", "max", "value", "exponent", "sorted_sequence")


def _computed_in(call: Call) -> torch.dtype:
    if call.op in (aten.ge.Scalar, aten.searchsorted.Tensor):
        return common_dtype(*call.args[:2])
    dtype: torch.dtype = (call.result if isinstance(call.result, Tensor) else call.result[0]).dtype
    return dtype


def _avoids_gap(call: Call) -> bool:
    gap = GAPS[call.op]
    return lowers_without(call, gap.ge_type) or bool(casts(call, of_inputs=True) - {*gap.lacks})


KERNEL_DTYPE = Fault(
    "ge_kernel_dtype",
    op=list(GAPS),
    when=lambda call: _computed_in(call) in GAPS[call.op].lacks,
    mended=_avoids_gap,
    reason="the GE operator that this converts to has no kernel for bool, or for this integer dtype",
    applies=IN_GE,
    evidence=_EVIDENCE,
    examples=[
        Example(lambda x: tuple(x.max(0)), lambda: [torch.tensor([[True, False], [False, False]])]),
        Example(lambda x: -x % 7, lambda: [torch.arange(5, dtype=torch.uint8)]),
    ],
)


@KERNEL_DTYPE.cure
def compute_in_wider_dtype(call: Call, **arguments: Any) -> Any:
    """Compute in a dtype that holds every value exactly, and cast the result back."""
    dtype, wider = _computed_in(call), GAPS[call.op].instead
    if dtype.itemsize >= wider.itemsize:
        raise Decline(f"{wider} does not hold every {dtype}")
    for name in set(_OPERANDS).intersection(arguments):
        if isinstance(arguments[name], Tensor):
            arguments[name] = arguments[name].to(dtype).to(wider)
        elif isinstance(arguments[name], int | float):
            arguments[name] = int(rounded(arguments[name], dtype))
    if "dtype" in arguments:
        arguments["dtype"] = wider
    result = call_with(call.op, **arguments)
    if isinstance(result, Tensor):
        return result.to(call.result.dtype)
    return tree_map(lambda output, like: output.to(like.dtype), list(result), list(call.result))


_ROUNDINGS = {
    aten.ceil.default: "Ceil",
    aten.floor.default: "Floor",
    aten.round.default: "Round",
    aten.nan_to_num.default: "NanToNum",
    aten.isinf.default: "IsInf",
}

WHOLE_ALREADY = Fault(
    "float_function_of_integers",
    op=list(_ROUNDINGS),
    when=lambda call: is_integral(call.args[0].dtype),
    mended=lambda call: lowers_without(call, _ROUNDINGS[call.op]),
    reason="GE rounds, and looks for infinities, in floating point only",
    applies=IN_GE,
    evidence=_EVIDENCE,
    examples=[Example(lambda x: (x.floor(), x.isinf()), lambda: [torch.arange(3)])],
)


@WHOLE_ALREADY.cure
def known_for_integers(x: Tensor, call: Call) -> Tensor:
    """An integer is whole and finite already."""
    return torch.zeros_like(x, dtype=torch.bool) if call.op is aten.isinf.default else x
