"""A tiny model, with inputs, of any architecture in transformers that its default config can build.

An architecture is a folder of `transformers.models`. Nothing here knows one by name: sizes are shrunk by the names of
the config's fields, inputs are made by the names of `forward`'s parameters, and the first guess that runs is taken.
"""

import contextlib
import copy
import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.models.auto import configuration_auto, modeling_auto

from benchmarks.models import Case, Unbuildable
from fxfix.errors import first_line

MAX_PARAMETERS = 12_000_000
BATCH, TOKENS, VOCABULARY = 2, 12, 128
# A language model with its head, or else the bare model, or else with whichever head it has.
_PREFERRED = ("MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM", "MODEL_FOR_CAUSAL_LM", "MODEL")
_DEPTH = re.compile(r"(^|_)(n|num)_(\w+_)?(layers?|blocks)$|(encoder|decoder)_layers$|^depth$")
_NOT_DEPTH = re.compile("conv|feat|shared|dense|window|nextn|mtp|adapter|upsample")
_RANDOM = re.compile(r"drop(out|_path|_rate|_prob|connect)|pdrop|layerdrop|jitter|mask_(time|feature)_prob")
_NARROW = {
    r"(\w+_)?hidden_size|d_model|n_embd|n_embed|dim|emb_dim|embed_dim|embedding_size|d_embed|hidden_dim"
    r"|word_embed_proj_dim|embedding_dim|lru_width|projection_dim|mlp_dim": 64,
    r"(\w+_)?intermediate_(size|dim)(_mlp)?|(\w+_)?ffn_(dim|hidden_size)|d_ff|dff|d_inner|n_inner": 96,
    r"(\w+_)?attention_heads|n_heads?|num_heads": 4,
    r"(\w+_)?num_(key_value|kv)_heads": 2,
    r"head_dim|d_kv|d_head|kv_channels|v_head_dim|qk_nope_head_dim|kv_lora_rank|q_lora_rank|linear_\w+_head_dim": 16,
    r"qk_rope_head_dim|rotary_dim|(mamba_)?chunk_size|mamba_d_state|state_size|ssm_state_size|sliding_window": 8,
    r"(moe_)?num_(local_)?experts|n_routed_experts|linear_num_\w+_heads": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"n_group|topk_group|n_groups|mamba_n_groups": 1,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 256,
    r"max_source_positions|num_queries": 20,
}
_WIDTHS = tuple(_NARROW)[:2]


@functools.cache
def architectures() -> dict[str, list[tuple[str, str]]]:
    """For each, the model types and classes to try."""
    tables = {name.removesuffix("_MAPPING_NAMES"): t for name, t in vars(modeling_auto).items() if "_NAMES" in name}
    tables = {name: table for name, table in tables.items() if name.startswith("MODEL")}
    found: dict[str, list[tuple[str, str]]] = {}
    for model_type in configuration_auto.CONFIG_MAPPING_NAMES:
        # BERT's and BART's causal heads are not what anybody runs.
        is_decoder = model_type not in tables["MODEL_FOR_MASKED_LM"] | tables["MODEL_FOR_SPEECH_SEQ_2_SEQ"]
        order = [name for name in (*_PREFERRED, *tables) if is_decoder or name != "MODEL_FOR_CAUSAL_LM"]
        for named in [tables[name][model_type] for name in order if model_type in tables[name]][:1]:
            folder = configuration_auto.model_type_to_module_name(model_type)
            found.setdefault(folder, []).append((model_type, named if isinstance(named, str) else named[0]))
    return dict(sorted(found.items()))


def build(name: str) -> Case:
    reasons = []
    for _, class_name in architectures()[name]:
        for narrowing in ("all", "widths", "none"):
            try:
                return _with_inputs(_model(getattr(transformers, class_name), narrowing))
            except Exception as error:  # a wrong guess can raise anything
                reasons.append(f"{type(error).__name__}: {first_line(error, 120)}")
    raise Unbuildable(reasons[0])


