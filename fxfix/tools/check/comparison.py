"""One check: run the model eagerly, run it through fxfix and the offline front end, and compare."""

import dataclasses
import logging
import sys

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_map_only

from fxfix.backend import Backend
from fxfix.errors import Error, ModelError, ShapeMismatch, StrictError
from fxfix.graph import nodes
from fxfix.graph.source import source_line
from fxfix.numerics import Reference
from fxfix.options import Options
from fxfix.passes.ladder import Ladder
from fxfix.passes.protocol import Compiler
from fxfix.patterns.fault import operator_name
from fxfix.report import Event
from fxfix.simulator import ge
from fxfix.tools.check.result import CheckReport, Outcome, Refusal
from fxfix.tools.check.subject import Subject, explained

# Operators that only a trace on the CPU produces. The model is not to blame for them.
_CPU_ONLY = ("aten._scaled_dot_product_flash_attention_for_cpu", "aten.mkldnn_")
_CPU_ONLY_NOTE = (
    "Traced on a CPU, {} appears where an NPU would have its own operator. It was rewritten for this check."
)


def say(message: str) -> None:
    print(f"fxfix: {message}", file=sys.stderr, flush=True)


class Comparison:
    def __init__(self, subject: Subject, options: Options, dynamic: bool, backward: bool) -> None:
        assert options.target
        self._subject = _differentiable(subject) if backward else subject
        self._options, self._target, self._dynamic, self._backward = options, options.target, dynamic, backward
        self._buffers = [buffer.clone() for buffer in subject.buffers]
        self._has_limits = options.target.family != "A5"  # those that the stand-in knows are the older chips'
        self._outcome = Outcome(refused=[] if options.compiler == "torchair" else None)
        self._noted: list[Event] = []

    def run(self) -> CheckReport:
        with torch.set_grad_enabled(self._backward):
            return self._run()

    def _run(self) -> CheckReport:
        say("running the model eagerly")
        try:
            subject = self._subject
            reference = Reference(subject.model, subject.args, subject.kwargs, gradients=self._backward)
        except (Exception, SystemExit) as error:
            raise ModelError(f"The model fails in eager, before any compiler sees it: {explained(error)}") from error
        if self._backward and not reference.expected["gradients"]:
            raise ModelError("There is no backward to check: no output depends on anything that needs a gradient.")
        say("tracing the model")
        backend = Backend(self._options, self._survey)
        notes = self._compare(backend, reference)
        events = [event for event in (*backend.report.events, *self._noted) if not event.operator.startswith(_CPU_ONLY)]
        cpu_only = sorted({event.operator for event in backend.report.events if event.operator.startswith(_CPU_ONLY)})
        notes += [_CPU_ONLY_NOTE.format(name) for name in cpu_only]
        notes += backend.report.notes or ["Nothing ran on an NPU."]
        return CheckReport(events, notes, str(self._target), self._outcome)

    def _compare(self, backend: Backend, reference: Reference) -> list[str]:
        outcome = self._outcome
        try:
            with ge.watch(family=self._target.family) as graphs:
                actual = reference.run(torch.compile(self._subject.model, backend=backend, dynamic=self._dynamic))
        except (StrictError, ShapeMismatch) as error:
            outcome.failure = str(error)
            return []
        except Error:
            raise
        except Exception as error:
            logging.getLogger("fxfix").debug("The compiled model failed", exc_info=error)
            outcome.failure = f"it does not compile, {explained(getattr(error, 'inner_exception', error))}"
            return []
        outcome.ge_graphs = len(graphs)
        outcome.compared = [name for name in ("outputs", "gradients") if reference.expected[name]]
        verdict = reference.judge(actual)
        if not verdict.ok:
            verdict = reference.judge(actual, reference.unrepeatable())
        outcome.difference, outcome.failure = verdict.difference, verdict.problem
        return [f"Not compared: {what}." for what in verdict.uncompared]

    def _survey(self, gm: GraphModule, compiler: Compiler) -> None:
        """Look at each graph as plain torchair would get it."""
        calls = nodes.calls(gm.graph)
        say(f"compiling a graph of {len(calls)} nodes")
        self._noted += Ladder(gm, compiler, self._target, self._options.selection).optional_cures()
        if self._outcome.refused is None:
            return
        for node in calls:
            name = operator_name(nodes.real_operator(node))
            if not name.startswith(_CPU_ONLY) and (reason := self._refusal(node, compiler)):
                self._outcome.refused.append(Refusal(name, reason, source_line(node)))

    def _refusal(self, node: Node, compiler: Compiler) -> str | None:
        call = (node.target, *nodes.values_of(node))
        lowered = compiler.lowered(*call) if self._has_limits else None
        return compiler.refusal(*call) or ge.why_refused(lowered or ())


def _differentiable(subject: Subject) -> Subject:
    """Where nothing needs a gradient, as for a plain function, the inputs get one."""
    if any(tensor.requires_grad for tensor in nodes.tensors_in([subject.args, subject.kwargs, subject.parameters])):
        return subject

    def leaf(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().requires_grad_(tensor.is_floating_point() or tensor.is_complex())

    args, kwargs = tree_map_only(torch.Tensor, leaf, (subject.args, subject.kwargs))
    return dataclasses.replace(subject, args=args, kwargs=kwargs)
