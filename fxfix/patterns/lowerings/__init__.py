"""Operators written in others, where PyTorch has no decomposition, or a wrong or wasteful one. A file a family."""

from fxfix.patterns.fault import GE, Example, Fault, ReadInSource, Scope, Trigger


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
