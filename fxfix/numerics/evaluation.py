"""Run a call for comparison: all that it returns, all that it changes, and its gradients."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from fxfix.numerics.contents import PLAIN, leaves
from fxfix.numerics.copies import Copier, Device, is_same
from fxfix.numerics.model_state import ModelState

OUTPUTS, INPUTS, GRADIENTS, STATE = "outputs", "inputs", "gradients", "state"
_AFTER = " after the call"


class Evaluation(dict[str, list[Any]]):
    """Tensors and numbers, in a list for each of "outputs", "inputs", "gradients" and perhaps "state"."""

    def __init__(self) -> None:
        super().__init__({OUTPUTS: [], INPUTS: [], GRADIENTS: []})
        self.named: dict[str, Any] = {}  # the same, with text and the like, under names such as "output.logits"
        self.groups: dict[str, str] = {}  # the list that each name belongs to
        self.unchanged: set[str] = set()  # the inputs and the state that the call left as they were
        self.opaque: list[str] = []  # the outputs that cannot be compared

    def add(self, group: str, found: Iterable[tuple[str, Any]]) -> None:
        for name, value in found:
            if isinstance(value, numpy.ndarray | numpy.generic):
                value = _from_numpy(value)
            if isinstance(value, Tensor | int | float | complex):
                value = value.detach() if isinstance(value, Tensor) and group != STATE else value
                if group != INPUTS or isinstance(value, Tensor):
                    self.setdefault(group, []).append(value)
            elif not isinstance(value, (list, set, frozenset, *PLAIN)):
                if group == OUTPUTS and not isinstance(value, torch.device | type):
                    self.opaque.append(f"{name}, a {type(value).__name__}")
                continue
            self.named[name], self.groups[name] = value, group


def evaluate(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    parameters: Sequence[Tensor] = (),
    *,
    state: ModelState | None = None,
    device: Device = None,
    gradients: bool = True,
    around: contextlib.AbstractContextManager[Any] | None = None,
) -> Evaluation:
    """Call `function` on copies of its inputs. Gradients are taken for the inputs and parameters that require one.

    With a `state`, what the call does to it is a result too, and is undone. Inputs and state are moved to `device`.
    `around` is a context for the call and its backward alone.
    """
    originals = dict(pair for key, value in _named(args, kwargs or {}).items() for pair in leaves(value, key))
    args, kwargs = Copier(device)((list(args), dict(kwargs or {})))
    given = _named(args, kwargs)
    sources = {name: leaf for key, value in given.items() for name, leaf in leaves(value, key)}
    sources |= state.parameters if state else {}
    sources |= {f"parameter {index}": parameter for index, parameter in enumerate(parameters)}
    wanted = {id(t): name for name, t in reversed(sources.items()) if isinstance(t, Tensor) and t.requires_grad}
    sources = {name: tensor for name, tensor in sources.items() if wanted.get(id(tensor)) == name}
    evaluation = Evaluation()
    with state.borrowed(device) if state else contextlib.nullcontext():
        with around or contextlib.nullcontext():
            outputs = list(leaves(function(*args, **kwargs), "output"))
            found = _gradients([output for _, output in outputs], sources) if gradients else []
        evaluation.add(OUTPUTS, outputs)
        evaluation.add(GRADIENTS, found)
        inputs = [pair for key, value in given.items() for pair in leaves(value, key)]
        evaluation.add(INPUTS, ((name + _AFTER, leaf) for name, leaf in inputs))
        if state:
            held, unchanged = state.now()
            evaluation.add(STATE, ((name + _AFTER, tensor) for name, tensor in held.items()))
            unchanged += [name for name, leaf in inputs if is_same(leaf, originals.get(name))]
            evaluation.unchanged = {name + _AFTER for name in unchanged}
    return evaluation


def _named(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {f"input {key}": value for key, value in (*enumerate(args), *kwargs.items())}


def _gradients(outputs: Sequence[Any], sources: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
    results = [output for output in outputs if isinstance(output, Tensor) and output.requires_grad]
    if not sources or not results:
        return []
    results = [r if r.layout is torch.strided else r.to_dense() for r in results]
    # Random weights: under a plain sum, a gradient that lands in the wrong place could go unseen.
    generator = torch.Generator().manual_seed(0)
    weights = [_weight(result, generator) for result in results]
    found = torch.autograd.grad(results, list(sources.values()), weights, materialize_grads=True)
    return [(f"the gradient of {name}", gradient) for name, gradient in zip(sources, found, strict=True)]


def _weight(result: Tensor, generator: torch.Generator) -> Tensor:
    drawn_as = result.dtype if result.element_size() > 1 else torch.float32  # float8 has no random numbers
    weight = torch.randn(result.shape, dtype=drawn_as, generator=generator, device="cpu")
    return weight.to(result.dtype).to(result.device)


def _from_numpy(array: Any) -> Any:
    try:
        return torch.from_numpy(numpy.array(array))
    except (TypeError, ValueError):  # text, dates or objects
        return array.tolist()
