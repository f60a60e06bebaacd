"""Between complex tensors and real ones, through the only two operators that every route has for it."""

import torch
from torch import Tensor


def pairs_of(x: Tensor) -> Tensor:
    """The real and imaginary parts, along a new last axis."""
    return torch.view_as_real(x.resolve_conj())


def from_pairs(pairs: Tensor) -> Tensor:
    # `contiguous` would leave an odd stride on an axis of one element, or an odd offset, and the view refuses both.
    return torch.view_as_complex(pairs.clone(memory_format=torch.contiguous_format))


def parts_of(x: Tensor) -> tuple[Tensor, Tensor]:
    real, imaginary = pairs_of(x).unbind(-1)
    return real, imaginary


def from_parts(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1).contiguous())
