"""A custom operator is held to its fake kernel wherever it really runs."""

import custom_ops as ops
import pytest
import torch
from support import run

import fxfix

LIES = {
    "size": (lambda x: ops.sums_long_inputs(x) + x, r"output 0 is float32\[1, 3\], .* promised float32\[8, 3\]"),
    "dtype": (lambda x: ops.widens(x) + x, r"output 0 is float64\[8, 3\], .* promised float32\[8, 3\]"),
    "count": (lambda x: ops.halves(x, True)[0] * 2, "the result is 4 values, .* promised 2 values"),
    "rank, with mutation": (lambda x: ops.counts(x, x.sum(), True)[1] + x, r"output 1 is float32\[\], "),
    "missing": (lambda x: ops.maybe(x, True, False)[0] * 2, r"output 1 is None, .* promised float32\[8, 3\]"),
    "unpromised": (lambda x: ops.maybe(x, False, True)[0] * 2, r"output 1 is float32\[8, 3\], .* promised None"),
    "data": (lambda x: ops.positives(x, True)[1].sum(), r"output 1 is float32\[\d+\], .* promised float32\[u0\]"),
    "branch": (lambda x: torch.cond(x.abs().sum() > 0, ops_branch, torch.neg, (x,)), r"output 0 is float32\[1, 3\]"),
}


@pytest.fixture(autouse=True)
def sizes_from_data():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        yield


def ops_branch(x):
    return ops.sums_long_inputs(x) + x


def compiled(function, compiler, **settings):
    return torch.compile(function, backend=fxfix.backend(compiler, target="A2"), fullgraph=True, **settings)


@pytest.mark.parametrize(
    ("compiler", "lie"),
    [
        *(("eager", lie) for lie in LIES),
        *((c, lie) for c in ("inductor", "torchair") for lie in ("size", "rank, with mutation")),
    ],
)
def test_a_lie_names_the_operator_both_shapes_and_the_line(compiler, lie):
    function, message = LIES[lie]
    with pytest.raises(fxfix.ShapeMismatch, match=message) as raised:
        compiled(function, compiler)(torch.randn(8, 3))
    assert "fxfix_test." in str(raised.value) and "test_contracts.py:" in str(raised.value)


def test_without_fxfix_the_broadcast_hides_it():
    result = torch.compile(LIES["size"][0], backend="aot_eager")(torch.randn(8, 3))
    assert result.shape == (8, 3)


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_each_new_shape_is_checked_and_a_breach_is_not_forgotten(compiler):
    function = compiled(LIES["size"][0], compiler, dynamic=True)
    torch.testing.assert_close(function(torch.ones(4, 3)), torch.full((4, 3), 2.0))
    for _ in range(2):
        with pytest.raises(fxfix.ShapeMismatch, match=r"float32\[9, 3\]"):
            function(torch.ones(9, 3))


def test_the_line_is_that_of_the_guilty_call():
    def twice(short, long):
        first = ops.sums_long_inputs(short)
        second = ops.sums_long_inputs(long)
        return first, second

    with pytest.raises(fxfix.ShapeMismatch, match="second = "):
        compiled(twice, "eager")(torch.ones(2), torch.ones(9))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("compiler", ["eager", "torchair"])
def test_honest_operators_of_every_form_give_eagers_results(compiler, dynamic):
    def honest(x, counter):
        y = ops.counts(ops.unconverted(x.sin()), counter, False)[1]
        return ops.halves(y, False)[1].cos(), ops.maybe(y, False, False)[0], ops.positives(y, False)[1].sum()

    inputs = ([torch.randn(n, 3), torch.zeros(())] for n in (8, 6))
    result = run(honest, *inputs, compiler=compiler, dynamic=dynamic, whole=False)
    assert not [event for event in result.report.events if event.kind == "unverified"]
    assert ("fxfix_test.unconverted.default" in result.outside) == (compiler == "torchair")


def test_a_backward_graph_is_checked_too():
    class Lying(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return ops.sums_long_inputs(grad) + grad

    loss = compiled(lambda x: Lying.apply(x), "eager")(torch.ones(8, 3, requires_grad=True)).sum()
    with pytest.raises(fxfix.ShapeMismatch, match="sums_long_inputs"):
        loss.backward()
