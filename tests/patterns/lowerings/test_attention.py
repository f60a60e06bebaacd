"""The attention kernels of the CPU and of other devices, which NPU tensors never trace to."""

import functools

import pytest
import support
import torch
import torch.nn.functional as F
from torch import nn

import fxfix
from fxfix.graph.nodes import calls, tensors_in, value_of
from fxfix.numerics.evaluation import evaluate
from fxfix.numerics.reference import assert_same

aten = torch.ops.aten
run, run_plain = (functools.partial(each, device="cpu") for each in (support.run, support.run_plain))
attend = F.scaled_dot_product_attention
both_ways = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def test_plain_torchair_refuses_the_cpus_operator():
    with pytest.raises(Exception, match="flash_attention_for_cpu"):
        run_plain(attend, leaves(*[(2, 3, 5, 4)] * 3))


@pytest.mark.slow
@both_ways
def test_every_kind_of_mask_trains_in_one_graph_each_way(dynamic):
    def kinds(q, k, v, keep, bias):
        causal = attend(q, k, v, is_causal=True)
        return causal if dynamic else (causal, attend(q, k, v, keep, scale=0.3), attend(q, k, v, bias))

    def inputs(queries, keys, width):
        keep = torch.rand(2, 1, queries, keys) > 0.4
        keep[0, 0, 1] = False  # a query that sees no key
        return [*leaves((2, 3, queries, width), *[(2, 3, keys, width)] * 2), keep, torch.randn(1, keys)]

    result = run(kinds, *[inputs(5, 7, 4), inputs(9, 6, 8)][: 1 + dynamic], dynamic=dynamic)
    assert (len(result.graphs), result.dynamo_graphs) == (2, 1)
    assert "attention_by_matmul" in {event.cure for event in result.report.events}


def test_a_row_that_a_finite_mask_hides_has_the_kernels_gradient():
    run(
        attend,
        [*leaves(*[(1, 2, 5, 4)] * 3), torch.zeros(5, 5).index_fill(0, torch.tensor(1), -1e9)],
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("training", [False, True])
def test_a_transformer_is_not_split(training):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).train(training)
    with torch.set_grad_enabled(training):
        assert len(run(encoder, [torch.randn(3, 5, 8)], rtol=1e-4, atol=1e-4).graphs) == 1 + training


@torch.no_grad()
@pytest.mark.parametrize("masks", [["src_mask"], ["src_key_padding_mask"], ["src_mask", "src_key_padding_mask"]])
def test_the_fast_path_of_an_encoder_layer(masks):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", norm_first=len(masks) == 1, batch_first=True).eval()
    given = dict(src_mask=torch.ones(5, 5).triu(1).bool(), src_key_padding_mask=torch.arange(15).view(3, 5) > 12)
    run(layer, dict(src=torch.randn(3, 5, 8), **{name: given[name] for name in masks}))


def test_the_reported_mask_that_broadcasts_over_queries():
    q, keep = torch.randn(2, 2, 1500, 64, dtype=torch.float16), torch.arange(3000).view(2, 1, 1, 1500) < 2500
    (graph,) = run(lambda q, keep: attend(q, q, q, keep), [q, keep], rtol=2e-3, atol=2e-3).graphs
    assert max(t.numel() for node in calls(graph.fx.graph) for t in tensors_in(value_of(node))) <= 1 << 22


@pytest.mark.slow
def test_queries_in_blocks_train(monkeypatch):
    monkeypatch.setattr("fxfix.patterns.algorithms.scores._SMALL", 1)
    inputs = [*leaves(*[(1, 2, 17, 2)] * 3), torch.randn(17, 17)]
    assert "aten.cat" in run(lambda q, k, v, m: attend(q, k, v, m) + attend(q, k, v, is_causal=True), inputs).operators


def test_the_reported_mask_beyond_key_512():
    q, kv = torch.randn(1, 12, 1, 64).bfloat16(), torch.randn(1, 12, 4096, 64).bfloat16()
    keep = (torch.arange(4096) < 1000).view(1, 1, 1, -1)
    got = torch.compile(attend, backend=fxfix.backend(target="A2", strict=True))(q, kv, kv, keep)
    torch.testing.assert_close(got, attend(q, kv[:, :, :1000], kv[:, :, :1000]), atol=1e-2, rtol=1e-2)


def test_the_reported_grouped_queries():
    run(lambda q, kv: attend(q, kv, kv, enable_gqa=True), leaves((1, 16, 8, 64), (1, 8, 8, 64)))


@pytest.mark.parametrize("fallback", [[], ["aten._scaled_dot_product_flash_attention_for_cpu"]])
def test_the_reported_view_of_the_output(fallback):
    def heads_merged(x):
        q = x.transpose(1, 2)
        return attend(q, q, q).transpose(1, 2).view(1, 10, 64) * 2

    # Each score is a square of 16 numbers, so the softmax is steep, and the judge says what rounding does to that.
    compiled = torch.compile(heads_merged, backend=fxfix.backend(target="A2", fallback=fallback, strict=True))
    assert_same(compiled, heads_merged, leaves((1, 10, 4, 16)))


KERNELS = {
    "flash": lambda q, k, v, bias: aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)[0],
    "efficient": lambda q, k, v, bias: aten._scaled_dot_product_efficient_attention(q, k, v, bias, True)[0],
    "cudnn": lambda q, k, v, bias: aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True)[0],
    "overrideable": lambda q, k, v, bias: aten._scaled_dot_product_fused_attention_overrideable(q, k, v, bias)[0],
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_kernels_of_other_devices(kernel):
    """They do not run on a CPU, so only the cure can compute them."""
    if kernel == "overrideable" and torch.__version__ < (2, 7):
        pytest.skip("this torch has no fake kernel for it")
    inputs, is_causal = leaves(*[(2, 3, 8, 8)] * 4), kernel in ("flash", "cudnn")
    compiled = torch.compile(KERNELS[kernel], backend=fxfix.backend(target="A2", strict=True), fullgraph=True)
    expected = evaluate(lambda q, k, v, bias: attend(q, k, v, None if is_causal else bias, 0.0, is_causal), inputs)
    torch.testing.assert_close(evaluate(compiled, inputs), expected)
