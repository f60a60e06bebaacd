"""A graph leaves out an argument that has its default, and some converters have other defaults than their operators.

So `embedding_bag` would take a mean in place of a sum.
"""

import functools
import inspect
from typing import Any

from torch.fx import GraphModule

from fxfix.graph import nodes
from fxfix.internals import OpOverload
from fxfix.passes.ladder import event_for
from fxfix.report import CURED, Event

_PLAIN = (bool, int, float, str)


def state_defaults(gm: GraphModule) -> list[Event]:
    """Write out the defaults that a converter would get wrong. The graph means what it did."""
    events = []
    for node in nodes.calls(gm.graph):
        converter = getattr(node.target, "_ge_converter", None) if isinstance(node.target, OpOverload) else None
        for position, name, default, assumed in _misread(node.target, converter) if converter else ():
            if position >= len(node.args) and name not in node.kwargs:
                node.update_kwarg(name, default)
                if assumed not in (default, inspect.Parameter.empty):
                    reason = f"its converter takes {name}={assumed!r} for the default, which is {default!r}"
                    events.append(event_for(node, CURED, reason, "the default is written out."))
    return events


@functools.cache
def _misread(op: Any, converter: Any) -> list[tuple[int, str, Any, Any]]:
    parameters = inspect.signature(converter).parameters
    return [
        (position, argument.name, argument.default_value, parameters[argument.name].default)
        for position, argument in enumerate(op._schema.arguments)
        if str(argument.real_type) in ("bool", "int", "SymInt", "float", "number", "str")
        and isinstance(argument.default_value, _PLAIN)
        and argument.name in parameters
        and not _is_same(parameters[argument.name].default, argument.default_value)
    ]


def _is_same(converters: Any, operators: Any) -> bool:
    """GELU's converters spell their default "None", and refuse the operator's "none"."""
    return bool(converters.lower() == operators if isinstance(converters, str) else converters == operators)
