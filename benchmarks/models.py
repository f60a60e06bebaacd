"""24 real architectures, tiny and with random weights. `run_models.py` measures them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

Case = tuple[nn.Module, dict[str, Tensor]]


class Unbuildable(Exception):
    """No tiny model of an architecture could be made that runs in eager."""


class ContextAwareMasking(nn.Module):
    """The layer of the CAM++ speaker model that pools segments of 100 frames."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(16)
        self.local = nn.Conv1d(16, 8, 3, padding=1)
        self.gate = nn.Sequential(nn.Conv1d(16, 4, 1), nn.ReLU(), nn.Conv1d(4, 8, 1), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x).relu()
        segments = F.avg_pool1d(x, 100, 100, ceil_mode=True)
        segments = segments.unsqueeze(-1).expand(*segments.shape, 100).reshape(*segments.shape[:-1], -1)
        y = self.local(x) * self.gate(x.mean(-1, keepdim=True) + segments[..., : x.shape[-1]])
        return torch.cat([y.mean(-1), y.std(-1)], -1)


class VocosHead(nn.Module):
    """The Vocos vocoder's last layer, which ends in `istft` or in its own overlap-add."""

    N_FFT, HOP = 2048, 512

    def __init__(self, folds: bool) -> None:
        super().__init__()
        self.folds = folds
        self.project = nn.Linear(16, self.N_FFT + 2)
        self.register_buffer("window", torch.hann_window(self.N_FFT))

    def forward(self, x: Tensor) -> Tensor:
        magnitude, phase = self.project(x).transpose(1, 2).chunk(2, 1)
        spectrum = magnitude.exp().clip(max=1e2) * (phase.cos() + 1j * phase.sin())
        if not self.folds:
            return torch.istft(spectrum, self.N_FFT, self.HOP, self.N_FFT, self.window, center=True)
        frames = torch.fft.irfft(spectrum, self.N_FFT, dim=1) * self.window[None, :, None]
        envelope = self.window.square().expand(1, spectrum.shape[-1], -1).transpose(1, 2)
        return self._overlap_add(frames) / self._overlap_add(envelope)

    def _overlap_add(self, frames: Tensor) -> Tensor:
        length, margin = (frames.shape[-1] - 1) * self.HOP + self.N_FFT, (self.N_FFT - self.HOP) // 2
        return F.fold(frames, (1, length), (1, self.N_FFT), stride=(1, self.HOP))[:, 0, 0, margin:-margin]


class LogMel(nn.Module):
    """Whisper's feature extractor."""

    def __init__(self) -> None:
        super().__init__()
        self.filters = nn.Parameter(torch.rand(80, 201))
        self.register_buffer("window", torch.hann_window(400))

    def forward(self, x: Tensor) -> Tensor:
        power = torch.stft(x, 400, 160, window=self.window, return_complex=True)[..., :-1].abs() ** 2
        levels = (self.filters @ power).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.max() - 8) + 4) / 4


def _built(model: str, **settings: Any) -> nn.Module:
    model_class = getattr(transformers, model)
    config = model_class.config_class(**settings)
    config.use_cache = False
    return model_class(config)


def _tokens(length: int = 13) -> Tensor:
    return torch.randint(3, 90, (2, length))


def _text() -> dict[str, Tensor]:
    return dict(input_ids=_tokens(), attention_mask=torch.ones(2, 13, dtype=torch.long))


def _images(side: int = 64) -> dict[str, Tensor]:
    return dict(pixel_values=torch.randn(2, 3, side, side))


_ENCODER = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=4, intermediate_size=48)
_TEXT = dict(_ENCODER, vocab_size=100)
_RESNET = dict(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
_SEQ2SEQ = dict(d_model=32) | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in dict(layers=1, attention_heads=4, ffn_dim=48).items()
}

