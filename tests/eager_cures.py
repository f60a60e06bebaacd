"""Run cures and lowerings on real tensors, with no compile, so that a property test can afford hundreds of cases."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fxfix import Target
from fxfix.numerics.evaluation import evaluate
from fxfix.patterns.fault import ACLNN, Call, Decline
from fxfix.patterns.matching import Matcher
from fxfix.patterns.selection import Selection

_ROUTES = frozenset({ACLNN})
MATCHER = Matcher(Selection(), Target("A2"))


def call_of(op, args, kwargs, result):
    return Call(op, args, kwargs, result, (), MATCHER.target, _ROUTES, _ROUTES, frozenset(), lambda: None)


def copied(values):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), values)


class _Replacing(TorchDispatchMode):
    def __init__(self, faults, is_chosen):
        super().__init__()
        self.faults, self.is_chosen, self.count = faults, is_chosen, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        faults = [fault for fault in MATCHER.selection.concerning(op) if fault in self.faults]
        if faults or (not self.faults and MATCHER.selection.lowerings(op)):
            call = call_of(op, args, kwargs, op(*copied(args), **copied(kwargs)))
            for replacement in filter(self.is_chosen, MATCHER.replacements(call, faults)):
                try:
                    result = replacement.compute(args, kwargs)
                except Decline:
                    continue
                self.count += 1
                return tuple(result) if isinstance(result, list) else result
        return op(*args, **kwargs)


def _assert_equals_eager(mode, function, inputs, tolerances):
    with mode:
        actual = evaluate(function, inputs)
    assert mode.count
    torch.testing.assert_close(actual, evaluate(function, inputs), equal_nan=True, **tolerances)


def assert_cures_equal_eager(fault, function, inputs, **tolerances):
    """Each of the fault's operators is replaced by its first cure that fits, whatever the fault's condition."""
    _assert_equals_eager(_Replacing([fault], lambda found: found.fault is fault), function, inputs, tolerances)


def assert_lowerings_equal_eager(family, function, inputs, **tolerances):
    """Each operator is replaced by its first lowering that fits, of those in the file `family`."""
    mode = _Replacing([], lambda found: found.cure and found.cure.function.__module__.endswith(f".{family}"))
    _assert_equals_eager(mode, function, inputs, tolerances)
