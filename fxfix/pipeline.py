"""What happens to each graph that AOTAutograd makes: cure, decompose, partition, compile."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from fxfix import report
from fxfix.errors import StrictError
from fxfix.options import Options
from fxfix.passes.assembly import Assembly
from fxfix.passes.cure import REQUESTED
from fxfix.passes.protocol import Compiler, Runner
from fxfix.passes.uses import mark_saved_outputs
from fxfix.report import Event, Recorder, Report
from fxfix.target import Target


class Pipeline:
    def __init__(self, options: Options, target: Target, recorder: Recorder, note_optional: bool = False) -> None:
        self.options, self.target, self.recorder = options, target, recorder
        self._note_optional = note_optional
        self._numbers = itertools.count(1)

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any], compiler: Compiler) -> Runner:
        name = f"graph {next(self._numbers)}"
        mark_saved_outputs(gm.graph.find_nodes(op="output")[0])
        assembly = Assembly(gm, compiler, self.target, self.options)
        if self._note_optional:
            assembly.events += assembly.ladder.optional_cures()
        assembly.cure()
        # Converting the whole graph is the cheapest trial there is: if it passes, it was also the compile.
        sizes_from_data = any(node.meta.get("unbacked_bindings") for node in gm.graph.nodes)
        if compiler.refuses_operators and assembly.is_whole and not sizes_from_data:
            try:
                runner = assembly.build(example_inputs)
            except Exception as error:
                report.logger.debug("%s does not convert whole, so each node is tried: %s", name, error)
            else:
                self._publish(assembly.events, name)
                return runner
        if compiler.refuses_operators:
            assembly.ask_compiler()
        self._publish(assembly.events, name)
        return assembly.build(example_inputs)

    def _publish(self, events: Sequence[Event], graph: str) -> None:
        unwanted = [e for e in events if e.kind in (report.OUTSIDE, report.CPU) and e.reason != REQUESTED]
        for event in events:
            warn = not self.options.strict and event.kind in (report.OUTSIDE, report.CPU) and event.reason != REQUESTED
            self.recorder.record(dataclasses.replace(event, graph=graph), warn)
        if self.options.strict and unwanted:
            raise StrictError(f"strict=True, but these nodes would leave the graph.\n{Report(unwanted)}")
