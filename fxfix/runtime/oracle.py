"""Say whether a compiled graph gave eager's numbers, telling rounding from error."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from fxfix.failures import Divergence
from fxfix.graph import nodes
from fxfix.graph.uses import is_returned
from fxfix.numerics.precision import Widened, on_cpu
from fxfix.passes.protocol import Runner
from fxfix.patterns.arguments import describe
from fxfix.patterns.fault import operator_name
from fxfix.runtime.state import State, written_inputs

MARGIN = 4  # how many times further than rounding takes eager a result may lie from the precise one
_ROUNDINGS = 6  # runs with random rounding, made only before an alarm
# What any two kernels may differ by. Half precision accumulates in float32, so it differs by its last rounding alone.
_FLOORS = {torch.float64: 1e-11, torch.complex128: 1e-11, torch.float32: 2e-5, torch.complex64: 2e-5}
# These pass their further outputs to their own backward, in a form that is the kernel's business.
_PRIVATE_OUTPUTS = re.compile(r"pool|dropout|attention|batch_norm|rnn|lstm|gru|_loss|embedding_bag|log_sigmoid")


def random_sources(gm: GraphModule) -> list[Node]:
    return [node for node in nodes.calls(gm.graph) if nodes.is_random(node)]


def _judged(gm: GraphModule) -> dict[int, str]:
    """The name of each result that is the same on every run: the outputs, then the inputs that were written to."""
    outputs, inputs = tree_leaves(gm.graph.find_nodes(op="output")[0].args[0]), gm.graph.find_nodes(op="placeholder")
    results = {f"output {index}": node for index, node in enumerate(outputs)}
    results |= {f"input {index}, after the call,": inputs[index] for index in written_inputs(gm)}
    random = nodes.reachable(random_sources(gm), lambda node: node.users)
    random |= {nodes.base_node(written) for node in random for written in nodes.written_nodes(node)}
    return {
        index: name
        for index, (name, node) in enumerate(results.items())
        if isinstance(node, Node) and node not in random and not _is_arbitrary(node)
    }


def _is_arbitrary(node: Node) -> bool:
    base = nodes.base_node(node)
    if "empty" in operator_name(base.target) and base.op == "call_function":
        return True
    maker = base.args[0] if operator_name(base.target) == "getitem" and base.args[1] != 0 else None
    return isinstance(maker, Node) and not is_returned(node) and bool(_PRIVATE_OUTPUTS.search(str(maker.target)))


class Oracle:
    """Knows the right results of one call. `traced` is the graph as it came, and `eager` what runs it eagerly."""

    def __init__(self, traced: GraphModule, eager: GraphModule, run_eagerly: Runner, state: State) -> None:
        self._eager, self._state = eager, state
        self._judged, self._written = _judged(traced), written_inputs(traced)
        self._expected = self._rehearse(run_eagerly)
        self._precise: list[Any] | None = None
        self._noise: dict[int, tuple[float, float]] = {}
        self._roundings = 0

    def check(self, outputs: Any, args: Sequence[Any]) -> None:
        """Raise `Divergence` unless these outputs, and the arguments as they now are, are right."""
        results = self._results(outputs, args)
        if len(results) != len(self._expected):
            raise Divergence(f"the compiled graph has {len(results)} results, and eager {len(self._expected)}")
        for index, name in self._judged.items():
            got, want = on_cpu((results[index], self._expected[index]))
            if not isinstance(want, Tensor):
                if got != want and not (isinstance(want, float) and math.isclose(got, want, rel_tol=1e-3)):
                    raise Divergence(f"compiled, {name} is {got}, and in eager {want}")
            elif not isinstance(got, Tensor) or (got.shape, got.dtype) != (want.shape, want.dtype):
                raise Divergence(f"compiled, {name} is {describe(got)}, and in eager {describe(want)}")
            elif not self._is_rounding(index, got, want):
                gap = largest_gap(got, want)
                raise Divergence(f"compiled, {name} differs from eager by up to {gap:.3g}, more than rounding explains")

    def _is_rounding(self, index: int, got: Tensor, want: Tensor) -> bool:
        floor = _FLOORS.get(want.dtype, torch.finfo(want.dtype).eps if want.is_floating_point() else 0)
        if _within(_error(got, want, want.dtype), (0, 0), floor):
            return True
        if self._precise is None:
            self._precise = self._rehearse(Widened(self._eager).run)
            self._learn_noise(self._expected)
        error = _error(got, on_cpu(self._precise[index]), want.dtype)
        # Eager is one draw of the rounding errors, and for a small result it may be a lucky one.
        while not (is_rounding := _within(error, self._noise[index], floor)) and self._roundings < _ROUNDINGS:
            self._roundings += 1
            self._learn_noise(self._rehearse(Widened(self._eager, self._roundings).run))
        return is_rounding

    def _learn_noise(self, results: list[Any]) -> None:
        assert self._precise is not None
        for index in self._judged:
            if isinstance(results[index], Tensor):
                error = _error(on_cpu(results[index]), on_cpu(self._precise[index]), self._expected[index].dtype)
                known = self._noise.get(index, (0, 0))
                self._noise[index] = max(known[0], error[0]), max(known[1], error[1])

    def _rehearse(self, run: Callable[..., Any]) -> list[Any]:
        with self._state.rehearsal() as args, torch.no_grad():
            return self._results(run(*args), args)

    def _results(self, outputs: Any, args: Sequence[Any]) -> list[Any]:
        return [*tree_leaves(list(outputs)), *(args[index] for index in self._written)]


def largest_gap(got: Tensor, want: Tensor) -> float:
    """The largest absolute difference. A NaN or an infinity on one side only makes it infinite."""
    gaps = (_wide(got) - _wide(want)).abs().nan_to_num(math.inf, math.inf)
    return gaps.masked_fill((got == want) | (got.isnan() & want.isnan()), 0).max().item() if gaps.numel() else 0.0


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _error(got: Tensor, right: Tensor, dtype: torch.dtype) -> tuple[float, float]:
    """The root mean square and the largest of the errors, each relative to its element plus a typical one."""
    if got.shape != right.shape:  # rounding can change a size that depends on data
        return 1, 1
    if not got.numel() or torch.equal(got, right.to(got.dtype)):
        return 0, 0
    if dtype.is_floating_point or dtype.is_complex:
        got, right = _wide(got), _wide(right)
        ordinary = right.abs()[right.abs() < min(torch.finfo(dtype).max / 2, 1e30)]  # not the values that mask
        typical = ordinary.square().mean().sqrt().nan_to_num() + torch.finfo(dtype).tiny
        errors = ((got - right).abs() / (right.abs() + typical)).nan_to_num(1, 1).clamp(max=1e6)
        errors = errors.masked_fill((got == right) | (got.isnan() & right.isnan()), 0)
    else:
        errors = (got != right).double()
    return errors.square().mean().sqrt().item(), errors.max().item()


def _within(error: tuple[float, float], noise: tuple[float, float], floor: float) -> bool:
    return error[0] <= MARGIN * noise[0] + floor / 2 and error[1] <= MARGIN * noise[1] + 2 * floor
