import pytest
from support import run

from fxfix.patterns.faults.missing_derivatives import TRACED_SOFT_TARGET, TRACED_STFT_WINDOW


@pytest.mark.npu
@pytest.mark.parametrize("fault", [TRACED_SOFT_TARGET, TRACED_STFT_WINDOW], ids=lambda fault: fault.name)
def test_the_gradient_is_missing_without_the_cure(fault):
    (example,) = fault.examples
    assert fault.name in run(example.function, example.inputs(), rtol=1e-4, atol=1e-4).faults
    with pytest.raises((AssertionError, RuntimeError), match=r"not close|not differentiable"):
        run(example.function, example.inputs(), disable=[fault.name])
