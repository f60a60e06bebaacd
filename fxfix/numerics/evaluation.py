"""Run a model for comparison: its outputs, what it did to its inputs, and its gradients."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


def _copy(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        return tensor.detach().clone()
    # Copy the storage, not the elements: strides and offsets are part of what is tested.
    storage = tensor.untyped_storage().clone()
    copy = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return (copy.conj() if tensor.is_conj() else copy).requires_grad_(tensor.requires_grad)


def evaluate(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    parameters: Sequence[Tensor] = (),
) -> dict[str, list[Any]]:
    """Call `function` on copies of its inputs. Gradients are taken for the inputs and parameters that require one."""
    args, kwargs = tree_map_only(Tensor, _copy, (list(args), dict(kwargs or {})))
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    leaves = tree_leaves(function(*args, **kwargs))
    outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor | int | float | complex)]
    sources = [tensor for tensor in (*inputs, *parameters) if tensor.requires_grad]
    results = [output for output in outputs if isinstance(output, Tensor) and output.requires_grad]
    gradients: Sequence[Tensor] = []
    if sources and results:
        # Random weights: under a plain sum, a gradient that lands in the wrong place could go unseen.
        generator = torch.Generator().manual_seed(0)
        weights = [torch.randn(r.shape, dtype=r.dtype, generator=generator).to(r.device) for r in results]
        gradients = torch.autograd.grad(results, sources, weights, materialize_grads=True)
    found = {"outputs": outputs, "inputs": inputs, "gradients": list(gradients)}
    detached: dict[str, list[Any]] = tree_map_only(Tensor, Tensor.detach, found)
    return detached
