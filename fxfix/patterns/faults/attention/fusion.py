"""torch_npu's fused attention, which is what `scaled_dot_product_attention` becomes on NPU tensors.

Before A5 recent releases emit `npu_fusion_attention_v3`. It launches the same kernel as `npu_fusion_attention`, but
only that older operator has a converter.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fxfix.patterns.algorithms.scores import Attention
from fxfix.patterns.calls import call_with
from fxfix.patterns.fault import GE, Call, Decline, Documented, Example, Fault, ReadInSource, Reported, Scope, Trigger
from fxfix.patterns.faults.attention import reference
from fxfix.patterns.toolkit import is_static, widened

_FORWARD, _BACKWARD = "npu.npu_fusion_attention.default", "npu.npu_fusion_attention_grad.default"
_FORWARD_V3, _BACKWARD_V3 = "npu.npu_fusion_attention_v3.default", "npu.npu_fusion_attention_grad_v3.default"
_ALL = [_FORWARD, _BACKWARD, _FORWARD_V3, _BACKWARD_V3]
_MANUAL = Documented("op-plugin, docs/zh/custom_APIs/torch_npu/torch_npu-npu_fusion_attention_v3.md")
_CONVERTER = ReadInSource("torchair, ge_converter/custom/npu_fusion_attention.py")

# Values of `sparse_mode`. From 2 on, the mask is a fixed triangle that only stands for the pattern.
_BANDED_MASK, _WHOLE_MASK, _CAUSAL_FROM_START, _CAUSAL_FROM_END, _BAND_FROM_END = range(5)
_UNBOUNDED = 2**31 - 1
_STATISTIC_COPIES = 8  # the kernel writes each query's maximum and sum as a block of 32 bytes
_PRIME = 2**31 - 1


def _example(name: str, **makers: Callable[[], Tensor]) -> Example:
    def inputs() -> list[Tensor]:
        reference.register()
        return [torch.randn(2, 3, 5, 16), *(make() for make in makers.values())]

    def attend(x: Tensor, *extra: Tensor) -> Any:
        return getattr(torch.ops.npu, name)(x, x, x, 3, "BNSD", scale=0.25, **dict(zip(makers, extra)))[0]  # noqa: B905

    return Example(attend, inputs)


def _by_head(x: Tensor, layout: str, width: int) -> Tensor:
    """From any layout to BNSD. In BSH and SBH the last axis holds heads of this width."""
    if layout == "BNSD":
        return x
    x = x if layout == "BSND" else x.unflatten(2, (-1, width))
    return x.permute(1, 2, 0, 3) if layout == "SBH" else x.transpose(1, 2)


def _in_layout(x: Tensor, layout: str) -> Tensor:
    if layout == "BNSD":
        return x
    x = x.permute(2, 0, 1, 3) if layout == "SBH" else x.transpose(1, 2)
    return x if layout == "BSND" else x.flatten(2)


def _mask_shape(query: Tensor, key: Tensor, head_num: int, input_layout: str, atten_mask: Tensor) -> list[int]:
    """The smallest shape that the kernel takes and the mask broadcasts to."""
    batch, length = (input_layout.upper().index(axis) for axis in "BS")
    lengths = [query.shape[length], key.shape[length]]
    if atten_mask.dim() <= 2:
        return lengths
    if atten_mask.shape[-3] != 1:
        return [query.shape[batch], head_num, *lengths]
    return [atten_mask.shape[0] if atten_mask.dim() == 4 else 1, 1, *lengths]


def _mask_broadcasts(
    query: Tensor, key: Tensor, head_num: int, input_layout: str, atten_mask: Tensor | None, sparse_mode: int
) -> bool:
    if atten_mask is None or sparse_mode not in (_BANDED_MASK, _WHOLE_MASK) or input_layout.upper() == "TND":
        return False
    return list(atten_mask.shape) != _mask_shape(query, key, head_num, input_layout, atten_mask)


ATTENTION_MASK = Fault(
    "attention_mask_broadcast",
    op=_ALL,
    when=_mask_broadcasts,
    reason="the fused attention kernel does not broadcast a mask over queries, nor over the batch if it has heads",
    evidence=[
        Reported("https://github.com/vllm-project/vllm-ascend/issues/6573"),
        Reported("https://github.com/huggingface/diffusers/pull/13490"),
        _MANUAL,
    ],
    symptoms=[r"aclnnFlashAttentionScore.*561103"],
    examples=[_example("npu_fusion_attention_v3", atten_mask=lambda: torch.arange(10).view(2, 1, 1, 5) > 7)],
)

FUSION_ATTENTION_BIAS = Fault(
    "fusion_attention_bias",
    op=[_FORWARD, _BACKWARD],
    when=lambda pse: pse is not None,
    mended=lambda call: _reads_bias(call),
    reason="the converter leaves out `pse`, the bias of the scores, so the result is silently wrong",
    applies=Scope(routes={GE}),
    evidence=_CONVERTER,
    examples=[_example("npu_fusion_attention", pse=lambda: torch.randn(2, 3, 5, 5))],
)

FUSION_ATTENTION = Fault(
    "fusion_attention_unconverted",
    op=_ALL,
    trigger=Trigger.REFUSAL,
    reason="torchair does not convert npu_fusion_attention_v3, nor its predecessor in SBH or BSND or with dropout",
    applies=Scope(routes={GE}),
    evidence=[_CONVERTER, ReadInSource("op-plugin, op_plugin/ops/opapi/FlashAttentionKernelNpuOpApi.cpp")],
    examples=[_example("npu_fusion_attention_v3")],
)


def _reads_bias(call: Call) -> bool:
    places = {"FlashAttentionScore": 3, "FlashAttentionScoreGrad": 4}  # among the GE operator's inputs
    return any(op.inputs[places[op.type]] for op in call.lowered() or () if op.type in places)


@ATTENTION_MASK.cure
def expand_mask(atten_mask: Tensor, call: Call, **given: Any) -> Any:
    """Expand the mask to a shape that the kernel takes."""
    shape = _mask_shape(given["query"], given["key"], given["head_num"], given["input_layout"], atten_mask)
    return call_with(call.op, atten_mask=atten_mask.expand(shape), **given)


def _plain_layout(given: Mapping[str, Any]) -> str:
    layout: str = given["input_layout"].upper()
    if layout == "TND" or any(given.get(name) is not None for name in ("prefix", "sink", "padding_mask")):
        raise Decline("it has packed sequences, a prefix, a sink or a padding mask")
    return layout


def _for_backward(call: Call, query: Tensor, state: Tensor | None = None) -> list[Any]:
    """The forward's outputs after the statistics: an empty tensor, and the state of dropout."""
    if not isinstance(call.result[4], Tensor):
        return [query.new_zeros(0), *call.result[4:]]
    state = query.new_zeros(2, dtype=torch.int64) if state is None else state
    return [query.new_zeros(0), *(part.reshape(like.shape) for part, like in zip(state, call.result[4:], strict=True))]


