"""torch_npu's fused attention on the CPU, from its manual, so that the examples of its faults run anywhere.

Nothing is registered until an example makes its inputs. It shares no code with the cures, which it is there to check.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None,"
    " Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1.,"
    " int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, {ints}? prefix=None,"
    " {lengths}? actual_seq_qlen=None, {lengths}? actual_seq_kvlen=None, int sparse_mode=0,"
    ' bool gen_mask_parallel=True, bool sync=False, str softmax_layout="", Tensor? sink=None'
)
_SCHEMAS = {
    "npu_fusion_attention": f"({_ARGUMENTS.format(ints='int[]', lengths='int[]')}, Tensor? dropout_mask=None,"
    " int seed=0, int offset=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    "npu_fusion_attention_v3": f"({_ARGUMENTS.format(ints='SymInt[]', lengths='Tensor')})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
}


@functools.cache
def register() -> torch.library.Library:
    """Give both operators a CPU kernel, and define those that torch_npu has not."""
    library = torch.library.Library("npu", "FRAGMENT")
    for name, schema in _SCHEMAS.items():
        kernel = functools.partial(_kernel, name)
        if not hasattr(torch.ops.npu, name):
            library.define(name + schema)
            torch.library.register_fake(f"npu::{name}", kernel, lib=library)
        library.impl(name, kernel, "CPU")
    return library


def named(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    arguments = getattr(torch.ops.npu, name).default._schema.arguments
    positional = zip((argument.name for argument in arguments), args, strict=False)
    return {argument.name: argument.default_value for argument in arguments} | dict(positional) | dict(kwargs)


def _kernel(name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    output, peak, total = attend(**named(name, args, kwargs))
    state = [output.new_zeros(1, dtype=torch.int64) for _ in range(2)] if name.endswith("v3") else [0, 0, 0]
    return output, peak, total, output.new_zeros(0), *state


def attend(
    query: Tensor, key: Tensor, value: Tensor, head_num: int, input_layout: str, scale: float, **given: Any
) -> tuple[Tensor, ...]:
    """The output, and each query's highest score and sum of exponentials. Dropout is left out."""
    axes = input_layout.upper().replace("H", "ND")
    if "H" in input_layout.upper():
        query = query.unflatten(2, (head_num, -1))
        key = key.unflatten(2, (-1, query.shape[3]))
        value = value.unflatten(2, (key.shape[2], -1))
    q, k, v = (torch.einsum(f"{axes}->BNSD", x.float()) for x in (query, key, value))
    k, v = (x.repeat_interleave(head_num // x.shape[1], 1) for x in (k, v))
    scores = (q @ k.mT + (0 if given["pse"] is None else given["pse"])) * scale
    if given["atten_mask"] is not None:
        scores = scores.masked_fill(_hidden(q.shape[2], k.shape[2], **given), -torch.inf)
    output = torch.einsum(f"BNSD->{axes}", scores.softmax(-1) @ v).to(query.dtype).contiguous()
    peak = scores.amax(-1, keepdim=True)
    total = (scores - peak).exp().sum(-1, keepdim=True)
    return output.flatten(2) if "H" in input_layout.upper() else output, *(x.repeat(1, 1, 1, 8) for x in (peak, total))


def _hidden(
    queries: int, keys: int, atten_mask: Tensor, sparse_mode: int, pre_tockens: int, next_tockens: int, **rest: Any
) -> Tensor:
    if sparse_mode < 2:
        return atten_mask.bool()
    everything = atten_mask.new_ones(queries, keys, dtype=torch.bool)
    diagonal = 0 if sparse_mode == 2 else keys - queries
    if sparse_mode < 4:
        return everything.triu(diagonal + 1)
    return everything.triu(diagonal + next_tockens + 1) | everything.tril(diagonal - pre_tockens - 1)
