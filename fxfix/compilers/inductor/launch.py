"""Watch torch_npu's generator while it compiles one graph: repair each kernel's launch, or refuse the graph."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
from torch._inductor import compile_fx as inductor
from torch.fx import GraphModule, Node

from fxfix import report
from fxfix.compilers.adapter import hooked
from fxfix.compilers.inductor.generator import Generator, Kind
from fxfix.compilers.inductor.proof import Fitting, Unproven, simplified, symbolic_lengths, varies
from fxfix.passes import nodes
from fxfix.patterns.fault import operator_name
from fxfix.report import Event

FROZEN_LAUNCH, UNMASKED_REDUCTION = "frozen_launch", "unmasked_reduction"
_REPAIRS = "_fxfix_repairs"


@dataclass(frozen=True)
class _Repair:
    """Stored inside inductor's artefact, so that a cache hit has the same events to report."""

    event: Event
    node: str | None  # the source line is looked up again: the same graph may come from another file next time


def compile_watched(
    generator: Generator, gm: GraphModule, example_inputs: Sequence[Any], settings: Mapping[str, Any]
) -> tuple[Any, list[Event]]:
    """Inductor's output, right for every size, and what that took. Raises `Unproven` if there is no such output."""
    if generator.kind is Kind.UNRECOGNISED:
        raise Unproven(f"the generator {generator.name} is {generator.kind.value}")
    by_name = {node.name: node for node in gm.graph.nodes}
    watcher = _Watcher(generator)
    try:
        with watcher.watching():
            code = inductor.compile_fx_inner(gm, list(example_inputs), **settings)
    except Exception:
        if watcher.refusal:  # inductor may have wrapped it
            raise watcher.refusal from None
        raise
    repairs: list[_Repair] = getattr(code, _REPAIRS, [])
    return code, [
        replace(one.event, source=nodes.source_line(by_name[one.node])) if one.node in by_name else one.event
        for one in repairs
    ]


class _Watcher:
    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._fittings: defaultdict[Any, list[Fitting]] = defaultdict(list)
        self._made_to_loop: set[Any] = set()
        self._repairs: list[_Repair] = []
        self.refusal: Unproven | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        hook = functools.partial(hooked, self._generator.kernel_class)
        with (
            hooked(inductor, "fx_codegen_and_compile", self._generate),
            hook("split_and_set_ranges", self._note_fitting),
            hook("should_use_persistent_reduction", self._may_be_persistent),
            hook(self._generator.launch_method, self._launch),
        ):
            yield

    def _generate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs on a cache miss only, and before the result is saved."""
        code = original(*args, **kwargs)
        if self.refusal:  # torch_npu 2.13 catches an error in one kernel, and tries another way
            raise self.refusal
        setattr(code, _REPAIRS, self._repairs)
        return code

    def _note_fitting(self, original: Callable[..., Any], kernel: Any, lengths: Any) -> Any:
        indices = original(kernel, lengths)
        self._fittings[kernel].append(list(zip(itertools.chain(*lengths), itertools.chain(*indices), strict=False)))
        return indices

    def _may_be_persistent(self, original: Callable[..., bool], kernel: Any) -> bool:
        """A persistent reduction loads one block of fixed size, which torch_npu 2.13 does not even mask."""
        persistent = original(kernel)
        if persistent and _reduced_lengths(kernel):
            self._made_to_loop.add(kernel)
            return False
        return persistent

    def _launch(self, original: Callable[..., None], kernel: Any, name: str, args: list[Any], *rest: Any) -> None:
        """`rest` is the arguments' types and, on torch 2.6, the grid."""
        first = len(args)
        original(kernel, name, args, *rest)
        try:
            if self._generator.kind is Kind.FAULTY:
                self._repair(kernel, name, first, args, *rest)
            else:
                _check_mended(kernel, args[first:])
        except Unproven as refusal:
            origin = _origin(kernel)
            refusal.source = origin and nodes.source_line(origin)
            self.refusal = refusal
            raise
        if kernel in self._made_to_loop:
            reason = "a reduction of bounded length is compiled as one block, sized for the first input"
            values = {"length": _listed(_reduced_lengths(kernel)), "kernel": name}
            action = "The kernel loops over the reduced axis, with a mask."
            self._note(kernel, UNMASKED_REDUCTION, "looped_reduction", reason, action, values)

    def _repair(self, kernel: Any, name: str, first: int, args: list[Any], types: list[Any], grid: Any = None) -> None:
        lengths = symbolic_lengths(kernel, self._fittings[kernel])
        if not lengths:
            return
        axes = kernel.sorted_axis
        grid_axes = [axis.symbol() for axis in axes if axis.parent.grid_dim is not None]
        if len(args) - first != len(axes) or (grid is not None and len(grid) != len(grid_axes)):
            raise Unproven("the launch does not have one argument for each axis")
        literals, expressions = [], []
        for position, axis in enumerate(axes, first):
            if (length := lengths.get(axis.symbol())) is None:
                continue
            if args[position] != axis.length:
                raise Unproven(f"the launch passes {args[position]} for an axis of length {axis.length}")
            literals.append(args[position])
            expressions.append(length)
            args[position], types[position] = length, type(length)
            if grid is not None and axis.symbol() in grid_axes:
                grid[grid_axes.index(axis.symbol())] = length
        reason = "the generator writes the first input's sizes into the kernel's launch"
        values = {"literal": _listed(literals), "expression": _listed(expressions), "kernel": name}
        action = "The kernel's arguments and grid take the expression in place of the literal."
        self._note(kernel, FROZEN_LAUNCH, "symbolic_launch", reason, action, values)

    def _note(self, kernel: Any, fault: str, cure: str, reason: str, action: str, values: dict[str, str]) -> None:
        origin = _origin(kernel)
        operator, source = (operator_name(origin.target), nodes.source_line(origin)) if origin else ("kernel", None)
        event = Event(report.CURED, operator, reason, f"{cure}. {action}", values, source, fault, cure)
        self._repairs.append(_Repair(event, origin.name if origin else None))


def _check_mended(kernel: Any, launched: Sequence[Any]) -> None:
    """Trust the generator's source, but see that this kernel bears it out."""
    passed = {symbol for arg in launched for symbol in simplified(getattr(arg, "inner_expr", arg)).free_symbols}
    for node in kernel.features.scheduler_nodes():
        for size in map(simplified, itertools.chain(*node.get_ranges())):
            if size.free_symbols and not size.free_symbols & passed:
                raise Unproven(f"the launch does not depend on the length {size}")
    if kernel.persistent_reduction and (lengths := _reduced_lengths(kernel)):
        raise Unproven(f"the reduction over {_listed(lengths)} elements has a block of fixed size")


def _reduced_lengths(kernel: Any) -> list[sympy.Expr]:
    """Those that depend on the inputs."""
    sizes = (size for node in kernel.features.reduction_nodes() for size in node.get_ranges()[1])
    return list(dict.fromkeys(simplified(size) for size in sizes if varies(size)))


def _origin(kernel: Any) -> Node | None:
    """Of the FX nodes that a kernel computes, the last that has a source line."""
    origins = {origin for node in kernel.features.scheduler_nodes() for origin in node.node.get_origins()}
    calls = [origin for origin in origins if origin.op == "call_function"]
    return max(calls, key=lambda origin: ("stack_trace" in origin.meta, origin), default=None)


def _listed(values: Sequence[Any]) -> str:
    return str(values[0]) if len(values) == 1 else f"({', '.join(map(str, values))})"
