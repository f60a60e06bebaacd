"""torch_npu's operators, defined here with the schemas and fake shapes of torch_npu 2.13.0."""

import functools
import importlib

import pytest
import torch
from support import run, run_plain

import fxfix
from fxfix.graph.nodes import calls, value_of
from fxfix.patterns.faults.attention import reference

npu = torch.ops.npu
GRAD = (
    "(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, *, Tensor? pse=None,"
    " Tensor? padding_mask=None, Tensor? atten_mask=None, Tensor? softmax_max=None, Tensor? softmax_sum=None,"
    " Tensor? softmax_in=None, Tensor? attention_in=None, float scale_value=1., float keep_prob=1.,"
    " int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, {state}, int sparse_mode=0,"
    ' bool gen_mask_parallel=True, bool sync=False, str softmax_layout="", Tensor? sink=None) -> ({results})'
)
V3_STATE = (
    "Tensor? seed=None, Tensor? offset=None, SymInt[]? prefix=None, Tensor? actual_seq_qlen=None,"
    " Tensor? actual_seq_kvlen=None"
)
OLDER_STATE = (
    "int seed=0, int offset=0, int numels=0, int[]? prefix=None, int[]? actual_seq_qlen=None,"
    " int[]? actual_seq_kvlen=None"
)
SETTINGS = ["head_num", "input_layout", "pse", "atten_mask", "keep_prob", "pre_tockens", "next_tockens", "sparse_mode"]


def grad_kernel(name, *args, **kwargs):
    given = reference.named(name, args, kwargs)
    inputs = [given.pop(name).detach().requires_grad_() for name in ("query", "key", "value")]
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        output = reference.attend(*inputs, scale=given["scale_value"], **given)[0]
        gradients = [gradient.contiguous() for gradient in torch.autograd.grad(output, inputs, given["dy"])]
    return *gradients, *spare_gradients(name, output)


def grad_fake(name, query, key, value, *args, **kwargs):
    return *(x.new_empty(x.shape) for x in (query, key, value)), *spare_gradients(name, query)


def spare_gradients(name, like):
    return (like.new_zeros(0), like.new_zeros(())) if name.endswith("v3") else (None,)


def save(ctx, inputs, output):
    ctx.given = reference.named("npu_fusion_attention_v3", inputs, {})
    ctx.save_for_backward(*inputs[:3], *output)


def backward(ctx, dy, *unused):
    query, key, value, output, peak, total, empty, seed, offset = ctx.saved_tensors
    saved = dict(softmax_max=peak, softmax_sum=total, softmax_in=empty, attention_in=output, seed=seed, offset=offset)
    settings = {name: ctx.given[name] for name in SETTINGS}
    gradients = npu.npu_fusion_attention_grad_v3(
        query, key, value, dy, scale_value=ctx.given["scale"], **saved, **settings
    )
    return *gradients[:3], *[None] * (len(ctx.needs_input_grad) - 3)


@pytest.fixture(scope="module", autouse=True)
def operators(torchair):
    library = reference.register()
    # The older gradient has four results, as up to torch_npu 2.8: its converter gives no fifth.
    for name, state, count in [
        ("npu_fusion_attention_grad_v3", V3_STATE, 5),
        ("npu_fusion_attention_grad", OLDER_STATE, 4),
    ]:
        library.define(name + GRAD.format(state=state, results=", ".join(["Tensor"] * count)))
        library.impl(name, functools.partial(grad_kernel, name), "CPU")
        torch.library.register_fake(f"npu::{name}", functools.partial(grad_fake, name), lib=library)
    torch.library.register_autograd("npu::npu_fusion_attention_v3", backward, setup_context=save, lib=library)
    importlib.import_module("torchair._ge_concrete_graph.ge_converter.custom.npu_fusion_attention")


def heads(layout, count, length, width=8):
    sizes = dict(B=2, N=count, S=length, D=width, H=count * width)
    return torch.randn([sizes[axis] for axis in layout], requires_grad=True)


def layers(q, k, v, mask=None, layout="BNSD", depth=2, **settings):
    for _ in range(depth):
        q = q + npu.npu_fusion_attention_v3(q, k, v, 4, layout, atten_mask=mask, scale=0.3, **settings)[0]
    return q


def qkv(layout="BNSD", queries=5, keys=7):
    return [heads(layout, 4, queries), heads(layout, 2, keys), heads(layout, 2, keys)]


def test_plain_torchair_refuses_v3():
    with pytest.raises(Exception, match="npu_fusion_attention_v3"):
        run_plain(layers, qkv())


