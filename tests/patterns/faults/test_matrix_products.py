import pytest
import torch
from support import run

pytestmark = pytest.mark.npu
SHAPES = [
    *(((2, 3, 5), (5, 4)), ((5,), (5,)), ((3, 5), (5,)), ((5,), (5, 4)), ((2, 3, 5), (5,)), ((5,), (2, 5, 4))),
    *(((3, 5), (2, 5, 4)), ((1, 3, 5), (2, 5, 4)), ((2, 3, 5), (1, 1, 5, 4)), ((2, 1, 3, 5), (6, 5, 4))),
]


def products(*operands):
    return [left @ right for left, right in zip(operands[::2], operands[1::2])]  # noqa: B905


@pytest.mark.parametrize(
    ("mask", "dynamic"),
    [((True, True), False), ((True, False), False), pytest.param((False, True), True, marks=pytest.mark.slow)],
)
def test_gradients_of_any_broadcast(mask, dynamic):
    inputs = [torch.randn(pair[side], requires_grad=mask[side]) for pair in SHAPES for side in (0, 1)]
    assert "matmul_backward_broadcast" in run(products, inputs, dynamic=dynamic).faults


def test_a_weights_gradient_is_one_product_whatever_the_batch():
    layer = torch.nn.Linear(5, 8, bias=False)
    result = run(layer, *([torch.randn(batch, 3, 5)] for batch in (2, 7)), dynamic=True)
    kernels = [kernel.type for kernel in result.graphs[-1].kernels]
    assert result.dynamo_graphs == 1 and kernels.count("MatMul") == 1 and "ReduceSum" not in kernels


def test_equal_batches_are_left_alone():
    inputs = [torch.randn(2, 6, *size, requires_grad=True) for size in [(3, 5), (5, 4)]]
    assert not run(products, inputs).report.events


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_factor_of_zero_drops_its_term(dynamic):
    def sums(x, left, right):
        return [
            torch.baddbmm(x, left, right, beta=0, alpha=2),
            torch.addmm(x.half(), left[0].half(), right[0].half(), beta=0),
            torch.addmm(x, left[0], right[0], alpha=0, beta=3),
        ]

    inputs = [torch.tensor([1, torch.nan, 2]), torch.ones(2, 4, 5), torch.ones(2, 5, 3)]
    assert run(sums, inputs, dynamic=dynamic).faults == {"addmm_zero_factor"}


def test_scores_in_half_precision_overflow_only_where_eagers_do():
    def scores(x, query, key):
        return [torch.baddbmm(x, query, key, beta=0, alpha=alpha) for alpha in (0.125, -(80**-0.5), 1e-6)]

    query, key = (torch.rand(shape).half() * 20 + 40 for shape in [(2, 3, 64), (2, 64, 5)])
    assert (query @ key).isinf().all()
    assert "addmm_zero_factor" in run(scores, [torch.zeros(1).half(), query, key], rtol=2e-3, atol=0).faults
