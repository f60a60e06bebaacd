"""Tiny models, with inputs, of the main architectures in diffusers."""

from typing import Any

import torch

from benchmarks.models import Case

_UNET = dict(block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4)
_CONDITIONED = dict(_UNET, cross_attention_dim=16, attention_head_dim=2)
_DOWN, _UP = ("CrossAttnDownBlock2D", "DownBlock2D"), ("UpBlock2D", "CrossAttnUpBlock2D")
_VAE = dict(_UNET, down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2)
_DIT = dict(num_attention_heads=2, attention_head_dim=16, in_channels=4, num_layers=1)
_IMAGE, _VIDEO, _TEXT = (2, 4, 8, 8), (2, 4, 3, 8, 8), (2, 6, 16)
_STEP = dict(timestep=torch.tensor([10, 500]))
_TIME = dict(timestep=torch.tensor([0.1, 0.7]))
_PROMPTED = dict(_STEP, hidden_states=_IMAGE, encoder_hidden_states=_TEXT)

# The class's settings, and its inputs. A tuple is the shape of a random tensor.
ARCHITECTURES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "UNet2DModel": (
        dict(_UNET, down_block_types=("DownBlock2D", "AttnDownBlock2D"), up_block_types=("AttnUpBlock2D", "UpBlock2D")),
        dict(_STEP, sample=(2, 3, 8, 8)),
    ),
    "UNet2DConditionModel": (
        dict(_CONDITIONED, down_block_types=_DOWN, up_block_types=_UP),
        dict(_STEP, sample=_IMAGE, encoder_hidden_states=_TEXT),
    ),
    "ControlNetModel": (
        dict(_CONDITIONED, down_block_types=_DOWN, conditioning_embedding_out_channels=(4, 8)),
        dict(_STEP, sample=_IMAGE, encoder_hidden_states=_TEXT, controlnet_cond=(2, 3, 16, 16)),
    ),
    "AutoencoderKL": (_VAE, dict(sample=(2, 3, 16, 16))),
    "VQModel": (_VAE, dict(sample=(2, 3, 16, 16))),
    "AutoencoderKLWan": (
        dict(base_dim=4, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        dict(sample=(1, 3, 1, 16, 16)),
    ),
    "DiTTransformer2DModel": (
        dict(_DIT, sample_size=8, num_embeds_ada_norm=10),
        dict(_STEP, hidden_states=_IMAGE, class_labels=torch.tensor([1, 7])),
    ),
    "PixArtTransformer2DModel": (
        dict(_DIT, sample_size=8, cross_attention_dim=32, caption_channels=16),
        _PROMPTED,
    ),
    "SanaTransformer2DModel": (
        dict(
            _DIT,
            out_channels=4,
            sample_size=8,
            num_cross_attention_heads=2,
            cross_attention_head_dim=16,
            cross_attention_dim=32,
            caption_channels=16,
        ),
        _PROMPTED,
    ),
    "SD3Transformer2DModel": (
        dict(
            _DIT,
            out_channels=4,
            sample_size=8,
            joint_attention_dim=16,
            caption_projection_dim=32,
            pooled_projection_dim=8,
        ),
        dict(_PROMPTED, pooled_projections=(2, 8)),
    ),
    "FluxTransformer2DModel": (
        dict(_DIT, num_single_layers=1, joint_attention_dim=16, pooled_projection_dim=8, axes_dims_rope=(4, 4, 8)),
        dict(
            _TIME,
            hidden_states=(2, 16, 4),
            encoder_hidden_states=_TEXT,
            pooled_projections=(2, 8),
            img_ids=(16, 3),
            txt_ids=(6, 3),
        ),
    ),
    "QwenImageTransformer2DModel": (
        dict(_DIT, in_channels=16, out_channels=4, joint_attention_dim=16, axes_dims_rope=(8, 4, 4)),
        dict(_TIME, hidden_states=(2, 16, 16), encoder_hidden_states=_TEXT, img_shapes=[[1, 4, 4]] * 2),
    ),
    "WanTransformer3DModel": (
        dict(_DIT, out_channels=4, text_dim=16, freq_dim=16, ffn_dim=32, rope_max_seq_len=32),
        dict(_PROMPTED, hidden_states=_VIDEO),
    ),
    "CogVideoXTransformer3DModel": (
        dict(
            _DIT,
            out_channels=4,
            time_embed_dim=8,
            text_embed_dim=16,
            sample_width=8,
            sample_height=8,
            sample_frames=9,
            max_text_seq_length=6,
        ),
        dict(_PROMPTED, hidden_states=(2, 3, 4, 8, 8)),
    ),
    "HunyuanVideoTransformer3DModel": (
        dict(
            _DIT,
            out_channels=4,
            num_single_layers=1,
            num_refiner_layers=1,
            text_embed_dim=16,
            pooled_projection_dim=8,
            rope_axes_dim=(4, 4, 8),
        ),
        dict(
            _PROMPTED,
            hidden_states=_VIDEO,
            encoder_attention_mask=torch.ones(2, 6),
            pooled_projections=(2, 8),
            guidance=torch.tensor([3.5, 3.5]),
        ),
    ),
    "LTXVideoTransformer3DModel": (
        dict(_DIT, out_channels=4, cross_attention_dim=32, caption_channels=16),
        dict(
            _PROMPTED,
            hidden_states=(2, 32, 4),
            encoder_attention_mask=torch.ones(2, 6),
            num_frames=2,
            height=4,
            width=4,
        ),
    ),
}


def build(name: str) -> Case:
    import diffusers

    settings, inputs = ARCHITECTURES[name]
    torch.manual_seed(0)
    model = getattr(diffusers, name)(**settings).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if not weight.any():  # some last layers start at zero, which would hide all before them
                weight.normal_(std=0.02)
    for module in model.modules():
        if hasattr(module, "dropout_prob"):  # DiT drops labels at random
            module.dropout_prob = 0
    return model, {name: torch.randn(value) if isinstance(value, tuple) else value for name, value in inputs.items()}
