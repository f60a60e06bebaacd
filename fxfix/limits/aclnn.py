"""What each aclnn kernel takes. Whatever the tables do not know is allowed."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fxfix.target import Target

MOST_DIMENSIONS = 8
INVALID_PARAMETER = 161002
revision = 0


class Tensor(NamedTuple):
    dtype: str  # by its name in torch, such as "bfloat16"
    shape: tuple[int, ...]
    format: int = 2  # aclFormat, of which 2 is the plain layout


class Refusal(NamedTuple):
    code: int
    text: str


def tensors_in(argument: Any) -> Iterator[Tensor]:
    if isinstance(argument, Tensor):
        yield argument
    elif isinstance(argument, tuple):
        for member in argument:
            yield from tensors_in(member)


def refusal(kernel: str, arguments: Sequence[Any], target: Target) -> Refusal | None:
    if any(len(tensor.shape) > MOST_DIMENSIONS for tensor in tensors_in(tuple(arguments))):
        return Refusal(INVALID_PARAMETER, "The self tensor cannot be larger than 8 dimensions.")
    return None
