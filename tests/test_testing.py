"""`fxfix.testing` must be able to fail."""

import pytest
import torch

import fxfix
from fxfix.patterns import catalogue
from fxfix.testing import assert_cured, assert_fault


def fault_with(cure=None, **example):
    examples = [fxfix.Example(torch.nn.functional.silu, lambda: [torch.randn(4, 3)], **example)]
    fault = fxfix.Fault("mine", op="aten.silu", reason="a test", examples=examples)
    if cure:
        fault.cure(cure)
    return fault


def declining(x):
    raise fxfix.Decline("never")


def slightly_off(x):
    return x * x.sigmoid() * 1.001


@pytest.mark.parametrize("cure", [None, declining])
def test_a_decomposition_does_not_pass_for_a_cure(cure):
    fault = fault_with(cure)
    with pytest.raises(AssertionError, match="no cure.*assert_cured"):
        assert_fault(fault)
    assert_cured(fault.examples[0].function, fault.examples[0].inputs(), gone="aten.silu", faults=[fault])


def test_the_tolerance_of_an_example_counts_unless_one_is_given():
    assert_fault(fault_with(slightly_off, tolerance=1e-2))
    with pytest.raises(AssertionError, match="rounding allows"):
        assert_fault(fault_with(slightly_off))
    with pytest.raises(AssertionError, match="rtol and atol allow"):
        assert_fault(fault_with(slightly_off, tolerance=1e-2), rtol=1e-5, atol=1e-5)


def test_a_built_in_cure_that_crashes_fails(monkeypatch):
    def crashing(x):
        raise KeyError("oops")

    fault = next(fault for fault in catalogue() if fault.name == "avg_pool_stride")
    monkeypatch.setattr("fxfix.patterns.matching.RAISE_ON_CRASH", False)
    monkeypatch.setattr(fault, "cures", [*fault.cures])
    fault.cure(crashing)
    fault.cures.reverse()  # the cures after it would hide the crash
    with pytest.raises(fxfix.Error, match="'crashing' of 'avg_pool_stride' failed"):
        assert_fault(fault)
