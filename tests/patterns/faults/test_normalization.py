import pytest
import torch
import torch.nn.functional as F
from converters import replace_converter
from support import run, run_plain
from torch import nn

import fxfix

aten = torch.ops.aten
both_ways = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
REPORTED_DTYPES = [torch.float16, torch.float32, torch.bfloat16]


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def instance_norm(x):
    return F.instance_norm(x)  # older dynamos cannot compile one of torch's own functions directly


def test_plain_torchair_refuses_instance_norm():
    with pytest.raises(Exception, match="no_stats ge_converter is not implemented"):
        run_plain(instance_norm, [torch.randn(2, 3, 5)])


@pytest.mark.slow
@both_ways
def test_every_form_trains_in_one_graph_each_way(dynamic):
    if dynamic and torch.__version__ < (2, 7):
        pytest.skip("this torch cannot trace group norm's backward with symbolic sizes")

    def forms(x, weight, bias, mean, variance):
        return (
            F.instance_norm(x, weight=weight, bias=bias),
            F.instance_norm(x.contiguous(memory_format=torch.channels_last), eps=0.1),
            F.instance_norm(x.flatten(2), mean[0], variance[0], weight, momentum=0.3),
            F.batch_norm(x[:, :, 0, 0], None, None, weight, training=True),
            F.batch_norm(x[..., None], mean[1], variance[1], None, bias, training=True),
            F.group_norm(x, 2, weight, bias),
        )

    def inputs(*shape):
        return [leaf(*shape), leaf(4), leaf(4), *([torch.rand(4), torch.rand(4)] for _ in range(2))]

    sets = [inputs(6, 4, 5, 3), inputs(7, 4, 3, 6)][: 1 + dynamic]
    result = run(forms, *sets, dynamic=dynamic, rtol=1e-4, atol=1e-4)
    assert (len(result.graphs), result.dynamo_graphs) == (2, 1)
    assert {"instance_norm", "batch_norm_statistics", "batch_norm_backward"} <= result.faults
    assert "BatchNormV3" not in result.ge_types


@pytest.mark.parametrize("dtype", REPORTED_DTYPES, ids=str)
def test_instance_norm_over_the_reported_ranks(dtype):
    shapes = [(2, 3, 9), (2, 3, 2, 2, 1, 2, 2, 3), (0, 3, 4)]
    tolerance = 4 * torch.finfo(dtype).eps + 1e-5
    inputs = [torch.randn(shape, dtype=dtype) * 300 for shape in shapes]  # squares that float16 does not hold
    run(lambda *xs: [F.instance_norm(x) for x in xs], inputs, rtol=tolerance, atol=tolerance)


def test_a_large_mean_costs_no_accuracy():
    x, weights = (torch.randn(2, 3, 500) + 1e5).requires_grad_(), torch.randn(2, 3, 500)
    exact = x.detach().double().requires_grad_()
    for norm in (instance_norm, lambda x: F.batch_norm(x, x.new_zeros(3), x.new_ones(3), training=True)):
        got, want = torch.compile(norm, backend=fxfix.backend(target="A2"))(x), norm(exact)
        torch.testing.assert_close(got, want.float())
        gradients = torch.autograd.grad(got, x, weights), torch.autograd.grad(want, exact, weights.double())
        torch.testing.assert_close(*gradients, check_dtype=False, rtol=1e-5, atol=1e-5)


def test_nan_and_infinity_stay_in_their_own_instance():
    x = torch.randn(2, 3, 6)
    x[0, 1, 2], x[1, 0, 0], x[1, 2] = torch.nan, torch.inf, 0
    run(instance_norm, [x])


def test_the_converter_does_swap_the_statistics():
    def step(x, mean, variance):
        return aten._native_batch_norm_legit_functional(x, None, None, mean, variance, True, 0.1, 1e-5)

    inputs = [torch.randn(4, 3, 2, 2), torch.zeros(3), torch.ones(3)]
    # GE's outputs 1 and 2 are the running statistics, and ATen's are the batch's.
    with pytest.raises(AssertionError, match=r"\['outputs'\]\[1\]"):
        run(step, inputs, disable=["batch_norm_statistics"])


def test_a_converter_that_orders_the_statistics_rightly_is_left_alone(monkeypatch):
    op = aten._native_batch_norm_legit_functional.default
    net, inputs = nn.BatchNorm2d(3), [torch.randn(4, 3, 2, 2)]
    with torch.no_grad():
        assert run(net, inputs).faults == {"batch_norm_statistics"}
        original = op._ge_converter

        def mended(*args, meta_outputs=None):
            y, running_mean, running_var, mean, invstd = original(*args)
            return y, mean, invstd, running_mean, running_var

        replace_converter(monkeypatch, op, mended)
        assert not run(net, inputs).faults


def test_batch_norm_in_evaluation_and_the_other_norms_are_left_alone():
    net = nn.Sequential(nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.LayerNorm(5), nn.RMSNorm(5)).eval()
    assert not run(net, [leaf(3, 4, 5)]).report.events


def test_layer_and_rms_norm_train_over_a_symbolic_width():
    def norms(x, weight):
        return [norm(x, x.shape[-1:], w) for norm in (F.layer_norm, F.rms_norm) for w in (None, weight)]

    run(norms, [leaf(3, 5), leaf(5)], [leaf(4, 7), leaf(7)], dynamic=True)


def test_weight_norm_on_each_axis():
    def weights(v, first, middle, last, vector):
        pairs = [(v, first, 0), (v, middle, 1), (v, last, 2), (vector, vector * 2, 0)]
        return [torch._weight_norm(*pair) for pair in pairs]

    result = run(weights, [leaf(4, 3, 5), leaf(4, 1, 1), leaf(1, 3, 1), leaf(1, 1, 5), leaf(6)])
    assert len(result.graphs) == 2


def test_plain_torchair_refuses_weight_norm():
    with pytest.raises(Exception, match="norm.* ge_converter is not implemented|_weight_norm_interface"):
        run_plain(torch._weight_norm, [leaf(4, 3), leaf(4, 1)])


@both_ways
def test_normalize_does_not_reach_l2normalize(dynamic):
    shapes = [(3, 5), (2, 3, 4), (2, 3, 1, 2, 1, 2, 1, 2), (0, 4), (3, 0, 2)]
    inputs = [torch.randn(shape, dtype=dtype) for shape in shapes for dtype in REPORTED_DTYPES]
    inputs = inputs[::4] if dynamic else inputs
    result = run(lambda *xs: [F.normalize(x, dim=-1) for x in xs], inputs, dynamic=dynamic)
    assert "LpNormV2" in result.ge_types
    assert not result.ge_types & {"L2Normalize", "INTrainingReduceV2", "NormalizeBBox", "RaggedBinCount"}
