"""The inductor adapter, on PyTorch's own CPU generator."""

import pytest
import torch
import torch.nn.functional as F
from support import run
from torch._inductor import config
from torch._inductor.utils import run_and_get_code

import fxfix
from fxfix.compilers.inductor.routes import routes_of
from fxfix.evaluation import evaluate
from fxfix.patterns.fault import ACLNN, INDUCTOR, Scope

aten = torch.ops.aten


def smooth(x, w):
    return F.hardswish(x @ w).sum(-1)


def smooth_inputs(rows=6):
    return torch.randn(rows, 4, requires_grad=True), torch.randn(4, 5, requires_grad=True)


def generated(function, inputs, **settings):
    """The text of every module that inductor writes, without the comments that number the compile."""
    torch._dynamo.reset()
    with config.patch(fx_graph_cache=False):
        _, modules = run_and_get_code(evaluate, torch.compile(function, **settings), inputs)
    return [[line for line in module.splitlines() if not line.lstrip().startswith("#")] for module in modules]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_clean_model_generates_the_same_code(dynamic):
    backend = fxfix.backend("inductor", target="A2")
    plain = generated(smooth, smooth_inputs(), dynamic=dynamic)
    assert len(plain) == 2
    assert generated(smooth, smooth_inputs(), dynamic=dynamic, backend=backend) == plain
    assert not backend.report.events


def test_an_operator_in_fallback_is_seen_before_inductor_decomposes_it():
    options = dict(
        compiler="inductor", dynamic=True, whole=False, fallback=["aten.hardswish", "aten.hardswish_backward"]
    )
    result = run(smooth, smooth_inputs(), smooth_inputs(9), **options)
    assert result.outside == ["aten.hardswish.default", "aten.hardswish_backward.default"]


def test_a_fault_is_seen_before_inductor_decomposes_it_and_its_cure_is_decomposed_after():
    fault = fxfix.Fault("mine", op=aten.hardswish, reason="test", applies=Scope(routes={INDUCTOR}))
    fault.cure(lambda x: x * F.hardsigmoid(x))
    assert run(smooth, smooth_inputs(), compiler="inductor", faults=[fault]).faults == {"mine"}


def test_routes_follow_the_lowerings():
    x = torch.ones(2, 2)
    assert routes_of(aten.add.Tensor, (x, x), {}) == {INDUCTOR}
    assert routes_of(aten._fft_r2c.default, (x, [0], 0, True), {}) == {ACLNN}
    assert ACLNN in routes_of(aten.mm.default, (x, x), {})
    assert ACLNN in routes_of(aten.mul.Tensor, (x.cfloat(), x), {})


def test_mode_and_options_reach_inductor():
    seen = []

    def look(graph):
        seen.append((config.coordinate_descent_tuning, config.size_asserts))

    backend = fxfix.backend("inductor")
    with config.patch(post_grad_custom_pre_pass=look):
        torch.compile(lambda x: x @ x, backend=backend, options={"size_asserts": False})(torch.ones(2, 2))
        torch.compile(lambda x: x.t(), backend=backend, mode="max-autotune-no-cudagraphs")(torch.ones(2, 2))
    assert seen == [(False, False), (True, True)]


@pytest.mark.parametrize(
    ("settings", "message"), [({"options": {"size_assert": 1}}, "size_asserts"), ({"mode": "quick"}, "quick")]
)
def test_a_bad_mode_or_option_is_named(settings, message):
    with pytest.raises(fxfix.Error, match=message):
        torch.compile(lambda x: x + 1, backend=fxfix.backend("inductor"), **settings)(torch.ones(2))
