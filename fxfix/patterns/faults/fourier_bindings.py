"""torch_npu's own `stft`, and the derivatives that it gives the real FFTs. Only NPU tensors trace to these.

They are named by string, since they exist only once torch_npu is imported.
"""

from typing import Any

import torch
from torch import Tensor

from fxfix.patterns.algorithms.complex_parts import from_pairs
from fxfix.patterns.fault import Call, Decline
from fxfix.patterns.faults.fourier import FFT_UNCONVERTED, copies_in_spectrum
from fxfix.patterns.toolkit import aten, pad_axis


def _padded_window(x: Tensor, n_fft: int, win_length: int | None, window: Tensor | None) -> Tensor:
    win_length = win_length or n_fft
    before = (n_fft - win_length) // 2
    window = torch.ones(win_length, dtype=x.dtype.to_real(), device=x.device) if window is None else window
    return pad_axis(window, 0, before, n_fft - win_length - before)


@FFT_UNCONVERTED.cure_for("aten.stft.default")
def transform_frames(
    x: Tensor,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Tensor | None,
    normalized: bool,
    onesided: bool | None,
    call: Call,
    **rest: Any,
) -> Any:
    """Cut the signal into frames, window them, and transform each."""
    if rest.get("align_to_window"):
        raise Decline("align_to_window moves the frames")
    frames = x.unfold(-1, n_fft, hop_length or n_fft // 4) * _padded_window(x, n_fft, win_length, window)
    if frames.is_complex():
        spectrum = aten._fft_c2c(frames, [x.dim()], int(normalized), True)
    else:
        spectrum = aten._fft_r2c(frames, [x.dim()], int(normalized), onesided is not False)
    spectrum = spectrum.transpose(-1, -2)
    return spectrum if call.result.is_complex() else torch.view_as_real(spectrum)


@FFT_UNCONVERTED.cure_for("npu.stft_backward.default")
def add_inverse_frames(
    grad_output: Tensor,
    x: Tensor,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Tensor | None,
    normalized: bool,
    call: Call,
) -> Any:
    """Transform each frame's gradient back, window it, and overlap-add."""
    spectrum = (grad_output if grad_output.is_complex() else from_pairs(grad_output)).transpose(-1, -2)
    window, last = _padded_window(x, n_fft, win_length, window), spectrum.dim() - 1
    if x.is_complex() or window.is_complex():
        frames = aten._fft_c2c(spectrum, [last], int(normalized), False) * window.conj_physical()
        frames = frames if x.is_complex() else frames.real
    else:
        frames = real_of_inverse(spectrum, [last], int(normalized), n_fft) * window
    grad = aten.unfold_backward(frames, x.shape, x.dim() - 1, n_fft, hop_length or n_fft // 4)
    return grad[(None,) * (call.result.dim() - x.dim())]  # for one signal, torch_npu returns extra unit axes


@FFT_UNCONVERTED.cure_for("npu.fft_r2c_backward.default")
def real_of_inverse(grad: Tensor, dim: list[int], normalization: int, last_dim_size: int) -> Any:
    """Take the real part of the inverse transform, with zeros for the frequencies that were left out."""
    if grad.shape[dim[-1]] == last_dim_size:
        return aten._fft_c2c(grad, dim, normalization, False).real
    return aten._fft_c2r(grad / copies_in_spectrum(grad, dim[-1], last_dim_size), dim, normalization, last_dim_size)


@FFT_UNCONVERTED.cure_for("npu.fft_c2r_backward.default")
def doubled_spectrum(grad: Tensor, dim: list[int], normalization: int) -> Any:
    """Transform forwards, and count twice each frequency that stood for its mirror image too."""
    spectrum = aten._fft_r2c(grad, dim, normalization, True)
    return spectrum * copies_in_spectrum(spectrum, dim[-1], grad.shape[dim[-1]])
