"""Keep `torchair.inference.set_dim_gears` working when a graph is cut into pieces."""

from collections.abc import Sequence
from typing import Any

import torch

from fxfix.report import DEGRADED, Event, Recorder


class Gears:
    """The gears of one graph's inputs, by symbol."""

    def __init__(self, example_inputs: Sequence[Any], recorder: Recorder) -> None:
        self._recorder = recorder
        self._whole = {id(example) for example in example_inputs}
        self._by_symbol = {
            example.shape[axis].node.expr: list(gears)
            for example in example_inputs
            for axis, gears in (getattr(example, "dim_gears", None) or {}).items()
            if isinstance(example.shape[axis], torch.SymInt)
        }

    def pass_on(self, example_inputs: Sequence[Any]) -> None:
        """Mark a piece's new inputs. GE wants gears on all of a graph's symbolic sizes, or on none."""
        if not self._by_symbol:
            return
        tensors = [example for example in example_inputs if isinstance(example, torch.Tensor)]
        found = [(tensor, self._gears_of(tensor)) for tensor in tensors if id(tensor) not in self._whole]
        if all(gears is not None for _, gears in found):
            for tensor, gears in found:
                if gears:
                    vars(tensor)["dim_gears"] = gears
            return
        for tensor in tensors:
            vars(tensor).pop("dim_gears", None)
        reason = "a piece of the cut graph has an input whose size is not one of the geared sizes"
        self._recorder.record(Event(DEGRADED, "set_dim_gears", reason, "that piece is dynamic, without gears."), True)

    def _gears_of(self, tensor: torch.Tensor) -> dict[int, list[int]] | None:
        shape: Sequence[Any] = tensor.shape
        sizes = {axis: size.node.expr for axis, size in enumerate(shape) if isinstance(size, torch.SymInt)}
        symbolic = {axis: size for axis, size in sizes.items() if size.free_symbols}
        if not all(size in self._by_symbol for size in symbolic.values()):
            return None
        return {axis: self._by_symbol[size] for axis, size in symbolic.items()}
