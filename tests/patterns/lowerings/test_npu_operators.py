"""The operators that only NPU tensors trace to: each stays in the graph, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_as_eager, run, run_plain

import fxfix

pytestmark = pytest.mark.npu
npu = torch.ops.npu
GRU = (True, 1, 0.0, True, False, False)  # what describes the module, which the kernel does not read


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def losses(x, y, row):
    target = y.detach().sigmoid()
    return [
        F.l1_loss(x, y),
        F.l1_loss(x, row.expand_as(x), reduction="none"),
        F.kl_div(x, y.exp(), reduction="batchmean"),
        F.kl_div(x, y, reduction="none", log_target=True),
        F.binary_cross_entropy_with_logits(x, target),
        F.binary_cross_entropy_with_logits(x, target, target, pos_weight=target[0] * 3, reduction="sum"),
    ]


def test_plain_torchair_cannot_train_on_these_losses():
    with pytest.raises(Exception, match="l1_loss|kl_div"):
        run_plain(losses, [leaf(3, 4), leaf(3, 4), leaf(4)])


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_derivatives_that_torch_npu_substitutes(dynamic):
    def all_of_them(x, y, row, counts):
        repeated = [
            x.repeat_interleave(2),
            x.repeat_interleave(3, -1),
            x.repeat_interleave(counts, 0, output_size=5),
            x.repeat_interleave(counts[:1], 1, output_size=8),
        ]
        renormed = [x.renorm(p, dim, 1.2) for p, dim in ((2, 0), (1, -1), (3, 1), (torch.inf, 0))]
        picked = [x.gather(0, counts[None] % 3), x[0, 0].gather(0, counts[1])]
        return losses(x, y, row), repeated, renormed, picked, x.half().float()

    run(all_of_them, [leaf(3, 4), leaf(3, 4), leaf(4), torch.tensor([2, 0, 3])], dynamic=dynamic, rtol=2e-3, atol=1e-3)


def test_torch_npus_own_dropout():
    x = (torch.rand(40, 50) + 1).npu().requires_grad_()
    y = torch.compile(lambda x: npu._npu_dropout(x, 0.25)[0], backend=fxfix.backend(strict=True), fullgraph=True)(x)
    torch.testing.assert_close((torch.autograd.grad(y.sum(), x)[0] * x).cpu(), y.cpu())
    assert 0.7 < (y != 0).float().mean() < 0.8


@pytest.mark.slow
def test_the_fused_layers_give_in_a_graph_what_they_give_eagerly():
    def layers(x, y, gamma, beta, mask):
        cos, sin = y[:1, :1].detach().cos(), y[:1, :1].detach().sin()
        return [
            npu.npu_rms_norm(x, gamma)[0],
            npu.npu_gemma_rms_norm(x.detach(), gamma.detach())[0],
            npu.npu_add_layer_norm(x, y, gamma, beta)[0],
            npu.npu_swiglu(x),
            npu.npu_geglu(x)[0],
            npu.npu_geglu(x, 2, 0, True)[0],
            npu.npu_gelu_mul(x.detach()),
            npu.npu_fast_gelu(x),
            npu.npu_silu(x),
            npu.npu_gru(
                x[0, :, :2, :4], y[0, 0, :2, :2], y[1, 0, :4, :6], y[1, 1, :2, :6], gamma[:6], beta[:6], mask, *GRU
            )[0],
            npu.npu_scaled_masked_softmax(x, mask, 0.5),
            npu.npu_rotary_mul(x, cos, sin),
            npu.npu_rotary_mul(x, cos, sin, "interleave"),
            npu.npu_moe_gating_top_k(x[0, 0], 2, norm_type=1, out_flag=True)[0],
            npu.npu_moe_gating_top_k_softmax_v2(x[0, 0].detach(), k=2, renorm=1)[:2],
        ]

    inputs = [leaf(2, 2, 32, 32), leaf(2, 2, 32, 32), leaf(32), leaf(32), torch.rand(1, 1, 32, 32) > 0.7]
    compiled = torch.compile(layers, backend=fxfix.backend(strict=True), fullgraph=True)
    assert_as_eager(compiled, lambda *given: layers(*(x.npu() for x in given)), inputs, rtol=1e-4, atol=1e-4)
