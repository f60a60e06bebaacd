import importlib

import pytest
import torch
from converters import replace_converter
from support import run, run_plain

from fxfix.patterns.faults.ordering import SORT_DTYPE

aten = torch.ops.aten


def near_ties(dtype=torch.int64):
    return (torch.randperm(24).view(2, 3, 4) + 2**30).to(dtype)


@pytest.mark.parametrize("dim", [1, None])
def test_plain_torchair_gets_argmax_with_keepdim_wrong(dim):
    with pytest.raises((AssertionError, RuntimeError), match="not equal"):  # in its values, or in its shape
        run_plain(lambda x: x.argmax(dim, keepdim=True), [near_ties()])


@pytest.mark.parametrize("dynamic", [False, True])
def test_argmax_and_argmin_with_keepdim(dynamic):
    def places(*xs):
        return [f(x, dim, keepdim=True) for x in xs for f in (torch.argmax, torch.argmin) for dim in (None, 0, -1)]

    floats = torch.tensor([[1, torch.nan, 3], [3, 3, -torch.inf]])
    inputs = [near_ties(), near_ties(torch.int32).mT, floats, torch.tensor(7)]
    assert run(places, inputs, dynamic=dynamic).faults - {"no_axes"} == {"argmax_keepdim"}


def test_argmax_that_float32_holds_is_left_alone():
    inputs = [torch.randn(3, 4), near_ties()]
    assert not run(lambda x, n: (x.argmax(1, True), x.half().argmin(0, True), n.argmax(1)), inputs).report.events


@pytest.mark.parametrize("dim", [1, None])
def test_argmax_stands_down_for_a_mended_converter(monkeypatch, dim):
    ge, original = importlib.import_module("torchair._ge_concrete_graph.ge_apis"), aten.argmax.default._ge_converter

    def mended(x, dim=None, keepdim=False, meta_outputs=None):
        axes = list(range(x.rank)) if dim is None else [dim]
        return ge.Unsqueeze(original(x, dim), axes=axes) if keepdim else original(x, dim)

    replace_converter(monkeypatch, aten.argmax.default, mended)
    assert not run(lambda x: x.argmax(dim, keepdim=True), [near_ties()]).report.events


def test_max_of_narrow_integers_is_widened_on_the_eager_route_of_a2_only():
    def maxima(*xs):
        return [tuple(x.max(-1, keepdim=True)) for x in xs]

    inputs = [torch.randint(4, (3, 9)).to(dtype) for dtype in (torch.uint8, torch.int16, torch.int32, torch.int64)]
    assert [event.cure for event in run(maxima, inputs, compiler="eager").report.events] == ["max_in_int64"] * 3
    assert not run(maxima, inputs[2:], compiler="eager", target="A5").report.events


def test_bfloat16_is_sorted_in_float32_along_an_axis_of_one_only():
    def sorts(x):
        return [*x.sort(1), *x.sort(dim=-1, stable=True, descending=True), *x.sort(0)]

    result = run(sorts, [torch.randn(4, 1, dtype=torch.bfloat16, requires_grad=True)], compiler="eager")
    assert [event.cure for event in result.report.events] == ["sort_in_float32"] * 2


@pytest.mark.parametrize(("dtype", "most"), [(torch.int64, 150_000_000), (torch.int16, 725_000_000)])
def test_the_bound_on_sorting_integers(dtype, most):
    assert [SORT_DTYPE.when(torch.empty(n, dtype=dtype, device="meta"), 0) for n in (most, most + 1)] == [False, True]


@pytest.mark.skipif(torch.__version__ < (2, 8), reason="this torchair has no converter for searchsorted")
@pytest.mark.parametrize("dynamic", [False, True])
def test_isin_stays_in_the_graph(dynamic):
    def members(x, few, many):
        return torch.isin(x, few), torch.isin(x, many, invert=True), torch.isin(x, 3), torch.isin(5, few)

    run(members, [torch.arange(8), torch.tensor([2, 5]), torch.randint(4, 99, (60,))], dynamic=dynamic)
