import pytest
import torch
from support import run, run_plain

from fxfix.graph.nodes import calls, tensors_in, value_of

MATMULS = {"MatMul", "MatMulV2", "BatchMatMul"}


def integers(dtype, *shapes):
    bounds = torch.iinfo(dtype)
    return [torch.randint(bounds.min, bounds.max, shape, dtype=dtype) for shape in shapes]


def test_plain_torchair_refuses_int8():
    with pytest.raises(Exception, match="not support int8"):
        run_plain(torch.mm, integers(torch.int8, (3, 4), (4, 5)))


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.int8, False), (torch.int32, True), (torch.int64, False)])
def test_products_wrap_around_as_eagers_do(dtype, dynamic):
    def products(a, b, bias):
        matrix, vector = a[0], b[0, :, 0]
        added = torch.addmm(bias, matrix, b[0], alpha=3, beta=2), torch.baddbmm(bias, a, b)
        return a @ b, matrix @ b[1], matrix @ vector, vector @ vector, matrix[:, :0] @ b[0, :0], *added

    result = run(products, integers(dtype, (2, 3, 7), (2, 7, 5), (5,)), dynamic=dynamic)
    assert not result.ge_types & MATMULS


def test_a_large_product_is_summed_in_slices():
    (graph,) = run(torch.mm, integers(torch.int32, (256, 250), (250, 256))).graphs
    assert max(t.numel() for node in calls(graph.fx.graph) for t in tensors_in(value_of(node))) <= 1 << 22
