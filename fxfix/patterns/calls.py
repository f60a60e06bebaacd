"""Call an operator again, for cures that serve many operators and change only some arguments."""

from typing import Any


def call_with(op: Any, /, **arguments: Any) -> Any:
    """`op` on arguments named as a cure receives them, where `x` stands for `self` or `input`."""
    names = [argument.name for argument in op._schema.arguments]
    if "x" in arguments and "x" not in names:
        arguments["self" if "self" in names else "input"] = arguments.pop("x")
    return op(**arguments)
