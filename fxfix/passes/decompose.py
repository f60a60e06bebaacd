"""Rung 3: PyTorch's own decompositions, for a node that the compiler will not take."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.fx import GraphModule, Node

from fxfix.graph import layout
from fxfix.graph.nodes import calls, is_random, tensors_in, value_of, viewed_node, written_nodes
from fxfix.graph.tracing import trace
from fxfix.patterns.fault import Decline, operator_name
from fxfix.patterns.lowerings import check_memory
from fxfix.patterns.lowerings.prims import prims_to_aten

_MAX_NODES = 1000


def is_composite(op: Any) -> bool:
    """Is the operator defined by other operators? AOTAutograd leaves none such, but `torch.export` does."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return isinstance(op, torch._ops.OpOverload) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def _decomposition(op: Any) -> Callable[..., Any] | None:
    if op in prims_to_aten():
        return prims_to_aten()[op]
    return op.decompose if is_composite(op) else decomposition_table.get(op)


def decompose(node: Node, keep_alias: bool) -> GraphModule:
    """The node in simpler ATen operators. Raises `Decline` if there is no good way."""
    function = _decomposition(node.target)
    if function is None or written_nodes(node):
        raise Decline("PyTorch has none")
    # torchair overwrites dropout's decompositions with placeholders, and others draw different random numbers.
    if (is_random(node) or "dropout" in operator_name(node.target)) and not is_composite(node.target):
        raise Decline("random operators are never decomposed")

    def decomposed(args: Any, kwargs: Any) -> Any:
        # FX's lists are immutable, and some decompositions write to theirs.
        result = function(*(list(arg) if isinstance(arg, list) else arg for arg in args), **kwargs)
        if result is NotImplemented:
            raise Decline("PyTorch's does not cover these arguments")
        return result

    gm = trace(decomposed, node, keep_alias, prims_to_aten())
    _check_worthwhile(gm, node)
    return gm


def _check_worthwhile(gm: GraphModule, node: Node) -> None:
    parts = calls(gm.graph)
    if len(parts) > _MAX_NODES:
        raise Decline(f"it unrolls into {len(parts)} nodes")
    around = sum(_elements(n) for n in (node, *node.all_input_nodes))
    for part in parts:
        if viewed_node(part) is None:
            check_memory(_elements(part), around)
        if operator_name(part.target).startswith("aten.as_strided") and isinstance(part.args[0], Node):
            source = value_of(part.args[0])
            if not layout.is_contiguous(source) or layout.hint(source.storage_offset()):
                raise Decline("it reads strides, which a compiled graph does not keep")


def _elements(node: Node) -> int:
    return sum(math.prod(map(layout.hint, tensor.shape)) for tensor in tensors_in(value_of(node)))
