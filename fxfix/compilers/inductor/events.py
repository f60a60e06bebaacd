"""What the report says about inductor's generator. These faults are of kernels, so no operator's `Fault` holds them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import Node

from fxfix import report
from fxfix.compilers.inductor.proof import Unproven
from fxfix.errors import first_line
from fxfix.graph.numel import Numel
from fxfix.graph.source import source_line
from fxfix.options import FROZEN_LAUNCH
from fxfix.patterns.fault import operator_name
from fxfix.report import WHOLE_GRAPH, Event


def _cured(node: Node | None, fault: str | None, reason: str, cure: str, action: str, **values: str) -> Event:
    operator, source = (operator_name(node.target), source_line(node)) if node else (WHOLE_GRAPH, None)
    return Event(report.CURED, operator, reason, f"{cure}. {action}", values, source, fault, cure)


def _listed(values: Sequence[Any]) -> str:
    return str(values[0]) if len(values) == 1 else f"({', '.join(map(str, values))})"


def symbolic_launch(node: Node | None, kernel: str, replaced: Sequence[tuple[Any, Any]]) -> Event:
    literal, expression = (_listed(column) for column in zip(*replaced, strict=True))
    reason = "the generator writes the first input's sizes into the kernel's launch"
    action = "The kernel's arguments and grid take the expression in place of the literal."
    values = {"literal": literal, "expression": expression, "kernel": kernel}
    return _cured(node, FROZEN_LAUNCH, reason, "symbolic_launch", action, **values)


def looped_reduction(node: Node | None, kernel: str) -> Event:
    reason = "a reduction of bounded length is compiled as one block, sized for the first input"
    action = "The kernel loops over the reduced axis, with a mask."
    return _cured(node, "unmasked_reduction", reason, "looped_reduction", action, kernel=kernel)


def skipped_statistics(node: Node) -> Event:
    reason = "the generator hands an input's update back to ATen, and inductor's count of bytes moved then fails"
    return _cured(node, "input_update", reason, "skipped_statistics", "The count is left out; no kernel changes.")


def reduced_axes_tiled(node: Node | None, kernel: str) -> Event:
    reason = "a reduction over several axes that keeps the innermost one reads a loop variable that it never defines"
    action = "The kept axis is walked one element at a time, as it is when it is not innermost."
    return _cured(node, "undefined_loop", reason, "reduced_axes_tiled", action, kernel=kernel)


def padding_masked(node: Node | None, kernel: str) -> Event:
    reason = "a reduction over several axes pads each to a power of two, and does not mask the padding"
    action = "The padding is set to the reduction's neutral value."
    return _cured(node, "unmasked_reduction", reason, "padding_masked", action, kernel=kernel)


def static_compiles(error: Exception, varying: Mapping[Node, Numel], bound: int) -> Event:
    sources = (source_line(node) for node in varying if node.op != "placeholder")
    fault, source = None, next(filter(None, sources), None)
    if isinstance(error, Unproven):
        fault, source = FROZEN_LAUNCH, source_line(error.origin) if error.origin else source
        reason = f"its kernels may hold the first input's sizes: {error}"
    else:
        reason = f"code generation for dynamic shapes failed: {first_line(error)}"
    action = f"static_compiles. One static compile for each input signature, up to max_signatures={bound}."
    counts = list(dict.fromkeys(count for numel in varying.values() for count in numel.counts if count.free_symbols))
    values = {"numel": _listed(counts[:4])} if counts else {}
    return Event(report.CURED, WHOLE_GRAPH, reason, action, values, source, fault, "static_compiles")