def _unused_gradients(call: Call, query: Tensor, start: int) -> list[Tensor | None]:
    likes = call.result[start:]
    return [
        None if like is None or not is_static(like) else query.new_zeros(like.shape, dtype=like.dtype) for like in likes
    ]


def _as_older(name: str, given: Mapping[str, Any], *tensors: str) -> tuple[Any, Callable[[Tensor, Tensor], Tensor]]:
    """The older operator's results, and a function that brings one back to the layout of the given tensor."""
    layout = _plain_layout(given)
    if given["keep_prob"] != 1 or given["pse"] is not None:
        raise Decline("the converter takes neither dropout nor a bias")
    if not hasattr(torch.ops.npu, name):
        raise Decline(f"there is no npu::{name}")
    omitted = ("seed", "offset", "numels", "softmax_layout", "sink", "dropout_mask")  # the converter has no such
    arguments = {key: value for key, value in given.items() if key not in omitted}
    arguments["input_layout"] = "BNSD" if layout == "BNSD" else "BSH"
    for tensor in tensors if layout in ("SBH", "BSND") else ():
        arguments[tensor] = given[tensor].transpose(0, 1) if layout == "SBH" else given[tensor].flatten(2)

    def restored(result: Tensor, like: Tensor) -> Tensor:
        if layout == "BSND":
            return torch.unflatten(result, 2, (like.shape[2], -1))
        return result.transpose(0, 1) if layout == "SBH" else result

    return getattr(torch.ops.npu, name).default(**arguments), restored


@FUSION_ATTENTION.cure_for(_FORWARD, _FORWARD_V3, needs=[_FORWARD])
def older_fusion_attention(call: Call, **given: Any) -> list[Any]:
    """Call npu_fusion_attention in a layout that it converts in: the kernel is the same."""
    (output, peak, total, *_), restored = _as_older("npu_fusion_attention", given, "query", "key", "value")
    return [restored(output, given["query"]), peak, total, *_for_backward(call, given["query"])]


@FUSION_ATTENTION.cure_for(_BACKWARD, _BACKWARD_V3, name="older_fusion_attention", needs=[_BACKWARD])
def older_fusion_attention_grad(call: Call, **given: Any) -> list[Any]:
    """Call npu_fusion_attention in a layout that it converts in: the kernel is the same."""
    inputs = ("query", "key", "value")
    gradients, restored = _as_older("npu_fusion_attention_grad", given, *inputs, "dy", "attention_in")
    found = [restored(gradient, given[name]) for gradient, name in zip(gradients, inputs, strict=False)]
    return [*found, *_unused_gradients(call, given["query"], 3)]


