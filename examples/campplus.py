"""The CAM++ speaker model at full size, with random weights: `fxfix check examples/campplus.py:build`.

After Wang et al., "CAM++: A Fast and Efficient Network for Speaker Verification Using Context-Aware Masking" (2023).
Each of its 52 dense layers averages over segments of 100 frames, a stride that Ascend's AvgPoolV2 does not take.
"""

import torch
import torch.nn.functional as F
from torch import nn

SEGMENT = 100


def normalized(channels):
    return nn.Sequential(nn.BatchNorm1d(channels), nn.ReLU())


def conv2d(inputs, outputs, kernel=3, stride=1):
    """The stride halves frequency, and leaves time alone."""
    conv = nn.Conv2d(inputs, outputs, kernel, (stride, 1), kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, channels, stride):
        super().__init__()
        self.body = nn.Sequential(conv2d(channels, channels, 3, stride), nn.ReLU(), conv2d(channels, channels))
        self.shortcut = conv2d(channels, channels, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


class MaskedLayer(nn.Module):
    """A time-delay layer, gated by the context of the whole utterance and of each segment."""

    def __init__(self, inputs, growth, dilation):
        super().__init__()
        width = 4 * growth
        self.bottleneck = nn.Sequential(normalized(inputs), nn.Conv1d(inputs, width, 1, bias=False), normalized(width))
        self.local = nn.Conv1d(width, growth, 3, padding=dilation, dilation=dilation, bias=False)
        self.gate = nn.Sequential(nn.Conv1d(width, width // 2, 1), nn.ReLU(), nn.Conv1d(width // 2, growth, 1))

    def forward(self, x):
        hidden = self.bottleneck(x)
        segments = F.avg_pool1d(hidden, SEGMENT, SEGMENT, ceil_mode=True)
        segment_of_frame = torch.arange(x.shape[-1], device=x.device) // SEGMENT
        context = hidden.mean(-1, keepdim=True) + segments.index_select(-1, segment_of_frame)
        return torch.cat([x, self.local(hidden) * self.gate(context).sigmoid()], 1)


class CAMPPlus(nn.Module):
    def __init__(self, mel_bins=80, blocks=(12, 24, 16), growth=32, embedding=192):
        super().__init__()
        residuals = [Residual(32, stride) for stride in (2, 1, 2, 1)]
        self.front = nn.Sequential(conv2d(1, 32), nn.ReLU(), *residuals, conv2d(32, 32, stride=2), nn.ReLU())
        channels = 128
        layers = [nn.Conv1d(32 * (mel_bins // 8), channels, 5, 2, 2, bias=False), normalized(channels)]
        for depth, dilation in zip(blocks, (1, 2, 2), strict=True):
            layers += [MaskedLayer(channels + growth * index, growth, dilation) for index in range(depth)]
            channels += growth * depth
            layers += [normalized(channels), nn.Conv1d(channels, channels // 2, 1, bias=False)]
            channels //= 2
        self.trunk = nn.Sequential(*layers, normalized(channels))
        self.head = nn.Sequential(
            nn.Linear(2 * channels, embedding, bias=False), nn.BatchNorm1d(embedding, affine=False)
        )
        for module in self.modules():
            if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(module.weight)

    def forward(self, features):
        """[batch, frames, mel bins] to [batch, embedding]."""
        frames = self.trunk(self.front(features.transpose(1, 2).unsqueeze(1)).flatten(1, 2))
        return self.head(torch.cat([frames.mean(-1), frames.std(-1)], -1))


def build():
    torch.manual_seed(0)
    return CAMPPlus().eval(), (torch.randn(1, 500, 80),)
