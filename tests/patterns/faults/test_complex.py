import itertools

import pytest
import torch
import torch.nn.functional as F
from support import run, run_plain
from torch import inf, nan
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode

import fxfix
from fxfix.compilers import fake_kernels
from fxfix.graph.nodes import calls, tensors_in, value_of
from fxfix.patterns.fault import operator_name
from fxfix.patterns.faults.complex_indexing import COMPLEX_INDEXING


def complex_randn(*shape, requires_grad=False):
    return torch.randn(shape, dtype=torch.complex64, requires_grad=requires_grad)


def on_complex_tensors(graphs):
    """The operators that are given a complex tensor."""
    return {
        operator_name(node.target)
        for graph in graphs
        for node in calls(graph.graph)
        if any(tensor.is_complex() for source in node.all_input_nodes for tensor in tensors_in(value_of(source)))
    }


def reads(x, rows):
    places = rows[:, None].expand(-1, 4)
    return (
        x[rows],
        x[:, rows],
        x[rows, None, rows],
        x.view(5, 2, 2)[rows, :, rows % 2],
        x.conj()[rows],
        x.index_select(-1, rows),
        x.gather(0, places),
        x.take(rows),
        x.take_along_dim(places, 0),
        x.roll((1, -2), (0, -1)),
        x.roll(3),
    )


def writes(x, rows, values, mask):
    places = rows[:, None].expand(-1, 4)
    assigned = x.clone()
    assigned[rows] = 2
    assigned[mask] = 1j
    return (
        assigned,
        x.index_put((rows,), values, accumulate=True),
        x.index_add(0, rows, values, alpha=2 - 1j),
        x.index_copy(0, rows, values),
        x.index_fill(-1, rows, 1 + 2j),
        x.scatter(0, places, values),
        x.scatter(0, places, 3),
        x.scatter_add(0, places, values),
        x.masked_fill(mask, 2j),
        x.masked_fill(mask, values[0, 0].real),
        x.masked_scatter(mask, x * 2),
    )


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_complex_reads_stay_in_the_graph(dynamic):
    result = run(reads, [complex_randn(5, 4, requires_grad=not dynamic), torch.tensor([3, 0, 3])], dynamic=dynamic)
    assert not on_complex_tensors(graph.fx for graph in result.graphs) & set(COMPLEX_INDEXING.ops)


def test_complex_writes_stay_in_the_graph():
    result = run(writes, [complex_randn(5, 4), torch.tensor([3, 0, 1]), complex_randn(3, 4), torch.randn(5, 4) > 0])
    assert not on_complex_tensors(graph.fx for graph in result.graphs) & set(COMPLEX_INDEXING.ops)


@pytest.mark.parametrize("disable", [[], ["complex_indexing"]])
def test_no_other_compiler_is_given_complex_indexing(disable):
    graphs = []

    def record(gm, example_inputs):
        graphs.append(gm)
        return gm.forward

    run(reads, [complex_randn(5, 4), torch.tensor([3, 0, 3])], compiler=record, disable=disable)
    assert bool(on_complex_tensors(graphs) & set(COMPLEX_INDEXING.ops)) == bool(disable)


def test_the_reported_table_lookup_is_cured_in_eager_mode_on_every_release():
    def look_up(table, rows):
        return torch.view_as_complex(table)[rows], table[rows], torch.view_as_complex(table).conj()[rows]

    result = run(look_up, [torch.randn(64, 8, 2), torch.tensor([0, 5, 9])], compiler="eager", target="A3:9.0.0")
    assert [event.cure for event in result.report.events for _ in range(event.count)] == ["index_real_view"] * 2, (
        result.report
    )


def test_a_selection_of_unknown_size_goes_to_the_cpu():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), pytest.warns(fxfix.FallbackWarning):
        inputs = [complex_randn(5), torch.tensor([True, False, True, True, False])]
        result = run(lambda x, mask: (x[mask], x.masked_select(mask)), inputs, compiler="eager", whole=False)
    assert [event.kind for event in result.report.events] == ["cpu", "cpu"]


@pytest.mark.parametrize("function", [torch.complex, torch.polar, lambda a, b: (a + 1j * b).conj() * b])
def test_plain_torchair_refuses(function):
    with pytest.raises(Exception, match="not implemented|auto.generate|Unsupported torch op"):
        run_plain(function, [torch.rand(3), torch.rand(3)])


@pytest.mark.slow
def test_arithmetic_trains_in_the_graph():
    def arithmetic(a, b):
        z = torch.complex(a, b) * torch.polar(a.abs(), b)
        return z.abs(), z.angle(), z.conj().imag * 2

    run(arithmetic, [torch.randn(3, 4, requires_grad=True), torch.randn(4, requires_grad=True)], dynamic=True)


def test_no_real_only_operator_of_ge_meets_a_complex_tensor():
    def arithmetic(x, y):
        return (
            (x.abs(), x.sgn(), x.std(), torch.linalg.vector_norm(x, 3, -1), x != y, x != 1j, x.isinf()),
            (torch.add(x, y, alpha=2), 1 - x, torch.addcmul(x, x, y), torch.addcdiv(x, x, y), torch.lerp(x, y, 0.3)),
            (F.pad(x, [1, 2], value=3), torch.full_like(x, 1j), x.new_full([2], 2j), x.clone().fill_(3j)),
            (x.conj_physical(), x.real * 1j, x.real.angle()),
        )

    result = run(arithmetic, [complex_randn(3, 4), complex_randn(4)])
    real_only = {"abs", "sgn", "std", "linalg_vector_norm", "ne", "isinf", "rsub", "addcmul", "addcdiv", "lerp"}
    assert not {name.split(".")[1] for name in on_complex_tensors([result.graphs[0].fx])} & real_only
    assert "AxpyV2" not in result.ge_types


def test_what_ge_computes_itself_is_left_alone():
    result = run(lambda x, y: ((x + y) * x / y - 2j * y).exp().sum(0), [complex_randn(3, 4), complex_randn(4)])
    assert not result.report.events


def test_magnitude_and_phase_at_the_extremes():
    extremes = [0.0, -0.0, 1e-30, -1e-30, 1.0, -2.0, 2e38, inf, -inf, nan]
    z = torch.view_as_complex(torch.tensor(list(itertools.product(extremes, extremes))))
    run(
        lambda z, x, n: (z.abs(), z.angle(), x.angle(), n.angle()),
        [z, z.real, torch.arange(-2, 2)],
        rtol=1e-6,
        atol=1e-37,
    )


def test_empty_and_scalar_tensors():
    def polar_form(*tensors):
        return [torch.polar(z.abs(), z.angle()).conj() * z.sgn() for z in tensors]

    run(polar_form, [complex_randn(), complex_randn(0, 3), torch.zeros(2, dtype=torch.complex64)])


def test_a_double_precision_view_is_not_narrowed():
    with pytest.warns(fxfix.FallbackWarning):
        result = run(lambda x: torch.view_as_complex(x.double() / 3) * 2, [torch.randn(3, 2)], whole=False)
    assert "Complex" not in result.ge_types


def test_a_view_keeps_its_shape_under_every_torchair():
    """torchair 2.6 replaces the fake kernel by one that keeps the last axis."""
    fake_kernels.install()
    with FakeTensorMode(), enable_python_dispatcher():
        assert torch.view_as_complex(torch.empty(11, 13, 2)).shape == (11, 13)
