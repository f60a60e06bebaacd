"""Faster fake kernels, with the same output as PyTorch's."""

from collections.abc import Sequence
from typing import Any

import torch
import torch._decomp
import torch._subclasses.fake_impls
from torch import Tensor
from torch._prims_common import canonicalize_dim

from fxfix.compilers.adapter import private


def _unfold_backward(grad_in: Tensor, input_sizes: Sequence[int], dim: int, size: int, step: int) -> Tensor:
    """PyTorch finds this shape by running a decomposition that, for a batched `istft`, loops `n_fft` times."""
    torch._check_value(step > 0, lambda: f"step is {step} but must be > 0")
    canonicalize_dim(len(input_sizes), dim)
    return grad_in.new_empty(input_sizes)


def _on_fake_tensors(mode: Any, op: Any, *args: Any, **kwargs: Any) -> Tensor:
    with mode:
        return _unfold_backward(*args, **kwargs)


def install() -> None:
    """Idempotent. Real tensors, and the decomposition that inductor compiles, are not touched."""
    op = torch.ops.aten.unfold_backward.default
    # The first entry stops fake tensors from running the decomposition. The second is what they run instead.
    private(torch._decomp, "meta_table")[op] = _unfold_backward
    private(torch._subclasses.fake_impls, "op_implementations_dict")[op] = _on_fake_tensors
