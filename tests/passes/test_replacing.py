"""What every replacement is held to."""

import contextlib

import pytest
import torch
from support import run

from fxfix.passes import replacing


@pytest.mark.filterwarnings("ignore")
def test_a_decomposition_may_not_take_integers_through_fractions(monkeypatch):
    def function(grad, x, target):
        return torch.ops.aten.smooth_l1_loss_backward(grad, x, target, 0, 1.0)

    inputs = [torch.tensor(values, dtype=torch.uint8) for values in ([3, 3, 3], [1, 200, 7], [9, 2, 7])]
    assert "through fractions" in str(run(function, inputs, whole=False).report)
    monkeypatch.setattr(replacing, "kept_whole", lambda *call: contextlib.nullcontext())
    with pytest.raises(AssertionError):
        run(function, inputs, whole=False)
