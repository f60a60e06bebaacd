"""Run a fault's cures on real tensors, with no compile, so that a property test can afford hundreds of cases."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fxfix import Target
from fxfix.numerics.evaluation import evaluate
from fxfix.patterns.fault import ACLNN, Call, Decline, names_matching
from fxfix.patterns.matching import Matcher
from fxfix.patterns.selection import Selection

_ROUTES = frozenset({ACLNN})


class _Curing(TorchDispatchMode):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.matcher, self.cured = fault, Matcher(Selection(), Target("A2")), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if set(names_matching(op)).intersection(self.fault.ops):
            call = Call(op, args, kwargs, None, (), self.matcher.target, _ROUTES, _ROUTES, frozenset(), lambda: None)
            for replacement in self.matcher.replacements(call, [self.fault]):
                if replacement.fault is not self.fault:
                    break
                try:
                    result = replacement.compute(args, kwargs)
                except Decline:
                    continue
                self.cured += 1
                return tuple(result) if isinstance(result, list) else result
        return op(*args, **kwargs)


def assert_cures_equal_eager(fault, function, inputs, **tolerances):
    """Each of the fault's operators is replaced by its first cure that fits, whatever the fault's condition."""
    with _Curing(fault) as mode:
        actual = evaluate(function, inputs)
    assert mode.cured
    torch.testing.assert_close(actual, evaluate(function, inputs), equal_nan=True, **tolerances)
