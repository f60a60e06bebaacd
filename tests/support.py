"""Run a function through fxfix and the real torchair front end, and compare it with eager."""

import subprocess
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import torch

import fxfix
from fxfix.graph.nodes import calls
from fxfix.numerics.evaluation import evaluate
from fxfix.patterns.fault import names_matching
from fxfix.simulator import ge

ROOT = Path(__file__).parent.parent


@dataclass
class Run:
    report: fxfix.Report
    graphs: list = field(default_factory=list)  # the GE graphs that ran, each with .fx, .ge and .example_inputs
    dynamo_graphs: int = 0

    @property
    def operators(self):
        """What reached torchair, by both names: aten.sum and aten.sum.default."""
        return {name for graph in self.graphs for node in calls(graph.fx.graph) for name in names_matching(node.target)}

    @property
    def ge_types(self):
        return {op.type for graph in self.graphs for op in graph.ge}

    @property
    def faults(self):
        return {event.fault for event in self.report.events} - {None}

    @property
    def outside(self):
        return [e.operator for e in self.report.events if e.kind in ("outside", "cpu") for _ in range(e.count)]


def run(
    function, *input_sets, compiler="torchair", dynamic=False, whole=True, rtol=None, atol=None, chip=None, **options
):
    """Compile once, call on each list of inputs, and assert eager's outputs, mutations and gradients.

    With `whole`, nothing may leave the graph. `chip` holds the arguments of `ge.watch`.
    """
    backend = fxfix.backend(compiler, **{"target": "A2:8.3.RC2", **options})
    result = Run(backend.report)

    def counting(gm, example_inputs):
        compiled = backend(gm, example_inputs)
        result.dynamo_graphs += 1  # afterwards: dynamo restarts once, from inside the backend, to settle floats
        return compiled

    torch._dynamo.reset()
    compiled = torch.compile(function, backend=counting, dynamic=dynamic, fullgraph=True)
    parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    with ge.watch(**chip or {}) as result.graphs:
        for inputs in input_sets:
            args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
            actual, expected = (evaluate(f, args, kwargs, parameters) for f in (compiled, function))
            torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    assert not (whole and result.outside), result.report
    return result


def run_plain(function, inputs, dynamic=False):
    """The same comparison without fxfix, to show a fault: it raises torchair's error, or an AssertionError."""
    torch._dynamo.reset()
    compiled = torch.compile(
        function, backend=sys.modules["torchair"].get_npu_backend(), dynamic=dynamic, fullgraph=True
    )
    with ge.watch():
        torch.testing.assert_close(evaluate(compiled, inputs), evaluate(function, inputs), equal_nan=True)


def python(code, *arguments, check=True, **options):
    """Run code in a process of its own, for what would patch this one."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **{"cwd": ROOT, **options})
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def asserts_positive(x):
    """Here because pytest rewrites the asserts of test files into something that dynamo does not know."""
    y = x * 2
    assert (y > 0).all(), "must be positive"
    return y + 1