MODELS: dict[str, Callable[[], Case]] = {
    "CAM++": lambda: (ContextAwareMasking(), dict(x=torch.randn(2, 16, 1050))),
    "Vocos-istft": lambda: (VocosHead(folds=False), dict(x=torch.randn(2, 9, 16))),
    "Vocos-fold": lambda: (VocosHead(folds=True), dict(x=torch.randn(2, 9, 16))),
    "LogMel": lambda: (LogMel(), dict(x=torch.randn(2, 4000))),
    "GPT-2": lambda: (_built("GPT2LMHeadModel", n_embd=32, n_layer=1, n_head=4, vocab_size=100), _text()),
    "BERT": lambda: (_built("BertModel", **_TEXT), _text()),
    "T5": lambda: (
        _built("T5ForConditionalGeneration", vocab_size=100, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4),
        dict(_text(), decoder_input_ids=_tokens(7)),
    ),
    "Llama": lambda: (_built("LlamaForCausalLM", num_key_value_heads=2, **_TEXT), _text()),
    "Qwen2": lambda: (_built("Qwen2ForCausalLM", num_key_value_heads=2, **_TEXT), _text()),
    "Whisper": lambda: (
        _built("WhisperModel", vocab_size=100, pad_token_id=0, max_source_positions=50, **_SEQ2SEQ),
        dict(input_features=torch.randn(2, 80, 100), decoder_input_ids=_tokens(7)),
    ),
    "wav2vec2": lambda: (
        _built(
            "Wav2Vec2Model",
            conv_dim=(16, 16),
            conv_stride=(5, 2),
            conv_kernel=(10, 3),
            num_conv_pos_embeddings=16,
            num_conv_pos_embedding_groups=2,
            mask_time_prob=0.0,
            layerdrop=0.0,
            **_ENCODER,
        ),
        dict(input_values=torch.randn(2, 400)),
    ),
    "ViT": lambda: (_built("ViTModel", image_size=64, **_ENCODER), _images()),
    "ResNet": lambda: (_built("ResNetForImageClassification", **_RESNET), _images()),
    "MobileNetV2": lambda: (_built("MobileNetV2Model", depth_multiplier=0.25), _images()),
    "ConvNeXt": lambda: (_built("ConvNextModel", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]), _images()),
    "Swin": lambda: (
        _built("SwinModel", image_size=64, embed_dim=16, depths=[2, 1], num_heads=[2, 2], window_size=4),
        _images(),
    ),
    "SegFormer": lambda: (
        _built(
            "SegformerForSemanticSegmentation",
            num_encoder_blocks=2,
            depths=[1, 1],
            sr_ratios=[2, 1],
            hidden_sizes=[8, 16],
            patch_sizes=[7, 3],
            strides=[4, 2],
            num_attention_heads=[1, 2],
            mlp_ratios=[2, 2],
            decoder_hidden_size=16,
        ),
        _images(),
    ),
    "DETR": lambda: (
        _built(
            "DetrForObjectDetection",
            backbone_config=transformers.ResNetConfig(out_features=["stage2"], **_RESNET),
            num_queries=5,
            **_SEQ2SEQ,
        ),
        _images(),
    ),
    "HiFi-GAN": lambda: (
        _built(
            "SpeechT5HifiGan",
            upsample_initial_channel=16,
            upsample_rates=[4, 4],
            upsample_kernel_sizes=[8, 8],
            resblock_kernel_sizes=[3],
            resblock_dilation_sizes=[[1, 3]],
        ),
        dict(spectrogram=torch.randn(2, 11, 80)),
    ),
    "Encodec": lambda: (
        _built(
            "EncodecModel",
            hidden_size=16,
            num_filters=4,
            upsampling_ratios=[8, 5],
            codebook_size=16,
            num_lstm_layers=1,
            target_bandwidths=[6.0],
        ),
        dict(input_values=torch.randn(2, 1, 400)),
    ),
    "CLIP": lambda: (
        _built("CLIPModel", text_config=dict(_TEXT), vision_config=dict(_ENCODER, image_size=64)),
        _text() | _images(),
    ),
    "DINOv2": lambda: (
        _built("Dinov2Model", hidden_size=32, num_hidden_layers=1, num_attention_heads=4, image_size=56),
        _images(70),
    ),
    "Mamba": lambda: (
        _built("MambaModel", vocab_size=100, hidden_size=16, num_hidden_layers=1),
        dict(input_ids=_tokens(4)),
    ),
    "DeBERTa-v2": lambda: (
        _built("DebertaV2Model", relative_attention=True, position_buckets=8, pos_att_type=["c2p", "p2c"], **_TEXT),
        _text(),
    ),
}


def build(name: str, eager_attention: bool = True) -> Case:
    """A model and its inputs, the same each time. By default transformers picks `scaled_dot_product_attention`."""
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    for module in model.modules() if eager_attention else ():
        if isinstance(module, transformers.PreTrainedModel):
            module.config._attn_implementation = "eager"
    return model, inputs


def has_sdpa(model: nn.Module) -> bool:
    return isinstance(model, transformers.PreTrainedModel) and model.config._attn_implementation == "sdpa"
