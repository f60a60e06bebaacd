"""Operators that torchair has no converter for, and PyTorch no usable decomposition. One file for each family."""

from fxfix.patterns.fault import GE, Decline, Example, Fault, ReadInSource, Scope, Trigger

_MAX_GROWTH = 32  # of one temporary, over the call's inputs and outputs together
_SMALL = 1 << 16  # elements; growth below this is harmless


def unconverted(family: str, operators: str, *examples: Example) -> Fault:
    """A fault that applies wherever the installed converter refuses a call. Its cures name its operators."""
    return Fault(
        f"{family}_unconverted",
        trigger=Trigger.REFUSAL,
        reason=f"torchair does not convert {operators}",
        applies=Scope(routes={GE}),
        evidence=ReadInSource("torchair, ge_converter/aten"),
        examples=examples,
    )


def check_memory(temporary: int, inputs_and_outputs: int) -> None:
    """Decline a replacement with a temporary of so many elements that the call is better off outside the graph."""
    if temporary > _SMALL + _MAX_GROWTH * inputs_and_outputs:
        raise Decline(f"it needs a temporary of {temporary} elements")
