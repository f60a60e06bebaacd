"""Rung 5: one call on the CPU."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfix.eager.forms import Form
from fxfix.internals import tree_leaves, tree_map, tree_map_only
from fxfix.patterns import kernels, operators

_CPU = torch.device("cpu")


def can_run(form: Form, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    op = form.op
    has_generator = any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values()))  # it is the NPU's
    is_known = kernels.has_kernel(op, "CPU") or kernels.is_made_of_others(op)
    return is_known and (operators.can_run_on_cpu(op) or _keeps_mask_off_the_npu(form, args)) and not has_generator


def _keeps_mask_off_the_npu(form: Form, args: Sequence[Any]) -> bool:
    """On the CPU dropout's mask is booleans, which the NPU's kernels would misread. They refuse these dtypes first."""
    if not operators.has_packed_mask(form.op):
        return False
    first, *rest = (getattr(arg, "dtype", None) for arg in args)
    return first in (torch.float64, torch.complex64, torch.complex128) and torch.uint8 not in rest


def _resolved(tensor: Tensor) -> Tensor:
    """Between devices, torch_npu conjugates a strided lazy conjugate twice."""
    return tensor.resolve_conj().resolve_neg()


def run_on_cpu(form: Form, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Whatever the call writes is written on the NPU too, and whatever PyTorch raises is raised."""
    places = [
        leaf.device if isinstance(leaf, Tensor) else leaf for leaf in tree_leaves((kwargs.get("device"), args, kwargs))
    ]
    device = next(place for place in places if isinstance(place, torch.device) and place.type != "cpu")
    copies: dict[int, Tensor] = {}  # one for each tensor, however often it is passed

    def moved(value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in copies:
                copies[id(value)] = _resolved(value).cpu()
            return copies[id(value)]
        return _CPU if isinstance(value, torch.device) else value

    cpu_args, cpu_kwargs = tree_map(moved, (args, kwargs))
    result = form.op(*cpu_args, **cpu_kwargs)
    for tensor in tree_leaves(form.written(args, kwargs)):
        if isinstance(tensor, Tensor):
            copy = copies[id(tensor)]
            (tensor if tensor.shape == copy.shape else tensor.resize_(copy.shape)).copy_(copy)
    if form.plain is not form.op:
        return form.returned(args, kwargs, result)
    return form.write(tree_map_only(Tensor, lambda tensor: _resolved(tensor).to(device), result), args, kwargs)
