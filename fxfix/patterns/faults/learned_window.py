"""A short-time Fourier transform whose window is trained."""

from typing import Any

import torch
import torch._refs
from torch import Tensor

from fxfix.patterns.fault import Example, Fault, ReadInSource, Trigger
from fxfix.patterns.toolkit import aten

TRACED_STFT_WINDOW = Fault(
    "traced_stft_window",
    trigger=Trigger.TRACING,
    reason="torch_npu's `stft` has no gradient for its window, and refuses one that requires it",
    evidence=ReadInSource("op-plugin, config/derivatives.yaml"),
    symptoms=[r"'stft' is not differentiable with respect to argument 'window'"],
    examples=[
        Example(
            lambda x, window: torch.view_as_real(torch.stft(x, 8, window=window, return_complex=True)),
            lambda: [torch.randn(2, 20), torch.rand(8, requires_grad=True)],
            tolerance=1e-4,
        )
    ],
)


@TRACED_STFT_WINDOW.cure_for(aten.stft.default)
def pytorchs_stft(
    x: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    *settings: Any,
    **named: Any,
) -> Any:
    """Trace it as PyTorch does for other devices: as frames, times the window, transformed."""
    if window is None or not (window.requires_grad and torch.is_grad_enabled()):
        return NotImplemented
    reference: Any = torch._refs.stft
    return reference(x, n_fft, hop_length, win_length, window, False, "constant", *settings, **named)
