"""Eager on the CPU has more than one answer for some programs. These modes make it give its others.

A result that differs from eager's first answer and equals another is counted apart: not as right, and not as wrong.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fxfix.patterns.numbers import HALVES
from fxfix.patterns.toolkit import widened

aten = torch.ops.aten
_TWO_LOOPS = (aten.elu_backward, aten.hardswish_backward, aten.hardtanh_backward)
_LANES = 128  # a multiple of what any vector loop takes in one turn


class WholeVectors(TorchDispatchMode):
    """An elementwise kernel has a vector loop and a scalar one for the rest, and at NaN some gradients' two disagree.

    This pads the operands until the vector loop takes every element, as it takes nearly all of a large tensor.
    """

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.overloadpacket not in _TWO_LOOPS or not result.numel():
            return result

        def padded(x):
            return x.expand(result.shape).flatten().repeat(_LANES)

        padded_args = tree_map_only(torch.Tensor, padded, args)
        return result.copy_(op(*padded_args, **kwargs or {})[: result.numel()].view(result.shape))


class WideSteps(TorchFunctionMode):
    """Each call in half precision computes in float32 and rounds once. Some of the CPU's kernels round as they add."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if not isinstance(result, torch.Tensor) or result.dtype not in HALVES or not result.numel():
            return result
        if any(torch._C._is_alias_of(result, x) for x in given) or all(x.dtype not in HALVES for x in given):
            return result
        wide_args, wide_kwargs = tree_map_only(torch.Tensor, widened, (args, kwargs or {}))
        return function(*wide_args, **wide_kwargs).to(result.dtype)


OTHER_KERNELS = (WholeVectors, WideSteps)
