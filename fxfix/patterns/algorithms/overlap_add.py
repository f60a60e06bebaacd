"""Adding overlapping frames together."""

import math

import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxfix.patterns.toolkit import aten, is_static, pad_axis


def overlap_add(frames: Tensor, axis: int, step: int, length: int) -> Tensor:
    """Merge `axis`, which counts frames `step` apart, and the next, which runs along a frame, into one of `length`.

    Each frame is cut into chunks of one step. Neighbouring chunks are shifted and added in pairs until one is left, so
    the memory is linear, the order of the sum is fixed, and no pad depends on the number of frames.
    """
    if is_static(length):
        step = min(step, int(length))  # a step beyond the end would only add padding
    size = int(frames.shape[axis + 1])
    count, shift = math.ceil(size / step), 1
    chunks = pad_axis(frames, axis + 1, 0, count * step - size).unflatten(axis + 1, (count, step))
    untouched = [0, 0] * (chunks.dim() - axis - 2)
    while count > 1:
        even, odd = (aten.slice(chunks, axis + 1, first, count, 2) for first in (0, 1))
        chunks = F.pad(even, [*untouched, 0, 0, 0, shift]) + F.pad(odd, [*untouched, 0, count % 2, shift, 0])
        count, shift = math.ceil(count / 2), 2 * shift
    signal: Tensor = chunks.flatten(axis, axis + 2)
    if statically_known_true(signal.shape[axis] == length):
        return signal
    if is_static(length, signal.shape[axis]) and signal.shape[axis] > length:
        return signal.narrow(axis, 0, length)
    # The tail that no frame covers is shorter than a step. Always padding spares a guard on whether there is one.
    return pad_axis(signal, axis, 0, step).narrow(axis, 0, length)
