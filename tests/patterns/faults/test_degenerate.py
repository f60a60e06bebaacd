import pytest
import torch
import torch.nn.functional as F
from support import run


def test_a_tensor_with_no_axes_counts_as_one_element():
    def along_no_axis(x, vector, index):
        return [
            *(x.sum(0), x.mean(-1, True), x.max(0), x.argmax(0), x.sort(0), x.topk(1), x.cumsum(0), x.softmax(0)),
            *(x.logsumexp(0), x.flip(0), x.any(0), x.norm(dim=0), x.gather(0, index), x.gather(0, index.expand(2))),
            *(vector.gather(0, index), vector.index_select(0, index), x.index_add(0, index, x), x.scatter(0, index, 2)),
            vector.scatter_add(0, index, x),
        ]

    result = run(along_no_axis, [torch.randn(()), torch.randn(3), torch.tensor(0)])
    assert "no_axes" in result.faults and not any(graph.doubts for graph in result.graphs)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_tensors_with_no_elements(dynamic):
    def of_nothing(empty, x, index):
        return [
            *(torch.ops.aten.sum(empty, None), empty.sum([], True), empty.logsumexp(0), empty.logsumexp((0, 1), True)),
            *(torch.cat([empty.flatten(), x], 1), x.scatter(0, index, x), empty.std(0)),
        ]

    inputs = [torch.randn(0, 3), torch.randn(2, 4), torch.zeros(0, 3, dtype=torch.int64)]
    with pytest.warns(UserWarning, match="degrees of freedom"):
        assert run(of_nothing, inputs, dynamic=dynamic).faults >= {"empty_reduction", "cat_of_empty", "scatter_source"}


def test_inputs_with_no_batch_axis_train():
    def unbatched(image, scores, label):
        return F.avg_pool2d(image, 2), F.max_pool2d(image, 2), F.nll_loss(scores, label, reduction="none")

    result = run(unbatched, [torch.randn(3, 4, 6).requires_grad_(), torch.randn(5).requires_grad_(), torch.tensor(2)])
    assert "no_batch_axis" in result.faults and not any(graph.doubts for graph in result.graphs)
