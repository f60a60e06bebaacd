"""Read the graph that torchair hands to GE."""

from typing import Any

from fxfix.patterns.fault import GeOp


def ge_ops(graph_def: Any) -> tuple[GeOp, ...]:
    """Attributes that are numbers, text, lists of integers or a constant's bytes are kept."""
    return tuple(
        GeOp(op.name, op.type, tuple(op.input), {name: _plain(value) for name, value in op.attr.items()})
        for op in graph_def.op
    )


def _plain(attribute: Any) -> Any:
    kind = attribute.WhichOneof("value")
    if kind == "list":
        return list(attribute.list.i)
    if kind == "s":
        return attribute.s.decode(errors="replace")
    if kind == "t":
        return attribute.t.data
    return getattr(attribute, kind) if kind in ("i", "f", "b", "dt") else None
