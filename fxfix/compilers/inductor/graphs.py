"""A graph together with the branches inside it, such as those of `torch.cond`."""

from torch.fx import GraphModule

from fxfix.passes import nodes


def graphs_in(gm: GraphModule) -> list[GraphModule]:
    return [module for module in gm.modules() if isinstance(module, GraphModule)]


def copy_with_branches(gm: GraphModule) -> GraphModule:
    """Inductor edits the graph that it is given, and its branches."""
    copy = nodes.copy_graph(gm)
    for name, branch in list(copy.named_children()):
        if isinstance(branch, GraphModule):
            setattr(copy, name, copy_with_branches(branch))
    if hasattr(gm, "_has_frozen_params"):
        copy._has_frozen_params = gm._has_frozen_params
    return copy
