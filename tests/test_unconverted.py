"""Cures for operators that have no converter: equal to eager on awkward values, and wholly in the graph."""

import pytest
import torch
from support import run, run_plain

both_ways = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def awkward(*shape, dtype=torch.float32):
    """Many ties, and the extremes of the dtype."""
    x = torch.randint(-2, 3, shape).to(dtype)
    if dtype != torch.bool:
        extremes = (
            [torch.nan, torch.inf, -torch.inf]
            if x.is_floating_point()
            else [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
        )
        x.view(-1)[torch.randperm(x.numel())[: 2 * len(extremes)]] = torch.tensor(extremes * 2, dtype=dtype)
    return x


def assigned(x, index, values):
    x = x.clone()
    x[index] = values
    return x


@pytest.mark.parametrize(
    "function",
    [lambda x: assigned(x, x.argmax(1), 1.0), lambda x: x.amax(0), lambda x: x.var(0), lambda x: x.roll(1, 0)],
    ids=["index_put", "amax", "var", "roll"],
)
def test_plain_torchair_fails(function):
    with pytest.raises(Exception, match="ge_converter is not implemented"):
        run_plain(function, [torch.randn(3, 3)])


@both_ways
def test_indexing_forward_and_backward(dynamic):
    def function(x, repeated, distinct, values):
        column = repeated[:, None]
        return (
            x[repeated],
            x[:, column, distinct],
            x[column, :, distinct],
            assigned(x, (slice(None), distinct), values),
            assigned(x, (distinct, slice(None), distinct), 2.0),
            assigned(x, (..., distinct), values[None, None, :1, 0]),
            x.index_put((column, distinct), values, accumulate=True),
        )

    def inputs(a, b, c):
        return [leaf(a, b, c), torch.tensor([1, -1, 1, a - 1, 0, 1, 2]), torch.tensor([-1, 0, 2]), leaf(3, c)]

    result = run(function, inputs(4, 5, 6), *[inputs(8, 9, 10)] * dynamic, dynamic=dynamic)
    assert (result.dynamo_graphs, len(result.graphs)) == (1, 2)


@both_ways
def test_masks(dynamic):
    def function(x, mask, rows, source):
        return (
            assigned(x, mask, 1.5),
            assigned(x, mask, rows),
            assigned(x, mask, x[0, 0]),
            assigned(x, (slice(None), mask[0]), -1.0),
            assigned(x, mask & False, rows[:0]),
            x.index_put((mask,), rows, accumulate=True),
            x.masked_scatter(mask[..., None], source),
        )

    mask = torch.randperm(12).view(3, 4) < 7
    run(function, [awkward(3, 4, 5), mask, awkward(7, 5), leaf(6, 8)], dynamic=dynamic)


@pytest.mark.parametrize("column", [4, -5])
def test_an_index_out_of_range_does_not_land_in_another_row(column):
    inputs = [torch.zeros(3, 4), torch.tensor([1]), torch.tensor([column])]
    with pytest.raises(RuntimeError, match="index 12 is out of bounds"):
        run(lambda x, i, j: assigned(x, (i, j), 1.0), inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.uint8, torch.bool], ids=str)
def test_extremes_keep_nan_ties_and_the_ends_of_the_range(dtype):
    def function(x):
        return (
            (x.amax(), x.amax((0, -1)), x.amin(1, keepdim=True), x.amin((0, 1, 2), keepdim=True), x.min()),
            (*x.min(-1), *x.min(0, keepdim=True), *x.aminmax(dim=1), *x.aminmax(), x[0, 0, 0].amin(0)),
            (x.all(1), x.all((0, 2), keepdim=True), x.any((0, 1)), x[:0].all(0)),
        )

    run(function, [awkward(3, 4, 5, dtype=dtype)])


@both_ways
def test_variance_extremes_and_roll_with_gradients(dynamic):
    def function(x):
        spreads = x.var(), x.var((0, 2), correction=0), *torch.var_mean(x, -1, keepdim=True), *torch.std_mean(x, 1)
        ties = x.round()
        return spreads, (ties + x - x.detach()).amax((0, 1)), x.amin(-1), x.min(), x.roll((-7, 2), (1, 2)), x.roll(3)

    result = run(function, [leaf(3, 4, 5)], *[[leaf(6, 9, 2)]] * dynamic, dynamic=dynamic)
    assert (result.dynamo_graphs, len(result.graphs)) == (1, 2)


def test_variance_is_stable_and_keeps_its_edge_cases():
    def function(x, half):
        return (x + 1000).var(1), half.var(), x[:1].var(0), x.var(0, correction=9), x[:0].var(0), x[0, 0].var()

    run(function, [torch.randn(3, 500), torch.randn(4000).half() * 20])
