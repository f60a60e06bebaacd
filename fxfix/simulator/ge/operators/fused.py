"""Fused norms, rotary embeddings, gated activations and cache updates, which torch_npu's own operators become."""

from typing import Any

from torch import Tensor

from fxfix.simulator.ge.operators.registry import Attributes, define, defines
from fxfix.simulator.values import activations, caches, norms, rotary

define("RmsNorm", lambda a, x, gamma: norms.rms_norm(x, gamma, a.epsilon))
define("RmsNormGrad", lambda a, grad, x, rstd, gamma: norms.rms_norm_backward(grad, x, gamma, rstd))
define("AddRmsNorm", lambda a, x, y, gamma: norms.add_rms_norm(x, y, gamma, a.epsilon))
define("AddRmsNormCast", lambda a, x, y, gamma: norms.add_rms_norm_cast(x, y, gamma, a.epsilon))

define("SwiGlu", lambda a, x: activations.swiglu(x, a.dim))
define("SwiGluGrad", lambda a, grad, x: activations.swiglu_backward(grad, x, a.dim))
define("GeGluV2", lambda a, x: activations.geglu(x, a.dim, a.approximate, a.activate_left))
define("GeluV2", lambda a, x: activations.gelu(x, a.get("approximate", "none")))
define("GeluGradV2", lambda a, grad, x: activations.gelu_backward(grad, x, a.get("approximate", "none")))
define("FastGelu", lambda a, x: activations.fast_gelu(x))
define("FastGeluGrad", lambda a, grad, x: activations.fast_gelu_backward(grad, x))

_ROTARY_MODES = ("half", "interleave", "quarter", "interleave-half")
define("RotaryMul", lambda a, x, cos, sin: rotary.rotary_mul(x, cos, sin))  # it has no other mode than halves
define("RotaryMulGrad", lambda a, x, cos, sin, grad: rotary.rotary_mul_backward(grad, x, cos, sin))
define("InterleaveRope", lambda a, x, cos, sin: rotary.interleave_rope(x, cos, sin))


@defines("RotaryPositionEmbedding")
def rotary_embedding(a: Attributes, x: Tensor, cos: Tensor, sin: Tensor, rotate: Tensor | None = None) -> Tensor:
    return rotary.rotary_mul(x, cos, sin, _ROTARY_MODES[a.mode], rotate)


@defines("RotaryPositionEmbeddingGrad")
def rotary_embedding_grad(a: Attributes, grad: Tensor, cos: Tensor, sin: Tensor, x: Tensor | None = None) -> Any:
    return rotary.rotary_mul_backward(grad, grad if x is None else x, cos, sin, _ROTARY_MODES[a.mode])


@defines("ApplyRotaryPosEmb")
def rotate_query_and_key(a: Attributes, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return rotary.apply_rotary_pos_emb(query.clone(), key.clone(), cos, sin, a.get("rotary_mode", "half"))


define("ScatterNdUpdate", lambda a, x, indices, updates: caches.scatter_nd_update(x, indices, updates))


@defines("Scatter")
def scatter(a: Attributes, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    a.modelled(a.reduce == "update", f"reduce={a.reduce}")
    return caches.scatter_update(x, indices, updates, a.axis)


@defines("ScatterPaKvCache")
def scatter_paged(
    a: Attributes, key: Tensor, key_cache: Tensor, slots: Tensor, value: Tensor, value_cache: Tensor, *rest: Any
) -> Any:
    a.modelled(all(tensor is None for tensor in rest), "compression")
    return caches.scattered_paged(key, value, key_cache.contiguous(), value_cache.contiguous(), slots, a.cache_mode)
