import pytest
import torch
from support import run, run_plain


def choose(x):
    def inner(a):
        return torch.cond(a.max() > 2, lambda b: b.log(), lambda b: b * torch.tensor(2.0), (a,))

    return torch.cond(x.sum() > 0, inner, lambda a: a.cos(), (x,)) + 1


def test_cond_stays_in_the_graph_and_the_side_not_taken_leaves_no_trace():
    with pytest.raises(Exception, match="get_attr|cond|GraphModule"):
        run_plain(choose, [torch.ones(3)])
    result = run(choose, *([torch.full((3,), value, requires_grad=True)] for value in (1.0, 3.0, -1.0)))
    assert result.dynamo_graphs == 1 and len(result.graphs) == 2 and "both branches run" in str(result.report)


def test_a_branch_that_could_fail_when_not_taken_keeps_its_cond():
    def function(x, index):
        return torch.cond(index.max() < 3, lambda x, i: x.index_select(0, i), lambda x, i: x[:1].clone(), (x, index))

    result = run(function, *([torch.randn(3), torch.tensor([index])] for index in (1, 7)), whole=False)
    assert result.outside == ["higher_order.cond"]
