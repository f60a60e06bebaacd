import pytest
import torch
import torch.nn.functional as F
from support import assert_as_eager
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fxfix

pytestmark = pytest.mark.npu


def test_flex_attention_trains_in_the_graph():
    documents = torch.tensor([0, 0, 0, 1, 1, 1, 1, 1])
    on_npu = documents.npu()
    blocks = create_block_mask(lambda b, h, i, j: (i > j) & (on_npu[i] == on_npu[j]), None, None, 8, 8, device="npu")

    def flexible(q, k, v, slopes):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i), blocks, enable_gqa=True)

    def plain(q, k, v, slopes):
        ahead = torch.arange(8) - torch.arange(8)[:, None]
        hidden = (ahead >= 0) | (documents != documents[:, None])  # the first query of each document sees nothing
        bias = (slopes[:, None, None] * ahead).masked_fill(hidden, -torch.inf)
        return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)

    inputs = [torch.randn(shape, requires_grad=True) for shape in [(2, 4, 8, 16), (2, 2, 8, 16), (2, 2, 8, 16), (4,)]]
    compiled = torch.compile(flexible, backend=fxfix.backend(strict=True), fullgraph=True)
    assert_as_eager(compiled, plain, inputs, rtol=1e-4, atol=1e-4)
