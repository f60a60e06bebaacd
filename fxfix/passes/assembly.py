"""One ATen graph on its way through the passes, to a function that runs it."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from fxfix import report
from fxfix.options import Options
from fxfix.passes import nodes
from fxfix.passes.constants import move_constants_once, prepare_constants_for_ge
from fxfix.passes.cure import Ladder
from fxfix.passes.nodes import Place
from fxfix.passes.offload import offload
from fxfix.passes.partition import partition
from fxfix.passes.protocol import Compiler, Runner
from fxfix.passes.schedule import is_marker, scopes
from fxfix.patterns.fault import ACLNN, GE, operator_name
from fxfix.report import Event
from fxfix.target import Target


@dataclasses.dataclass
class Assembly:
    """Edits `gm` in place, and gathers an event for each change."""

    gm: GraphModule
    compiler: Compiler
    target: Target
    options: Options
    events: list[Event] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.ladder = Ladder(self.gm, self.compiler, self.target, self.options.selection, self.options.fallback)

    def copy(self) -> "Assembly":
        """One to experiment on, with the same node names."""
        return Assembly(nodes.copy_graph(self.gm), self.compiler, self.target, self.options)

    def cure(self) -> None:
        """Apply the faults, on the hope that the compiler takes every other node."""
        for branch in self.gm.children():  # of torch.cond and its kind, which may run in the graph or outside
            if isinstance(branch, GraphModule):
                inner = Assembly(branch, Compiler(self.compiler.routes | {ACLNN}), self.target, self.options)
                inner.cure()
                inner.finish_whole()
                self.events += inner.events
        self._note(self.ladder.climb(ask=False))

    def ask_compiler(self) -> None:
        """Try each node on the compiler, and send those that it refuses down the ladder."""
        self._note(self.ladder.climb(ask=True))

    def move_outside(self, moved: Iterable[Node], reason: str, fault: str | None = None) -> None:
        self._note([event for node in moved for event in self.ladder.move_outside(node, reason, fault)])

    @property
    def is_whole(self) -> bool:
        return all(nodes.place_of(node) is Place.GRAPH for node in nodes.calls(self.gm.graph))

    def finish_whole(self) -> GraphModule:
        """The graph uncut, for whatever runs it node by node."""
        move_constants_once(self.gm)
        offload(self.gm)
        self.gm.recompile()
        return self.gm

    def build(self, example_inputs: Sequence[Any]) -> Runner:
        if not self.compiler.builds_graphs:
            return self.compiler.compile(self.copy().finish_whole() if self.events else self.gm, example_inputs)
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
            self.gm.recompile()

    def _keep_together(self) -> list[Event]:
        """A scope cannot be cut, and a collective that runs outside must be awaited there."""
        events = []
        for scope in scopes(self.gm.graph):
            culprit = next((node for node in scope if nodes.place_of(node) is not Place.GRAPH), None)
            for node in set(nodes.calls(self.gm.graph)).intersection(scope) if culprit else ():
                if is_marker(node):
                    nodes.set_place(node, Place.HOST)
                elif culprit and nodes.place_of(node) is Place.GRAPH:
                    reason = f"it shares a torchair scope with {operator_name(culprit.target)}, which left the graph"
                    events += self.ladder.move_outside(node, reason)
        for node in nodes.calls(self.gm.graph):
            if "wait_tensor" in operator_name(node.target):
                if any(nodes.place_of(source) is not Place.GRAPH for source in node.all_input_nodes):
                    nodes.set_place(node, Place.HOST)
        return events
