"""A lowering is an operator written in other operators. Any route that lacks the operator may use it."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Sequence

from fxfix.patterns.fault import Cure, Function, Operator, operator_names

_written: list[Cure] = []


def lowering(
    *ops: Operator, name: str | None = None, needs: Sequence[Operator] = (), opt_in: bool = False
) -> Callable[[Function], Function]:
    """Decorate a function that computes these operators. It takes its arguments, and declines, as a cure does."""

    def register(function: Function) -> Function:
        _written.append(Cure(name or function.__name__, function, operator_names(ops), operator_names(needs), opt_in))
        return function

    return register


@functools.cache
def lowerings() -> tuple[Cure, ...]:
    """Every lowering, by file name and then in the order written, which is the order in which they are tried."""
    package = importlib.import_module("fxfix.patterns.lowerings")
    for info in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(info.name)
    return tuple(sorted(_written, key=lambda entry: entry.function.__module__))
