"""Constants, in the form that each route needs."""

import torch
from torch.fx import GraphModule, Node

from fxfix.graph import meta, nodes
from fxfix.graph.tracing import fake_mode_of, faking, fresh
from fxfix.internals import disable_current_modes

aten = torch.ops.aten


def _constants(gm: GraphModule) -> list[Node]:
    attributes = gm.graph.find_nodes(op="get_attr")
    return [node for node in attributes if isinstance(nodes.attribute_of(node), torch.Tensor)]


def make_constants_dense(gm: GraphModule) -> bool:
    """GE's Const copies raw storage and ignores strides, and only `lift_fresh_copy` makes one. True if edited."""
    edited = False
    for node in _constants(gm):
        constant = nodes.attribute_of(node)
        if not constant.is_contiguous() or constant.untyped_storage().nbytes() != constant.nbytes:
            with disable_current_modes():
                dense = constant.clone(memory_format=torch.contiguous_format)
            node.target = f"_fxfix_dense_{node.name}"
            gm.register_buffer(node.target, dense)
            edited = True
        if any(user.target is not aten.lift_fresh_copy.default for user in node.users):
            with gm.graph.inserting_after(node):
                lifted = gm.graph.call_function(aten.lift_fresh_copy.default, (node,))
            with faking(fake_mode_of([user.meta.get(meta.VALUE) for user in node.users])):
                lifted.meta[meta.VALUE] = fresh(aten.lift_fresh_copy.default(nodes.attribute_of(node)))
            node.replace_all_uses_with(lifted, lambda user: user.target is not aten.lift_fresh_copy.default)
            edited = True
    return edited


def move_constants_once(gm: GraphModule) -> None:
    """Outside a GE graph, a cure's table would be copied, and sent to the device, on every call."""
    for node in _constants(gm):
        if not str(node.target).startswith("_fxfix_constant"):
            continue
        copies = [user for user in node.users if user.target is aten.lift_fresh_copy.default]
        for copy in copies:
            for moved in [user for user in copy.users if user.target is aten._to_copy.default]:
                wanted = nodes.value_of(moved)
                with disable_current_modes():
                    gm.register_buffer(f"_fxfix_{moved.name}", nodes.attribute_of(node).to(wanted.device, wanted.dtype))
                with gm.graph.inserting_before(moved):
                    _replace_if_private(moved, gm.graph.get_attr(f"_fxfix_{moved.name}"))
            _replace_if_private(copy, node)


def _replace_if_private(copy: Node, shared: Node) -> None:
    """The caller must never get, or write to, the one shared table."""
    if not any(user.op == "output" or nodes.written_nodes(user) for user in copy.users):
        shared.meta.setdefault(meta.VALUE, nodes.value_of(copy))
        copy.replace_all_uses_with(shared)
        copy.graph.erase_node(copy)
