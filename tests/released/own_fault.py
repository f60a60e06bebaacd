"""A user's fault, as the pickled backend holds it."""

import torch

import fxfix


def is_float(x):
    return x.is_floating_point()


def halve_twice(x):
    """Two products."""
    return x * -0.5 * 2


def example_inputs():
    return [torch.randn(3)]


def make():
    fault = fxfix.Fault(
        "own_neg",
        op="aten.neg.default",
        when=is_float,
        reason="a made-up fault",
        applies=fxfix.Scope(routes={"aclnn"}, before="9.0.0"),
        evidence=[fxfix.Reported("a"), fxfix.Documented("b"), fxfix.ReadInSource("c")],
        examples=[fxfix.Example(halve_twice, example_inputs)],
    )
    fault.cure(halve_twice)
    return fault
