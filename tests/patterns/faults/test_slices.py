import random

import pytest
import torch
from support import run

aten = torch.ops.aten


def bounds(count):
    chance, places = random.Random(3), [None, -9, -5, -3, -1, 0, 1, 2, 5, 9, 2**40]
    return [(chance.choice([1, -1]), *chance.choices(places, k=2), chance.randint(1, 3)) for _ in range(count)]


def written_and_read(every):
    def function(x):
        parts = [aten.slice(x, *each) for each in every]
        return [x.slice_scatter(part * 2, *each) for part, each in zip(parts, every)]  # noqa: B905

    return function


def test_any_bounds_are_written_to_and_differentiated():
    result = run(written_and_read(bounds(14)), [torch.randn(2, 5, requires_grad=True)])
    assert result.faults >= {"slice_scatter_bounds", "slice_backward_bounds"}


@pytest.mark.slow
def test_any_bounds_with_symbolic_sizes():
    inputs = ([torch.randn(2, size, requires_grad=True)] for size in (12, 4))
    with torch._dynamo.config.patch(specialize_int=True):  # or the bounds themselves would become symbols
        run(written_and_read(bounds(8)), *inputs, dynamic=True)


def test_bounds_from_the_end_stay_dynamic():
    def function(x):
        y = x * 2
        y[:, -3::2] = x[:, :2]
        y[-1] = x[0]
        return y

    result = run(function, *([torch.randn(3, size, requires_grad=True)] for size in (7, 12)), dynamic=True)
    assert result.dynamo_graphs == 1 and "slice_scatter_bounds" in result.faults
