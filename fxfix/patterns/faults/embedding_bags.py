"""What a bag of embeddings saves for its gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfix.patterns.converted import IN_GE, PROTOTYPES, converts, in_converters
from fxfix.patterns.fault import Call, Example, Fault
from fxfix.patterns.lowerings.embedding import bag_of_each_index
from fxfix.patterns.toolkit import aten

_MAX = 2  # a mode


def _drops_the_kernels_bags(call: Call) -> bool:
    lowered = call.lowered() or ()
    bags = {f"{op.name}:1" for op in lowered if op.type == "EmbeddingBag"}
    return converts(call) and all(bags.isdisjoint(op.inputs) for op in lowered)


BAG_BOOKKEEPING: Fault = Fault(
    "embedding_bag_saved",
    op=aten._embedding_bag.default,
    when=lambda offsets, call: offsets.device.type != "cpu" and BAG_BOOKKEEPING.name not in call.made_by,
    mended=_drops_the_kernels_bags,
    reason="what EmbeddingBag saves for the gradient has other shapes than PyTorch expects of an NPU",
    applies=IN_GE,
    evidence=[in_converters("_embedding_bag.py"), PROTOTYPES],
    examples=[
        Example(
            lambda weight, indices, offsets: F.embedding_bag(indices, weight, offsets, mode="sum"),
            lambda: [torch.randn(5, 3, requires_grad=True), torch.tensor([4, 0, 0, 2]), torch.tensor([0, 3])],
        )
    ],
)


@BAG_BOOKKEEPING.cure
def count_the_bags(indices: Tensor, offsets: Tensor, mode: int, padding_idx: int, call: Call, **rest: Any) -> Any:
    """Keep the kernel's sums, and work out each index's bag and each bag's size beside it."""
    sums, _, _, winners = call.op(indices=indices, offsets=offsets, mode=mode, padding_idx=padding_idx, **rest)
    bags = bag_of_each_index(sums, indices, offsets)
    sizes = bags.new_zeros(offsets.shape).index_add(0, bags, (indices != padding_idx).int())
    return sums, bags.to(indices.dtype), sizes.to(indices.dtype), winners if mode == _MAX else indices.new_zeros(0)
