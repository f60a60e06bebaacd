"""What the installed converter makes of a call: the signs by which a fault sees that the vendor has mended it."""

from collections.abc import Sequence
from typing import Any

from fxfix.patterns.fault import GE, Call, GeOp, ReadInSource, Scope

IN_GE = Scope(routes={GE})


def in_converters(files: str) -> ReadInSource:
    return ReadInSource(f"torchair, ge_converter/aten/{files}")


def lowers_with(call: Call, *ge_types: str) -> bool:
    """Is the call seen to convert, and to at least one of these GE operators?"""
    return any(op.type in ge_types for op in call.lowered() or ())


def lowers_alike(call: Call, **changes: Any) -> bool:
    """Does the call convert, and to the very graph that it gives with these arguments changed?"""
    lowered = call.lowered()
    return lowered is not None and _outline(lowered) == _outline(call.lowered(**changes) or ())


def lowers_differently(call: Call, **changes: Any) -> bool:
    """Does the call convert, and to another graph than with these arguments changed? Then they are heeded."""
    return call.lowered() is not None and not lowers_alike(call, **changes)


def _outline(lowered: Sequence[GeOp]) -> list[Any]:
    return [(op.type, {name: value for name, value in op.attrs.items() if name[0] != "_"}) for op in lowered]
