"""Test a fault of your own: is the operator gone, and are values and gradients equal to eager's?"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxfix.backend import backend
from fxfix.errors import OptionError
from fxfix.graph.nodes import calls
from fxfix.numerics.evaluation import evaluate
from fxfix.patterns import catalogue
from fxfix.patterns.fault import Fault, Operator, names_matching, operator_name
from fxfix.report import Report

__all__ = ["assert_cured", "assert_fault"]


def assert_cured(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    *,
    gone: Operator | Iterable[Operator] = (),
    dynamic: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    **options: Any,
) -> Report:
    """Assert that fxfix changes `function`, that the operators in `gone` reach no compiler, and that it equals eager.

    Gradients are compared for inputs that require one. `options` are those of `fxfix.backend`, bar the compiler.
    """
    seen: set[str] = set()

    def record(gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        seen.update(name for node in calls(gm.graph) for name in names_matching(node.target))
        return gm.forward

    recording = backend(record, **options)
    torch._dynamo.reset()
    actual = evaluate(torch.compile(function, backend=recording, dynamic=dynamic, fullgraph=True), inputs)
    if not recording.report.events:
        raise AssertionError("No fault applied: fxfix changed nothing.")
    unwanted = gone if isinstance(gone, list | tuple | set) else [gone]
    if remaining := sorted(seen.intersection(map(operator_name, unwanted))):
        raise AssertionError(f"{', '.join(remaining)} still reached the compiler.\n{recording.report}")
    torch.testing.assert_close(actual, evaluate(function, inputs), rtol=rtol, atol=atol, equal_nan=True)
    return recording.report


def assert_fault(fault: Fault, *, rtol: float | None = None, atol: float | None = None) -> None:
    """Assert that each of a fault's examples meets it and is cured, with static and with dynamic shapes."""
    if not fault.examples:
        raise OptionError(f"The fault {fault.name!r} has no examples to test.")
    own = [] if fault in catalogue() else [fault]
    for number, example in enumerate(fault.examples, 1):
        for dynamic in (False, True):
            options: dict[str, Any] = dict(target=example.target, faults=own, enable=[fault.name])
            report = assert_cured(example.function, example.inputs(), dynamic=dynamic, rtol=rtol, atol=atol, **options)
            if not any(event.fault == fault.name for event in report.events):
                raise AssertionError(f"Example {number} does not meet the fault {fault.name!r}.\n{report}")
