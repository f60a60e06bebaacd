"""How far apart two evaluations of a whole model are."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fxfix.patterns.arguments import describe
from fxfix.runtime.oracle import MARGIN, largest_gap

Evaluation = Mapping[str, Sequence[Any]]


def compare(actual: Evaluation, expected: Evaluation, nudged: Evaluation | None = None) -> tuple[float, str | None]:
    """The largest difference, and what is wrong if rounding does not explain it. `nudged` shows what rounding does."""
    largest, problem = 0.0, None
    for group, wanted in expected.items():
        got, wanted = ([torch.as_tensor(value) for value in values] for values in (actual[group], wanted))
        if describe(got) != describe(wanted):
            return math.inf, f"the {group} are {describe(got)}, but in eager {describe(wanted)}"
        # A gradient that is zero in theory is all rounding, so gradients are judged by the largest of them.
        common = max(map(_magnitude, wanted), default=0) if group == "gradients" else 0
        moved = [torch.as_tensor(value) for value in nudged[group]] if nudged else []
        noise = max(map(largest_gap, moved, wanted), default=0) if describe(moved) == describe(wanted) else 0
        for index, (result, reference) in enumerate(zip(got, wanted, strict=True)):
            gap = largest_gap(result, reference)
            largest = max(largest, gap)
            if gap > max(_precision(reference) * max(common, _magnitude(reference)), MARGIN * noise):
                problem = problem or f"{group[:-1]} {index} differs from eager's by {gap:.2g}, which is not rounding"
    return largest, problem


def _magnitude(tensor: torch.Tensor) -> float:
    return largest_gap(tensor.nan_to_num(0, 0, 0) if tensor.is_floating_point() else tensor, torch.zeros_like(tensor))


def _precision(tensor: torch.Tensor) -> float:
    """Half of a dtype's digits may go to rounding over a whole model."""
    return math.sqrt(torch.finfo(tensor.dtype).eps) if tensor.is_floating_point() or tensor.is_complex() else 0
