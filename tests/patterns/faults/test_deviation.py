import pytest
import torch
from support import run


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_any_axes_and_correction(dynamic):
    def deviations(x):
        axes = [x.std(dim, keepdim=keepdim) for dim in (None, -1, (0, -2), (-1, 0, 1)) for keepdim in (False, True)]
        return axes, x.std(1, correction=0.5), x.std(0, correction=7), x[0, 0, 0].std(), x.var(-2), torch.std_mean(x)

    result = run(deviations, [torch.randn(4, 4, 4) + 3], dynamic=dynamic)
    assert "std_axes" in result.faults and "ReduceStdWithMean" in result.ge_types
