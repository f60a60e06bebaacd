"""PyTorch conjugates and negates lazily, with a flag on the tensor. GE reads memory, and would miss the flag.

A cure mends each such node. What no cure can see is mended here: flags on inputs, and conjugates of Python numbers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxfix.graph import meta, nodes
from fxfix.graph.tracing import fake_mode_of, faking
from fxfix.passes.protocol import Runner

aten = torch.ops.aten


def fold_conjugated_numbers(gm: GraphModule) -> None:
    """The gradient of `x * 1j` conjugates the number as a complex128 tensor, which no chip takes."""
    for node in gm.graph.find_nodes(op="call_function", target=aten._conj.default):
        if isinstance(node.args[0], complex):
            _replace_by_number(node, node.args[0].conjugate())
            gm.recompile()


def _replace_by_number(node: Node, number: complex) -> None:
    for user in list(node.users):
        if user.target is aten.clone.default:
            _replace_by_number(user, number)
        elif user.target in (aten.mul.Tensor, aten.div.Tensor) and user.args[1] is node:
            user.update_arg(1, number)
    if not node.users:
        node.graph.erase_node(node)


def _resolved(value: Any) -> Any:
    return value.resolve_conj().resolve_neg() if isinstance(value, Tensor) else value


def with_resolved_inputs(
    gm: GraphModule, example_inputs: Sequence[Any], compile_graph: Callable[[Sequence[Any]], Runner]
) -> Runner:
    """Compile for inputs without such flags, and resolve any flag before each call."""
    placeholders, examples = gm.graph.find_nodes(op="placeholder"), list(example_inputs)
    # A gradient may arrive with a flag that its example did not have, so every complex input is looked at.
    flagged = {
        index
        for index, value in enumerate(map(nodes.value_of, placeholders))
        if isinstance(value, Tensor) and (value.is_complex() or value.is_neg())
    }
    if not flagged:
        return compile_graph(examples)
    written = nodes.written_bases(gm.graph)
    flagged = {index for index in flagged if placeholders[index] not in written}
    for index in flagged:
        value = nodes.value_of(placeholders[index])
        if value.is_conj() or value.is_neg():
            with faking(fake_mode_of(value)):
                examples[index] = placeholders[index].meta[meta.VALUE] = _resolved(value)
    runner = compile_graph(examples)
    return lambda *args: runner(*(_resolved(arg) if index in flagged else arg for index, arg in enumerate(args)))
