"""One ATen graph on its way through the passes, to a function that runs it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from fxfix import report
from fxfix.failures import must_pass_through
from fxfix.graph import nodes
from fxfix.graph.nodes import Place
from fxfix.options import Options
from fxfix.passes.constants import move_constants_once, prepare_constants_for_ge
from fxfix.passes.ladder import Ladder
from fxfix.passes.offload import offload
from fxfix.passes.partition import partition
from fxfix.passes.protocol import Compiler, Runner
from fxfix.passes.round_trips import fold_round_trips
from fxfix.passes.schedule import scopes
from fxfix.patterns.fault import ACLNN, GE, operator_name
from fxfix.report import Event
from fxfix.target import Target


@dataclasses.dataclass
class Rewriter:
    """Edits `gm` in place, and gathers an event for each change."""

    gm: GraphModule
    compiler: Compiler
    target: Target
    options: Options
    events: list[Event] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.ladder = Ladder(self.gm, self.compiler, self.target, self.options.selection, self.options.fallback)

    def cure(self) -> None:
        """Apply the faults, on the hope that the compiler takes every other node."""
        for branch in self.gm.children():  # of torch.cond and its kind, which may run in the graph or outside
            if isinstance(branch, GraphModule):
                inner = Rewriter(branch, Compiler(self.compiler.routes | {ACLNN}), self.target, self.options)
                inner.cure()
                inner.finish_whole()
                self.events += inner.events
        self._note(self.ladder.climb(ask=False))

    def ask_compiler(self) -> None:
        """Try each node on the compiler, and send those that it refuses down the ladder."""
        self._note(self.ladder.climb(ask=True))

    def move_outside(self, reasons: Mapping[Node, str]) -> None:
        if reasons:
            self._note([event for node, reason in reasons.items() for event in self.ladder.move_outside(node, reason)])

    @property
    def is_whole(self) -> bool:
        return all(nodes.place_of(node) is Place.GRAPH for node in nodes.calls(self.gm.graph))

    def finish_whole(self) -> GraphModule:
        """The graph uncut, for whatever runs it node by node."""
        for marker in reversed([node for node in nodes.calls(self.gm.graph) if nodes.is_marker(node)]):
            if not marker.users:
                self.gm.graph.erase_node(marker)
        move_constants_once(self.gm)
        offload(self.gm)
        self.gm.recompile()
        return self.gm

    def compile(self, example_inputs: Sequence[Any]) -> Runner:
        if not self.compiler.refuses_operators:
            return self._build(example_inputs)
        if not self.is_whole or nodes.has_unbacked_sizes(self.gm.graph):
            self.ask_compiler()
            return self._build(example_inputs)
        try:  # converting the whole graph is the cheapest question there is: if it passes, it was also the compile
            return self._build(example_inputs)
        except Exception as error:
            if must_pass_through(error):
                raise
            report.logger.debug("The graph does not convert whole, so each node is tried: %s", error)
            before = len(self.events)
            self.ask_compiler()
            if self.is_whole and len(self.events) == before:
                raise
        return self._build(example_inputs)

    def _build(self, example_inputs: Sequence[Any]) -> Runner:
        if not self.compiler.builds_graphs:
            return self.compiler.compile(self.finish_whole() if self.events else self.gm, example_inputs)
        if not self.is_whole:
            return partition(self.gm, example_inputs, self._compile).forward
        return self._compile(self.gm, example_inputs)

    def _compile(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Runner:
        if any(node.op == "get_attr" for node in gm.graph.nodes):
            if GE in self.compiler.routes:
                prepare_constants_for_ge(gm)
            else:
                move_constants_once(gm)
            gm.recompile()
        return self.compiler.compile(gm, example_inputs)

    def _note(self, events: list[Event]) -> None:
        self.events += events
        if any(event.kind in (report.OUTSIDE, report.CPU) for event in events) or not self.is_whole:
            self.events += self._keep_together()
        if events:
            fold_round_trips(self.gm.graph)
            self.gm.recompile()

    def _keep_together(self) -> list[Event]:
        """A scope cannot be cut, and a collective that runs outside must be awaited there."""
        events = []
        for scope in scopes(self.gm.graph):
            culprit = next((node for node in scope if nodes.place_of(node) is not Place.GRAPH), None)
            for node in set(nodes.calls(self.gm.graph)).intersection(scope) if culprit else ():
                if nodes.is_marker(node):
                    nodes.set_place(node, Place.HOST)
                elif culprit and nodes.place_of(node) is Place.GRAPH:
                    reason = f"it shares a torchair scope with {operator_name(culprit.target)}, which left the graph"
                    events += self.ladder.move_outside(node, reason)
        for node in nodes.calls(self.gm.graph):
            if "wait_tensor" in operator_name(node.target):
                if any(nodes.place_of(source) is not Place.GRAPH for source in node.all_input_nodes):
                    nodes.set_place(node, Place.HOST)
        return events
