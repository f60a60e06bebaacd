"""PyTorch's own ways of writing an operator in others."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from fxfix.internals import decomposition_table
from fxfix.patterns.fault import Call, Decline, operator_name
from fxfix.patterns.lowerings.prims import prims_to_aten
from fxfix.patterns.operators import is_composite, is_random

Decomposition = Callable[[Sequence[Any], Mapping[str, Any]], Any]


def decompositions_of(call: Call) -> Iterator[Decomposition]:
    """Each takes the arguments and keyword arguments, and may decline."""
    op = call.op
    if op in prims_to_aten():
        yield functools.partial(_called, prims_to_aten()[op])
        return
    # An operator that has an NPU kernel reaches a graph whole, though PyTorch defines it by others.
    if is_composite(op):
        yield functools.partial(_called, functools.partial(_composed, op))
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable or op not in decomposition_table:
        if not is_composite(op):
            yield functools.partial(_decline, "PyTorch has none")
    # torchair overwrites dropout's decompositions with placeholders, and others draw different random numbers.
    elif is_random(op, call.args, call.kwargs) or "dropout" in operator_name(op):
        yield functools.partial(_decline, "random operators are never decomposed")
    elif _gives_only_shapes(decomposition_table[op]):
        yield functools.partial(_decline, "the vendor has replaced it with a fake kernel")
    else:
        yield functools.partial(_called, decomposition_table[op])


def _gives_only_shapes(function: Callable[..., Any]) -> bool:
    """NPU inductor puts fake kernels in PyTorch's table of decompositions. torchair's for batch norm does compute."""
    is_inductors = str(getattr(function, "__module__", "")).startswith("torch_npu._inductor")
    return is_inductors and getattr(function, "__name__", "").startswith("meta_")


def _composed(op: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():  # a tracer's function mode would call the operator itself again
        return op.decompose(*args, **kwargs)


def _called(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    # FX's lists are immutable, and some decompositions write to theirs.
    result = function(*(list(arg) if isinstance(arg, list) else arg for arg in args), **kwargs)
    if result is NotImplemented:
        raise Decline("PyTorch's does not cover these arguments")
    return result


def _decline(reason: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    raise Decline(reason)
