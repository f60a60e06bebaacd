"""Ask torchair whether it takes one call, by converting it.

Many converters are stubs that raise, and some real ones raise for certain arguments, so only converting tells.
"""

import importlib
import operator
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule
from torch.fx.node import map_aggregate

from fxfix import vendors
from fxfix.compilers.torchair.ge_graph import ge_ops
from fxfix.errors import first_line
from fxfix.graph import meta
from fxfix.graph.nodes import SYMBOLIC, unwrapped
from fxfix.graph.symbols import symbolic_numbers
from fxfix.graph.tracing import fake_mode_of, faking, fresh
from fxfix.patterns.arguments import signature
from fxfix.patterns.fault import GeOp, operator_name
from fxfix.patterns.operators import is_custom, is_marker
from fxfix.private import private

aten = torch.ops.aten


@dataclass(frozen=True)
class Verdict:
    refusal: str | None = None
    lowered: Sequence[GeOp] | None = None


class Conversions:
    """For one compile: a symbol means nothing outside it, and the user may register a converter afterwards."""

    def __init__(self, config: Any) -> None:
        # Starting GE locks its global options, so they must be the user's own. Only the converters run here:
        # dumps, export and the pre-scan for custom operators belong to the full compiler.
        self._config = config
        self._verdicts: dict[Hashable, Verdict] = {}
        fx_compiler = importlib.import_module("torchair.npu_fx_compiler")
        self._converter = private(fx_compiler, "_NpuGraphConverter")
        self._reshapes_views = hasattr(fx_compiler, "_view_to_reshape")
        self._ge_graph = private(
            importlib.import_module("torchair._ge_concrete_graph.fx2ge_converter"), "GeConcreteGraph"
        )

    def verdict(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Verdict:
        if is_marker(op):
            return Verdict()  # torchair's own markers, which mean nothing alone
        key = (op, signature(args), signature(kwargs))
        if key not in self._verdicts:
            self._verdicts[key] = self._convert(op, args, kwargs)
        return self._verdicts[key]

    def _convert(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Verdict:
        mode = fake_mode_of((args, kwargs))
        gm, inputs = _graph_of(
            aten.reshape.default if op is aten.view.default and self._reshapes_views else op, args, kwargs
        )
        ge_graph = self._ge_graph(self._config, name="fxfix_one_call")
        context = TracingContext.try_get()
        try:
            with tracing(context if context and context.fake_mode is mode else TracingContext(mode)):
                with mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else mode:
                    converter = self._converter(gm, graph=ge_graph, garbage_collect_values=False)
                    converter.extra_traceback = False
                    converter.run(*inputs)
        except Exception as error:
            return Verdict(refusal=_reason(op, error))
        lowered = ge_ops(ge_graph.graph)
        return Verdict(_why_unloadable(lowered) if is_custom(unwrapped(op, args)) else None, lowered)


def _why_unloadable(lowered: Sequence[GeOp]) -> str | None:
    """Without its library GE takes an operator's outputs for scalars, and checks that only in static graphs."""
    types = list(dict.fromkeys(op.type for op in lowered))
    reasons = list(filter(None, map(vendors.why_unloadable, types)))
    built_in = importlib.import_module("torchair._ge_concrete_graph.ge_apis")
    if not reasons and any(not hasattr(built_in, name) for name in types):
        reasons = vendors.unloadable_libraries()  # those that do not say which operators they define
    return f"GE cannot load its vendor library, as `fxfix doctor` shows: {reasons[0]}" if reasons else None


def _graph_of(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[GraphModule, list[Any]]:
    graph, root, inputs = Graph(), torch.nn.Module(), list[Any]()

    def add_input(value: Any) -> Any:
        inputs.append(value)
        node = graph.placeholder(f"input{len(inputs)}")
        node.meta[meta.VALUE] = value
        return node

    def as_node(value: Any) -> Any:
        if isinstance(value, torch.nn.Module) or (
            op is aten.lift_fresh_copy.default and not isinstance(value, FakeTensor)
        ):
            setattr(root, f"attribute{id(value)}", value)
            return graph.get_attr(f"attribute{id(value)}")
        if isinstance(value, torch.Tensor):
            with faking(fake_mode_of(value)):
                return add_input(fresh(value))
        return add_input(value) if isinstance(value, SYMBOLIC) else value

    # A view's converter needs the base symbols behind every size among the graph's inputs.
    environments = {s: n.node.shape_env for n in symbolic_numbers((args, kwargs)) for s in n.node.expr.free_symbols}
    for symbol, environment in environments.items():
        if symbol.is_integer:
            known = getattr(
                environment, "backed_var_to_val" if hasattr(environment, "backed_var_to_val") else "var_to_val"
            )
            add_input(environment.create_symintnode(symbol, hint=int(known[symbol]) if symbol in known else None))
    node = graph.call_function(op, map_aggregate(tuple(args), as_node), dict(map_aggregate(dict(kwargs), as_node)))
    schema = getattr(op, "_schema", None)
    is_one_tensor = schema is not None and [str(result.type) for result in schema.returns] == ["Tensor"]
    count = len(schema.returns) if schema is not None and len(schema.returns) > 1 else 0
    results = [graph.call_function(operator.getitem, (node, index)) for index in range(count)]
    graph.output((node,) if is_one_tensor else tuple(results))
    return GraphModule(root, graph), inputs


def _reason(op: Any, error: Exception) -> str:
    line = first_line(error)
    if re.search(r"ge_converter is not implemented|Unsupported torch op|Failed to (auto.)?(generate|converter)", line):
        return f"torchair has no converter for {operator_name(op)}"
    return f"torchair refuses it: {line}"