def _model(model_class: Any, narrowing: str) -> nn.Module:
    config = _shrunk(model_class.config_class(), narrowing)
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in model_class(copy.deepcopy(config)).parameters())
    if size > MAX_PARAMETERS:
        raise Unbuildable(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    return model_class(config).float().eval()


def _shrunk(config: Any, narrowing: str) -> Any:
    """Built anew where that can be done, so that the config works out the fields that depend on others."""
    fields = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    changes = {**_fewer_layers(fields), **_smaller_vocabulary(fields), **_narrower(fields, narrowing)}
    for name, value in fields.items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = _shrunk(value, narrowing)
        elif isinstance(value, float) and _RANDOM.search(name):
            changes[name] = 0.0
        elif name in ("use_cache", "apply_spec_augment", "use_mamba_kernels"):
            changes[name] = False
    taken = inspect.signature(type(config).__init__).parameters
    with contextlib.suppress(Exception):
        config = type(config)(**{name: value for name, value in changes.items() if name in taken})
        changes = {n: v for n, v in changes.items() if n in taken or getattr(config, n, None) == fields[n]}
    for name, value in changes.items():
        setattr(config, name, value)
    return config


def _fewer_layers(fields: dict[str, Any]) -> dict[str, Any]:
    """One layer, or two where they are of different kinds."""
    changes: dict[str, Any] = {}
    for name, depth in fields.items():
        if type(depth) is int and depth > 1 and _DEPTH.search(name) and not _NOT_DEPTH.search(name):
            lists = {n: v for n, v in fields.items() if isinstance(v, list | tuple) and len(v) == depth and depth > 4}
            lists |= {n: v for n, v in fields.items() if n.endswith("layer_types") and v and len(v) == depth}
            kinds = [tuple(v[i] for v in lists.values() if isinstance(v[i], str)) for i in range(depth)]
            kept = sorted({kinds.index(kind) for kind in kinds})[-2:]
            changes |= {name: len(kept), **{n: [v[i] for i in kept] for n, v in lists.items()}}
        elif name in ("depths", "block_sizes") and isinstance(depth, list | tuple):
            changes[name] = [min(d, 1) if isinstance(d, int) else d for d in depth]
        elif name in ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", "num_kv_shared_layers"):
            changes[name] = 0
    return changes


def _smaller_vocabulary(fields: dict[str, Any]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    special = [name for name in fields if re.search(r"token_(id|index)$", name)]
    for name, value in fields.items():
        if "vocab_size" in name and type(value) is int and value > VOCABULARY:
            changes[name] = VOCABULARY
        elif name in special and isinstance(value, int | list) and not (isinstance(value, int) and value < 3):
            changes[name] = VOCABULARY - 1 - special.index(name)
    return changes


def _narrower(fields: dict[str, Any], narrowing: str) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if type(fields.get("image_size")) is int and narrowing == "all":
        patch = fields.get("patch_size")
        changes["image_size"] = min(fields["image_size"], 4 * patch if type(patch) is int and patch > 7 else 64)
    for pattern, most in _NARROW.items():
        if narrowing == "all" or (narrowing == "widths" and (pattern in _WIDTHS[1:] or most <= 8 and most != 4)):
            for name, value in fields.items():
                if type(value) is int and re.fullmatch(pattern, name) and (value > most or "heads" in pattern):
                    changes.setdefault(name, min(value, most) if "kv" in pattern else most)
    if "num_key_value_heads" in changes and "kv_lora_rank" in fields:  # latent attention has no groups
        changes["num_key_value_heads"] = changes.get("num_attention_heads", fields["num_key_value_heads"])
        changes.pop("head_dim", None)
    return changes


def _with_inputs(model: Any) -> Case:
    failures = []
    for inputs in _guesses(model):
        try:
            with torch.no_grad():
                results = [t for t in tree_leaves(_call(model, inputs)) if torch.is_tensor(t) and t.is_floating_point()]
        except Exception as error:
            failures.append(error)
            continue
        if not results or any(t.isnan().any() for t in results):
            raise Unbuildable("with random weights it gives NaN, or no numbers")
        return model, inputs
    raise failures[0] if failures else Unbuildable("it takes no input that is known here")


def _call(model: Any, inputs: dict[str, Tensor]) -> Any:
    """A model that sees images says how many placeholders it wants in the text. They are added to `inputs`."""
    try:
        return model(**inputs)
    except ValueError as error:
        wanted = re.search(r"tokens: 0, features:? (\d+)", str(error))
        if not wanted or int(wanted[1]) > 600:
            raise
    placeholders = torch.full((BATCH, int(wanted[1]) // BATCH), model.config.image_token_id)
    for name, filling in (("input_ids", placeholders), ("attention_mask", torch.ones_like(placeholders))):
        inputs[name] = torch.cat([filling, inputs[name]], 1)
    return model(**inputs)


def _guesses(model: Any) -> Iterator[dict[str, Tensor]]:
    """Text with each other kind of input that the model takes, and then each alone."""
    taken = inspect.signature(model.forward).parameters
    torch.manual_seed(1)
    text, decoder = {}, {}
    if "input_ids" in taken:
        mask = torch.ones(BATCH, TOKENS, dtype=torch.long)
        mask[1, -2:] = 0
        text = {"input_ids": torch.randint(3, 20, (BATCH, TOKENS))}
        text |= {"attention_mask": mask} if "attention_mask" in taken else {}
    if "decoder_input_ids" in taken:
        decoder = {"decoder_input_ids": torch.randint(3, 20, (BATCH, 7))}
    others = [{name: torch.randn(BATCH, *shape)} for name, shape in _shapes(model.config) if name in taken]
    for guess in [*({**text, **other} for other in others), *([text, *others] if text else [])]:
        yield {**guess, **decoder}


def _shapes(config: Any) -> list[tuple[str, tuple[int, ...]]]:
    def field(*names: str, default: Any) -> Any:
        parts = (getattr(config, part, None) for part in ("vision_config", "audio_config", "encoder_config"))
        found = (getattr(owner, name, None) for owner in (*parts, config) for name in names)
        return next(filter(None, found), default)

    side = field("image_size", default=64)
    sides = (side, side) if isinstance(side, int) else tuple(side)[-2:]
    channels, frames = field("num_channels", default=3), field("num_frames", "frames_per_clip", default=2)
    bins = field("num_mel_bins", "feature_size", "input_feat_per_channel", "feature_projection_input_dim", default=80)
    steps = 2 * field("max_source_positions", default=20)
    shapes = [
        ("pixel_values", (channels, *sides)),
        ("pixel_values", (frames, channels, *sides)),
        ("pixel_values_videos", (frames, channels, *sides)),
        ("input_values", (4000,)),
        ("input_values", (1, 4000)),
        ("input_values", (field("max_length", default=40), bins)),
        ("input_features", (bins, steps)),
        ("input_features", (steps, bins)),
        ("past_values", (field("context_length", default=32), field("num_input_channels", default=1))),
    ]
    return [(name, shape) for name, shape in shapes if torch.Size(shape).numel() <= 500_000]