def _band(given: Mapping[str, Any], queries: int, keys: int) -> tuple[int | None, int | None]:
    mode, before, after = given["sparse_mode"], given["pre_tockens"], given["next_tockens"]
    if given["atten_mask"] is None or mode == _WHOLE_MASK:
        return None, None
    if mode in (_CAUSAL_FROM_START, _CAUSAL_FROM_END):
        return None, 0 if mode == _CAUSAL_FROM_START else keys - queries
    if mode not in (_BANDED_MASK, _BAND_FROM_END):
        raise Decline(f"sparse_mode is {mode}")
    shift = 0 if mode == _BANDED_MASK else keys - queries
    return None if before >= _UNBOUNDED else shift - before, None if after >= _UNBOUNDED else shift + after


def _attention(given: Mapping[str, Any], scale: float, state: Tensor | None) -> Attention:
    layout = _plain_layout(given)
    if given["keep_prob"] != 1 and state is None:
        raise Decline('its dropout is drawn inside the kernel; enable=["hashed_attention_dropout"] draws it otherwise')
    width = given["query"].shape[-1] // given["head_num"]
    query, key = (_by_head(given[name], layout, width) for name in ("query", "key"))
    value = _by_head(given["value"], layout, given["value"].shape[-1] // key.shape[1])
    bias, mask = given["pse"], given["atten_mask"]
    if bias is not None and bias.shape[-2] not in (1, query.shape[2]):
        raise Decline("its bias is compressed")
    return Attention(
        query,
        key,
        value,
        scale,
        None if bias is None else widened(bias) * scale,
        mask.bool() if mask is not None and given["sparse_mode"] in (_BANDED_MASK, _WHOLE_MASK) else None,
        *_band(given, query.shape[2], key.shape[2]),
        None if state is None else _hashed_dropout(query, key, given["keep_prob"], state),
    )


@FUSION_ATTENTION.cure_for(_FORWARD, _FORWARD_V3)
@FUSION_ATTENTION_BIAS.cure_for(_FORWARD)
def attention_by_matmul(call: Call, state: Tensor | None = None, **given: Any) -> list[Any]:
    """Write it out as two matrix products and a softmax."""
    output, *statistics = _attention(given, given["scale"], state).forward()
    copied = [statistic.float().expand(-1, -1, -1, _STATISTIC_COPIES) for statistic in statistics]
    return [_in_layout(output, given["input_layout"].upper()), *copied, *_for_backward(call, output, state)]


@FUSION_ATTENTION.cure_for(_BACKWARD, _BACKWARD_V3, name="attention_by_matmul")
@FUSION_ATTENTION_BIAS.cure_for(_BACKWARD, name="attention_by_matmul")
def attention_backward_by_matmul(dy: Tensor, call: Call, state: Tensor | None = None, **given: Any) -> list[Any]:
    """Write it out as two matrix products and a softmax."""
    attention, layout = _attention(given, given["scale_value"], state), given["input_layout"].upper()
    *gradients, grad_bias = attention.backward(_by_head(dy, layout, attention.value.shape[-1]))
    rest = _unused_gradients(call, dy, 3)
    if grad_bias is not None and call.result[3] is not None and call.result[3].dim() == grad_bias.dim():
        rest[0] = (grad_bias * given["scale_value"]).to(call.result[3].dtype)
    return [*(_in_layout(gradient, layout) for gradient in gradients if gradient is not None), *rest]


def _scrambled(count: int, seed: Tensor) -> Tensor:
    """So many pseudo-random numbers below `_PRIME`. No product exceeds int64."""
    x = (torch.arange(count, device=seed.device) * 48271 + seed) % _PRIME
    for constant in (1013904223, 1664525, 22695477):
        x = (x * (x + constant) + seed) % _PRIME
    return x


def _hashed_dropout(query: Tensor, key: Tensor, keep_prob: float, state: Tensor) -> Callable[[slice], Tensor]:
    """Dropout as a function of two seeds, which the backward can repeat without the mask being saved."""
    shape = query.shape[:3]
    slope, offset = _scrambled(2 * math.prod(shape), state[0]).view(2, *shape, 1)
    columns = _scrambled(key.shape[2], state[1])

    def factors(rows: slice) -> Tensor:
        draws: Tensor = (slope[:, :, rows] * columns + offset[:, :, rows]) % _PRIME
        return (draws < int(keep_prob * _PRIME)).float() / keep_prob

    return factors


@FUSION_ATTENTION.cure_for(_FORWARD_V3, _BACKWARD_V3, opt_in=True)
def hashed_attention_dropout(call: Call, **given: Any) -> list[Any]:
    """Write it out, with dropout from a hash of two random seeds: the rate is the kernel's, but not the draws."""
    if given["keep_prob"] == 1:
        raise Decline("there is no dropout")
    if "dy" in given:
        state = torch.cat([given["seed"].flatten(), given["offset"].flatten()])
        return attention_backward_by_matmul(call=call, state=state, **given)
    return attention_by_matmul(call, torch.randint(_PRIME, [2], device=given["query"].device), **given)
