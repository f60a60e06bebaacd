import math

import pytest
import torch
from support import run, run_plain

import fxfix
from fxfix.compilers.torchair import floats
from fxfix.passes import size_arithmetic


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


@pytest.mark.npu
@pytest.mark.filterwarnings("ignore")
def test_the_sizes_of_a_base_that_two_inputs_share(monkeypatch):
    def double_and_read(upper, lower):
        upper.mul_(2)
        return lower + 1

    def gradient(function, x, device):
        whole = x.to(device).clone()
        return torch.autograd.grad(function(whole[:3], whole[1:]).square().sum(), x)

    def compiled():
        torch._dynamo.reset()
        return torch.compile(double_and_read, backend=fxfix.backend(), dynamic=True)

    x = torch.randn(5, 7, requires_grad=True)
    torch.testing.assert_close(gradient(compiled(), x, "npu"), gradient(double_and_read, x, "cpu"))
    monkeypatch.setattr(size_arithmetic, "_host_unknown_sizes", lambda graph: [])
    with pytest.raises(Exception, match="undefined sym"):
        gradient(compiled(), x, "npu")


def smoothed_loss(scores, labels):
    return torch.nn.functional.cross_entropy(scores, labels, label_smoothing=0.15)


@pytest.mark.parametrize("cure", [(size_arithmetic, "_host_returned_fractions"), (floats, "_is_declared_narrow")])
def test_a_fraction_of_a_size_reaches_the_backward_graph(cure, monkeypatch):
    inputs = [[torch.randn(4, n, requires_grad=True), torch.randint(n, (4,))] for n in (3, 7)]
    assert run(smoothed_loss, *inputs, dynamic=True).dynamo_graphs == 1
    monkeypatch.setattr(*cure, lambda question: [])
    with pytest.raises(AssertionError):
        run(smoothed_loss, *inputs, dynamic=True)
