"""Operands and numbers of every dtype, against eager. Each test compiles one graph of many calls."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import run

from fxfix.limits import ge as limits
from fxfix.patterns.faults.kernel_dtypes import GAPS

aten = torch.ops.aten
both_ways = pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])


def numbers(dtype):
    values = torch.tensor([[-3, -1, 0, 1], [2, 0.3, 44, 100], [7, 5, 0.1, 2]])
    return values.to(dtype) if dtype.is_floating_point else values.long().to(dtype)


@both_ways
def test_comparisons_promote_as_pytorch_does(dynamic):
    def compare(point, *tensors):
        pairs = itertools.pairwise(tensors)
        with_numbers = [[x < 0.5, x >= 0.5, x <= 0.3, x < 2, x >= 300, x <= -1, x != x.shape[1]] for x in tensors]
        return with_numbers, [x >= point for x in tensors], [[x == y, x < y, torch.stack([x, y])] for x, y in pairs]

    tensors = [numbers(dtype) for dtype in (torch.int64, torch.float16, torch.bool, torch.uint8)]
    assert run(compare, [torch.tensor(0.1), *tensors], dynamic=dynamic).faults >= {"compared_number", "mixed_operands"}


@both_ways
def test_a_factor_keeps_its_range_beside_half_precision(dynamic):
    def scale(x, scale):
        return [
            *(x / 1e5, x / 1e-6 / 1e3, aten.mul.Scalar(x, 1e-7), x / scale, x * (1 / scale), x // 30.3),
            *(torch.div(x, 27.7, rounding_mode="trunc"), torch.addcmul(x, x, x / 6e4, value=1e-7), x / x.shape[0]),
        ]

    x = torch.tensor([6e4, -3e4, 0.01, 303, 0, torch.nan]).half()
    assert "half_factor" in run(scale, [x, torch.tensor(65536.0)], dynamic=dynamic).faults


def test_a_symbolic_divisor_may_outgrow_float16():
    result = run(lambda x: x / x.shape[0], *([torch.full((size,), 100.0).half()] for size in (5, 70_000)), dynamic=True)
    assert result.dynamo_graphs == 1


@both_ways
def test_integers_in_functions_of_floats(dynamic):
    def functions(x, y):
        return [
            *(x.sin(), x.tanh(), x.abs().rsqrt(), (x > 0).sigmoid(), x.ceil(), x.round(), x.isinf(), x.nan_to_num()),
            *(x.clamp(min=200.5), x.clamp(max=y * 9), F.threshold(x, -0.5, 7.5), x + 300, torch.sub(x, 2, alpha=3)),
            *(torch.sub(y, x, alpha=0.5), torch.lerp(y, y * 2, 3), y.slice_scatter(x[:1], 0, 1, 2)),
            *(torch.searchsorted(y[0], x), aten.constant_pad_nd(x, [1, 0]), F.pad(x.long(), [0, 1], value=2**30 + 1)),
        ]

    run(functions, [numbers(torch.int8), numbers(torch.float32)], dynamic=dynamic)


@pytest.mark.parametrize("dtype", [torch.uint8, pytest.param(torch.int16, marks=pytest.mark.slow)])
def test_short_integers_and_bool_where_no_kernel_takes_them(dtype):
    def calls(x, flags):
        return [
            *(-x, x % 3, 7 % (x | 1), x.masked_fill(flags, -1), x.max(1), x.topk(2)[0], x.maximum(x.flip(0)), x.any(0)),
            *(F.max_pool2d(x[None], 2), flags.max(), flags.max(0), flags.sort()[0], flags.sign(), flags >= True),
            *(flags.sum(1, dtype=torch.bool), flags.maximum(flags.flip(1))),
        ]

    assert "ge_kernel_dtype" in run(calls, [numbers(dtype), numbers(torch.bool)]).faults


def test_each_gap_is_in_the_vendors_table():
    def is_refused(ge_type, dtype):
        name = str(dtype).removeprefix("torch.")
        return bool(limits.refused_dtypes(ge_type, dict.fromkeys(["x", "x1", "k", "input_data", "values"], name)))

    for gap in set(GAPS.values()) - {GAPS[aten.pow.Scalar]}:  # GE widens Pow's inputs, but not its result back
        assert all(is_refused(gap.ge_type, dtype) for dtype in gap.lacks), gap


def test_factories_follow_the_default_dtype():
    def made(x):
        return [
            torch.zeros(2, device=x.device),
            torch.ones(2, device=x.device),
            torch.linspace(0, 1, 3, device=x.device),
        ]

    torch.set_default_dtype(torch.float16)
    try:
        assert run(made, [torch.ones(1)]).faults >= {"default_dtype"}
    finally:
        torch.set_default_dtype(torch.float32)


def test_ranges_have_eagers_length_and_values():
    bounds = [(0, 0.3, 0.1), (1, 1.3, 0.1), (0, 2.7, 0.3), (0.1, 3.1, 1), (0, 2.1, 0.7), (5, -1.2, -0.2)]

    def ranges(x):
        return [
            [torch.arange(*each, device=x.device) for each in bounds],
            torch.arange(2**31, 2**31 + 3, device=x.device),
            torch.arange(1, 9, 2, dtype=torch.uint8, device=x.device),
            torch.arange(0.5, 4, 1.5, dtype=torch.int32, device=x.device),
            torch.linspace(0.5, 9, 4, dtype=torch.int64, device=x.device),
            torch.arange(2, x.shape[0], device=x.device),
            torch.arange(0, 1, 1 / x.shape[0], device=x.device),
        ]

    result = run(ranges, [torch.ones(5)], [torch.ones(25)], dynamic=True)
    assert result.faults >= {"arange_bounds", "linspace_bounds"} and result.dynamo_graphs == 1


def test_bits_are_viewed_in_a_wider_and_a_narrower_dtype():
    def views(x):
        return (x * 3).view(torch.uint8) + 1, (x + 1).view(torch.int64) - 1, x.view(torch.int16)

    assert "bit_view_rank" in run(views, [torch.arange(12, dtype=torch.int32).view(3, 4) * 99991], whole=False).faults
