"""A graph of one call."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule
from torch.fx.node import map_aggregate

from fxfix.graph import meta
from fxfix.graph.nodes import SYMBOLIC


def graph_of_call(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[GraphModule, list[Any]]:
    """`op(*args, **kwargs)` on fake arguments, and the graph's inputs: their tensors and symbolic numbers."""
    graph, inputs = Graph(), list[Any]()

    def as_node(value: Any) -> Any:
        if not isinstance(value, (torch.Tensor, *SYMBOLIC)):
            return value
        inputs.append(value)
        placeholder = graph.placeholder(f"input{len(inputs)}")
        placeholder.meta[meta.VALUE] = value
        return placeholder

    node = graph.call_function(op, map_aggregate(tuple(args), as_node), dict(map_aggregate(dict(kwargs), as_node)))
    result = node.meta[meta.VALUE] = op(*args, **kwargs)
    picked = []
    for index, value in enumerate(result if isinstance(result, list | tuple) else ()):
        picked.append(graph.call_function(operator.getitem, (node, index)))
        picked[-1].meta[meta.VALUE] = value
    graph.output(tuple(picked) or node)
    return GraphModule(torch.nn.Module(), graph), inputs
