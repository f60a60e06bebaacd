import math

import pytest
import torch
from support import run, run_plain


def to_next_eight(x):
    return x * (-x.shape[0] % 8)


def scaled(x):
    return x * math.floor(x.shape[0] * (0.7 * 3))  # 2.0999999999999996, but 2.1 in float32


@pytest.mark.parametrize("function", [to_next_eight, scaled])
def test_sizes_are_computed_as_python_does(function):
    with pytest.raises(AssertionError, match="not close"):
        run_plain(function, [torch.ones(10)], dynamic=True)
    result = run(function, [torch.ones(10)], [torch.ones(19)], dynamic=True)
    assert result.dynamo_graphs == len(result.graphs) == 1


def test_arithmetic_that_is_the_same_is_left_alone():
    result = run(lambda x: x * (x.shape[0] % 8) + math.ceil(x.shape[0] / 4), [torch.ones(10)], dynamic=True)
    assert not result.report.events
