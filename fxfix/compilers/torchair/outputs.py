"""Hold a GE graph's outputs to what the trace says of them."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from fxfix.graph import nodes
from fxfix.graph.tracing import results_of
from fxfix.passes.protocol import Runner
from fxfix.patterns.arguments import describe


def _traced(gm: GraphModule) -> dict[int, Tensor]:
    results = results_of(gm)
    values = [isinstance(r, Node) and nodes.value_of(r) for r in results] if isinstance(results, Sequence) else []
    return {index: value for index, value in enumerate(values) if isinstance(value, Tensor)}


def on_traced_devices(gm: GraphModule, runner: Runner) -> Runner:
    """Under torch_npu every output is allocated on the NPU, even one that the trace has on the CPU."""
    on_cpu = [index for index, value in _traced(gm).items() if value.device.type == "cpu"]
    if not on_cpu or "torch_npu" not in sys.modules:
        return runner

    def run(*args: Any) -> Any:
        outputs = list(runner(*args))
        for index in on_cpu:
            outputs[index] = outputs[index].cpu()
        return tuple(outputs)

    return run


class CheckedOnce:
    """GE compares its outputs with the trace only where shapes are static. This does so in any graph's first call."""

    def __init__(self, gm: GraphModule, runner: Runner) -> None:
        self._runner, self._unchecked = runner, _traced(gm)

    def __call__(self, *args: Any) -> Any:
        outputs = self._runner(*args)
        for index, traced in self._unchecked.items():
            if not _fits(outputs[index], traced):
                raise RuntimeError(
                    f"Ascend GE graph NetOutput {index} is {describe(outputs[index])}, and traced as {describe(traced)}"
                )
        self._unchecked = {}
        return outputs


def _fits(real: Any, traced: Tensor) -> bool:
    if not isinstance(real, Tensor) or (real.dtype, real.dim()) != (traced.dtype, traced.dim()):
        return False
    return all(got == size for got, size in zip(real.shape, traced.shape, strict=True) if isinstance(size, int))
