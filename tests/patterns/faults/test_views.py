import random
import sys

import pytest
import torch
from support import run, run_plain

from fxfix.patterns.faults.views import _reshaped


def through_a_result(x):
    return (x.t() * 2).t().reshape(-1) + 1


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (through_a_result, torch.randn(3, 4)),
        (lambda x: x.t().reshape(-1) * 2, torch.randn(3, 4).t()),
        (lambda x: x.t().clone().reshape(2, 6) * 2, torch.randn(3, 4).t()),
    ],
    ids=["result", "strided input", "across an idle copy"],
)
def test_a_transpose_is_not_lost(function, x):
    with pytest.raises(AssertionError, match="not close"):
        run_plain(function, [x])
    assert run(function, [x]).faults == {"lost_transpose"}


def test_other_graphs_keep_the_optimiser_and_without_it_there_is_no_fault():
    result = run(lambda x: x.t().t().view(2, 6).t().reshape(-1) * 2, [torch.randn(3, 4)])
    assert result.report.events == [] and [op.type for op in result.graphs[0].ge].count("Transpose") == 1
    config = sys.modules["torchair"].CompilerConfig()
    config.experimental_config.enable_view_optimize = False
    assert run(through_a_result, [torch.randn(3, 4)], compiler_config=config).report.events == []


def random_view(generator, shape):
    if generator.random() < 0.5:
        return "permute", generator.sample(range(len(shape)), len(shape))
    factors = generator.sample([2, 2, 3, 1, 2], 5)
    cuts = [0, *sorted(generator.sample(range(1, 5), generator.randint(0, 3))), 5]
    return "reshape", [torch.Size(factors[start:end]).numel() for start, end in zip(cuts, cuts[1:], strict=False)]


def test_strides_of_a_reshape_are_pytorchs():
    generator = random.Random(0)
    for _ in range(500):
        x = torch.empty(2, 3, 4).permute(generator.sample(range(3), 3))
        kind, shape = random_view(generator, x.shape)
        if kind == "reshape":
            y, strides = x.reshape(shape), _reshaped(tuple(x.shape), x.stride(), tuple(shape))
            assert (strides is None) == (y.data_ptr() != x.data_ptr())
            assert strides is None or all(n == 1 or a == b for n, a, b in zip(shape, strides, y.stride(), strict=True))


@pytest.mark.slow
def test_random_chains_of_views_equal_eager():
    generator, chains = random.Random(1), []
    for _ in range(30):
        shape, chain = [2, 3, 4], []
        for _ in range(5):
            kind, argument = random_view(generator, shape)
            shape = argument if kind == "reshape" else [shape[axis] for axis in argument]
            chain += [(kind, argument), *generator.choice([[], [], [("mul", 2)]])]
        chains.append(chain)

    def function(x):
        results = []
        for chain in chains:
            y = x
            for kind, argument in chain:
                y = getattr(y, kind)(argument)
            results.append(y + 1)
        return results

    assert "lost_transpose" in run(function, [torch.randn(4, 3, 2).permute(2, 1, 0)]).faults


def test_a_strided_write_leaves_its_input_alone_and_follows_its_strides():
    def function(x, new):
        return [torch.as_strided_scatter(y, new, (2, 2), (1, 2), 1) for y in (x, x.t() * 2, (x * 2)[:, :3])], x + 1

    inputs = [torch.randn(3, 4), torch.randn(2, 2)]
    with pytest.raises(AssertionError, match="not close"):
        run_plain(function, inputs)
    assert "as_strided_scatter" in run(function, inputs).faults
