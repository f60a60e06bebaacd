import math

import pytest
import torch
import torch.nn.functional as F
from support import run, run_plain

import fxfix
from fxfix.compilers.torchair import entry, floats
from fxfix.passes import input_views, size_arithmetic
from fxfix.passes.rewriter import Rewriter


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


def smoothed_loss(scores, labels):
    return F.cross_entropy(scores, labels, label_smoothing=0.15)


@pytest.mark.parametrize(
    "undone", [(input_views, "SYMBOLIC", ()), (floats, "_is_declared_narrow", lambda value: False)], ids=["out", "in"]
)
def test_a_fraction_of_a_size_reaches_the_backward_graph(undone, monkeypatch):
    inputs = [[torch.randn(4, n, requires_grad=True), torch.randint(n, (4,))] for n in (3, 7)]
    result = run(smoothed_loss, *inputs, dynamic=True)
    assert result.dynamo_graphs == 1 and len(result.graphs) == 2
    monkeypatch.setattr(*undone)
    with pytest.raises(AssertionError):
        run(smoothed_loss, *inputs, dynamic=True)


def test_a_saved_number_that_is_also_made_a_tensor_stays_a_number(monkeypatch):
    def loss(scores, labels, ignored):
        return F.nll_loss(scores, labels, ignore_index=ignored)

    inputs = [torch.randn(3, 5, 4, requires_grad=True), torch.randint(5, (3, 4)), 2]
    run(loss, inputs, dynamic=True)
    monkeypatch.setattr(input_views, "SYMBOLIC", ())
    with pytest.raises(AssertionError, match="torch.Tensor"):
        run(loss, inputs, dynamic=True)


def double_and_read(first, second):
    first.mul_(2)
    return second + 1


def assert_gradient_of_shared_inputs(share, *shape):
    def gradient(function, device):
        return torch.autograd.grad(function(*share(x.to(device).clone())).square().sum(), x)

    torch._dynamo.reset()
    x = torch.randn(shape, requires_grad=True)
    compiled = torch.compile(double_and_read, backend=fxfix.backend(), dynamic=True)
    torch.testing.assert_close(gradient(compiled, "npu"), gradient(double_and_read, "cpu"))


@pytest.mark.npu
@pytest.mark.filterwarnings("ignore")
def test_the_sizes_of_a_base_that_two_inputs_share(monkeypatch):
    assert_gradient_of_shared_inputs(lambda x: (x[:3], x[1:]), 5, 7)
    monkeypatch.setattr(input_views, "SYMBOLIC", ())
    with pytest.raises(Exception, match="undefined sym of"):
        assert_gradient_of_shared_inputs(lambda x: (x[:3], x[1:]), 5, 7)


@pytest.mark.npu
@pytest.mark.filterwarnings("ignore")
def test_the_strides_of_a_base_that_two_inputs_share(monkeypatch):
    with torch.fx.experimental._config.patch(use_duck_shape=False):  # the base gets symbols of its own
        assert_gradient_of_shared_inputs(lambda x: (x, x[:]), 5, 7, 9)
        monkeypatch.setattr(size_arithmetic, "_host_unknown_strides", lambda graph: [])
        with pytest.raises(Exception, match="undefined symbol"):
            assert_gradient_of_shared_inputs(lambda x: (x, x[:]), 5, 7, 9)


@pytest.mark.npu
@pytest.mark.filterwarnings("ignore")
def test_a_decision_on_the_sizes_of_a_shared_base_is_guarded(monkeypatch):
    def cure(rewriter):
        first = rewriter.gm.graph.find_nodes(op="placeholder")[0].meta["val"]
        assert not torch.is_tensor(first) or first.shape[0] != 77  # as torchair's view optimiser may
        usual(rewriter)

    usual = Rewriter.cure
    monkeypatch.setattr(Rewriter, "cure", cure)
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        assert_gradient_of_shared_inputs(lambda x: (x, x[:]), 5, 7, 9)
        monkeypatch.setattr(entry, "watch_guarded_bases", lambda: None)
        with pytest.raises(Exception, match="sources must not be empty|index out of range"):
            assert_gradient_of_shared_inputs(lambda x: (x, x[:]), 5, 7, 9)
