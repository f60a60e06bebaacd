"""The `_foreach` family, which optimizers and gradient clipping are written in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxfix.patterns.fault import Call
from fxfix.patterns.kernels import overloads_of
from fxfix.patterns.lowering import lowering
from fxfix.patterns.toolkit import aten, widened

_PREFIX = "_foreach_"
_PACKETS = {name.rstrip("_") for name in dir(torch) if name.startswith(_PREFIX)}
_OVERLOADS = [op for name in sorted(_PACKETS) for op in overloads_of(f"aten.{name}")]
FOREACH = [op for op in _OVERLOADS if not op._schema.is_mutable]


def _added_with_factor(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(x: Tensor, first: Tensor, second: Tensor, factor: Any) -> Tensor:
        if not isinstance(factor, Tensor):
            return op(x, first, second, value=factor)
        first = widened(first)
        return op(widened(x), first * factor.to(first.device, first.dtype), widened(second))

    return call


def _extreme(of_tensors: Callable[..., Tensor], with_number: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, other: (of_tensors if isinstance(other, Tensor) else with_number)(x, other)


# Those that are not the function of the same name, with the same arguments in the same order.
_IRREGULAR: dict[str, Callable[..., Tensor]] = {
    "add": lambda x, other, alpha=1: torch.add(x, other, alpha=alpha),
    "sub": lambda x, other, alpha=1: torch.sub(x, other, alpha=alpha),
    "addcdiv": _added_with_factor(torch.addcdiv),
    "addcmul": _added_with_factor(torch.addcmul),
    "clone": lambda x, memory_format: x.clone(),
    "copy": aten.copy,
    "maximum": _extreme(torch.maximum, torch.clamp_min),
    "minimum": _extreme(torch.minimum, torch.clamp_max),
    "norm": lambda x, order, dtype: torch.linalg.vector_norm(x, order, dtype=dtype),
    "powsum": lambda x, order, dtype: widened(x.to(dtype or x.dtype)).abs().pow(order).sum(),
    "zero": torch.zeros_like,
}


@lowering(*FOREACH)
def one_tensor_at_a_time(call: Call, **arguments: Any) -> list[Tensor]:
    """Apply the plain operator to each tensor of the list."""
    name = call.op.overloadpacket.__name__.removeprefix(_PREFIX)
    function = _IRREGULAR.get(name) or getattr(torch, name)
    columns = [
        value if isinstance(value, list) or key == "scalars" else [value] * len(call.result)
        for key, value in arguments.items()
    ]
    return [function(*(column[at] for column in columns)).to(like.dtype) for at, like in enumerate(call.result)]
