import pytest
import torch
from support import run

from fxfix.graph.nodes import calls


@pytest.mark.parametrize(("repeats", "steps"), [((2, 2, 2, 2, 1), 1), ((1, 2, 2, 2, 2), 2), ((2,) * 8, 3)])
def test_each_repeat_has_at_most_three_inner_axes(repeats, steps):
    seen = []

    def record(gm, example_inputs):
        seen.extend(node.args[1] for node in calls(gm.graph) if node.target is torch.ops.aten.repeat.default)
        return gm

    run(lambda x: x.repeat(repeats), [torch.randn(2, 1, 3)], compiler=record)
    assert len(seen) == steps
    assert all(sum(count > 1 for count in counts[1:]) <= 3 for counts in seen)
