"""Rung 5: run some nodes on the CPU."""

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from fxfix.graph import meta, nodes
from fxfix.graph.nodes import Place

aten = torch.ops.aten
_CPU = torch.device("cpu")


def offload(gm: GraphModule) -> None:
    """Add the copies to and from the CPU. A chain stays there: on its way through an NPU, float64 would be narrowed."""
    graph = gm.graph
    sent: dict[Node, Node] = {}

    def moved(source: Node, device: torch.device) -> Node:
        copy = graph.call_function(aten._to_copy.default, (source,), {"device": device})
        copy.meta[meta.VALUE] = nodes.value_of(source)  # as it was traced
        return copy

    def on_cpu(source: Node) -> Node:
        if nodes.place_of(source) is Place.CPU or _device(source) in (None, _CPU):
            return source
        if source not in sent:
            sent[source] = moved(source, _CPU)
        return sent[source]

    for node in list(graph.nodes):
        if nodes.written_nodes(node):
            sent.clear()
        if node.op != "call_function" or nodes.place_of(node) is not Place.CPU:
            continue
        with graph.inserting_before(node):
            node.args, node.kwargs = map_arg((node.args, node.kwargs), on_cpu)
        if "device" in node.kwargs:
            node.update_kwarg("device", _CPU)
        device = _device(node)
        if device not in (None, _CPU) and (readers := {u for u in node.users if nodes.place_of(u) is not Place.CPU}):
            with graph.inserting_after(node):
                node.replace_all_uses_with(moved(node, device), readers.__contains__)


def _device(node: Node) -> Any:
    value = nodes.value_of(node)
    return value.device if isinstance(value, torch.Tensor) else None
