"""Run a fault's cures on real tensors, with no compile, so that a property test can afford hundreds of cases."""

from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fxfix.numerics.evaluation import evaluate
from fxfix.patterns.arguments import call_by_name
from fxfix.patterns.fault import Decline
from fxfix.patterns.selection import Selection


class _Curing(TorchDispatchMode):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.selection, self.cured = fault, Selection(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        for cure in self.selection.cures(self.fault, op) if str(op) in self.fault.ops else ():
            try:
                result = call_by_name(cure.function, SimpleNamespace(op=op), args, kwargs or {})
            except Decline:
                continue
            self.cured += 1
            return tuple(result) if isinstance(result, list) else result
        return op(*args, **kwargs or {})


def assert_cures_equal_eager(fault, function, inputs, **tolerances):
    """Each of the fault's operators is replaced by its first cure that fits, whatever the fault's condition."""
    with _Curing(fault) as mode:
        actual = evaluate(function, inputs)
    assert mode.cured
    torch.testing.assert_close(actual, evaluate(function, inputs), equal_nan=True, **tolerances)
