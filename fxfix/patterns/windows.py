"""Sums over sliding windows, and their gradients, one axis at a time.

Sizes stay symbolic: positions are computed as tensors, so no branch depends on the length.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fxfix.patterns.resampling import read_or_zero
from fxfix.patterns.toolkit import is_static, pad_axis


@dataclass(frozen=True)
class Windows:
    """The windows of a pool along one axis. `axis` counts from the end."""

    axis: int
    length: int
    kernel: int
    stride: int
    padding: int
    ceil_mode: bool
    dilation: int = 1

    @property
    def count(self) -> int:
        reach = self.length + 2 * self.padding - self.dilation * (self.kernel - 1) - 1
        if not self.ceil_mode:
            return reach // self.stride + 1
        # A window that would start in the right padding is dropped. That can happen only if the stride is long.
        if self.stride + self.padding > self.dilation * (self.kernel - 1) + 1:
            return (self.length + self.padding - 1) // self.stride + 1
        return (reach + self.stride - 1) // self.stride + 1

    @property
    def is_identity(self) -> bool:
        return self.kernel == self.stride == 1

    def starts(self, device: torch.device) -> Tensor:
        """Where each window begins in the unpadded input."""
        return torch.arange(self.count, device=device) * self.stride - self.padding

    def positions(self, device: torch.device) -> Tensor:
        """[count, kernel]: each window's places in the unpadded input. Some lie beyond its ends."""
        return self.starts(device).unsqueeze(1) + torch.arange(self.kernel, device=device) * self.dilation

    def sizes(self, count_padding: bool, device: torch.device) -> Tensor:
        """How many elements each window averages."""
        starts = self.starts(device)
        if count_padding:
            return (starts + self.kernel).clamp(max=self.length + self.padding) - starts
        return (starts + self.kernel).clamp(max=self.length) - starts.clamp(min=0)


def window_sums(x: Tensor, windows: Windows) -> Tensor:
    axis, kernel = windows.axis, windows.kernel
    if windows.is_identity:
        return x
    if kernel > 2 * windows.stride:  # gathering would copy each element many times
        sums = _running_sums(pad_axis(x, axis, windows.padding, 0), axis, kernel, ahead=True)
        return sums.index_select(axis, windows.starts(x.device) + windows.padding)
    if kernel == windows.stride and is_static(windows.length):
        return _whole_windows_and_tail(pad_axis(x, axis, windows.padding, windows.padding), windows)
    return read_or_zero(x, axis, windows.positions(x.device)).sum(axis)


def spread_over_windows(shares: Tensor, windows: Windows) -> Tensor:
    """The transpose of `window_sums`: each input element gets the shares of the windows that hold it."""
    axis, stride, padding = windows.axis, windows.stride, windows.padding
    if windows.is_identity:
        return shares
    if windows.kernel <= stride:
        return _repeat_from_starts(shares, windows, first=padding, width=windows.kernel)
    at_starts = _repeat_from_starts(shares, windows, first=0, width=1)
    return _running_sums(at_starts, axis, windows.kernel, ahead=False).narrow(axis, padding, windows.length)


def _whole_windows_and_tail(x: Tensor, windows: Windows) -> Tensor:
    axis, kernel = windows.axis, windows.kernel
    whole = min(x.shape[axis] // kernel, windows.count)
    parts = [x.narrow(axis, 0, whole * kernel).unflatten(axis, (whole, kernel)).sum(axis)] if whole else []
    if whole < windows.count:
        parts.append(x.narrow(axis, whole * kernel, x.shape[axis] - whole * kernel).sum(axis, keepdim=True))
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]


def _repeat_from_starts(shares: Tensor, windows: Windows, first: int, width: int) -> Tensor:
    """Lay each share over `width` places from its window's start, from place `first` of the left-padded input."""
    places = torch.arange(windows.length + windows.padding - first, device=shares.device) + first
    window = torch.div(places, windows.stride, rounding_mode="floor")
    if width < windows.stride:
        window = window.masked_fill(places - window * windows.stride >= width, -1)
    return read_or_zero(shares, windows.axis, window)


def _running_sums(x: Tensor, axis: int, width: int, ahead: bool) -> Tensor:
    """At each place, the sum of `width` elements from there, by doubling.

    A difference of cumulative sums would lose precision, and spread one NaN over the rest of the axis.
    """

    def shifted(values: Tensor, by: int) -> Tensor:
        padded = pad_axis(values, axis, 0, by) if ahead else pad_axis(values, axis, by, 0)
        return padded.narrow(axis, by if ahead else 0, x.shape[axis])

    sums, covered = x, 1
    for bit in f"{width:b}"[1:]:
        sums, covered = sums + shifted(sums, covered), 2 * covered
        if bit == "1":
            sums, covered = sums + shifted(x, covered), covered + 1
    return sums