@pytest.mark.parametrize(("layout", "dynamic"), [("BNSD", True), ("BSH", False), ("BSND", False), ("SBH", False)])
def test_v3_reaches_the_same_kernel_in_one_graph_each_way(layout, dynamic):
    sets = [[*qkv(layout, n, n + 2), torch.ones(n, n + 2).triu(1).bool()] for n in (5, 9)[: 1 + dynamic]]
    result = run(lambda *inputs: layers(*inputs, layout), *sets, dynamic=dynamic)
    assert (len(result.graphs), result.dynamo_graphs) == (2, 1)
    assert {"FlashAttentionScore", "FlashAttentionScoreGrad"} <= result.ge_types


@pytest.mark.parametrize(("layout", "dynamic"), [("BNSD", True), ("BSH", False), ("SBH", False)])
def test_without_the_older_operator_it_is_written_out(layout, dynamic):
    def modes(q, k, v, mask):
        settings = [dict(sparse_mode=2), dict(sparse_mode=3), dict(sparse_mode=4, pre_tockens=2, next_tockens=1), {}]
        return [layers(q, k, v, mask, layout, 1, **each) for each in (settings[2:3] if dynamic else settings)]

    inputs = [*qkv(layout), torch.ones(5, 7).triu(2).to(torch.uint8)]
    result = run(modes, inputs, dynamic=dynamic, disable=["older_fusion_attention"])
    assert len(result.graphs) == 2 and "FlashAttentionScore" not in result.ge_types


def test_the_written_out_forward_has_the_kernels_statistics():
    def forward(q, k, v):
        return npu.npu_fusion_attention_v3(q, k, v, 4, "BNSD", scale=0.3)

    run(forward, [x.detach() for x in qkv()], disable=["older_fusion_attention"])


@pytest.mark.parametrize("name", ["npu_fusion_attention", "npu_fusion_attention_v3"])
def test_a_bias_is_not_lost(name):
    def biased(q, k, v, bias):
        return getattr(npu, name)(q, k, v, 4, "BNSD", bias, scale=0.3)[0]

    result = run(biased, [*(x.detach() for x in qkv()), torch.randn(2, 4, 1, 7)])
    assert [event.cure for event in result.report.events] == ["attention_by_matmul"]


@pytest.mark.parametrize(
    ("given", "reaching"),
    [((2, 1, 1, 7), (2, 1, 5, 7)), ((2, 4, 1, 7), (2, 4, 5, 7)), ((1, 4, 5, 7), (2, 4, 5, 7)), ((1, 1, 5, 7), None)],
)
def test_a_mask_reaches_the_kernel_in_a_shape_that_it_takes(given, reaching):
    seen = []

    def record(gm, example_inputs):
        for node in (node for node in calls(gm.graph) if "fusion_attention" in str(node.target)):
            seen.append(value_of(node.kwargs.get("atten_mask") or node.args[7]).shape)
        return gm

    mask = torch.rand(given) > 0.5
    mask[..., 0] = False
    result = run(lambda *inputs: layers(*inputs, depth=1), [*qkv(), mask], compiler=record)
    assert seen == [reaching or given] * 2
    assert bool(result.faults) == bool(reaching)


def test_dropout_inside_the_kernel_is_never_lost():
    result = run(lambda *inputs: layers(*inputs, depth=1, keep_prob=0.9), qkv(), whole=False)
    assert len(result.outside) == 2 and "hashed_attention_dropout" in str(result.report)


@pytest.mark.parametrize("dynamic", [False, True])
def test_hashed_dropout_has_the_rate_and_repeats_itself_in_the_backward(dynamic):
    def weights(q, k, v):
        return npu.npu_fusion_attention_v3(q, k, v, 4, "BNSD", scale=0.3, keep_prob=0.75)[0]

    backend = fxfix.backend(target="A2", enable=["hashed_attention_dropout"], strict=True)
    compiled = torch.compile(weights, backend=backend, dynamic=dynamic, fullgraph=True)
    q, k = heads("BNSD", 4, 96), heads("BNSD", 4, 64)
    v = torch.eye(64).repeat(2, 4, 1, 1).requires_grad_()  # so that the output shows which weights were kept
    got, other = compiled(q, k, v), compiled(q, k, v)
    kept = (got != 0).float()
    want = ((q @ k.mT * 0.3).softmax(-1) * kept / 0.75) @ v
    upstream = torch.randn_like(got)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, [q, k, v], upstream)) for y in (got, want)))
    assert abs(kept.mean() - 0.75) < 0.01
    for unrelated in ((other != 0).float(), kept.roll(1, 1), kept.roll(1, 2), kept.roll(1, 3)):
        assert abs((kept * unrelated).mean() - 0.75**2) < 0.015
