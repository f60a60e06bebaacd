"""The report of a check."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from fxfix.report import CPU, OUTSIDE, Event, Report


@dataclass(frozen=True)
class Refusal:
    """One node that plain torchair would fail on."""

    operator: str
    reason: str
    source: str | None


@dataclass
class Outcome:
    refused: list[Refusal] | None = None  # None where the compiler is not torchair
    ge_graphs: int = 0
    difference: float | None = None  # the largest, in any output, changed input or gradient
    failure: str | None = None
    compared: list[str] = field(default_factory=list)


class CheckReport(Report):
    """A report that also has `ok`, `refused`, `difference` and `failure`."""

    def __init__(self, events: Iterable[Event], notes: Iterable[str], target: str | None, outcome: Outcome) -> None:
        super().__init__(events, notes, target)
        self._outcome = outcome
        self.refused, self.difference, self.failure = outcome.refused or [], outcome.difference, outcome.failure

    @property
    def ok(self) -> bool:
        """Did the model compile, and give eager's numbers?"""
        return self.failure is None

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | asdict(self._outcome) | {"ok": self.ok}

    def _closing(self) -> list[str]:
        return [*self._before(), *self._after(), *self.notes]

    def _before(self) -> list[str]:
        if self._outcome.refused is None:
            return []
        lines = [f"Plain torchair: {_count(len(self.refused), 'node')} refused."]
        for refusal, count in Counter(self.refused).items():
            lines.append(f"    {count} x {refusal.operator}: {refusal.reason}")
            lines += [f"        at {refusal.source}"] if refusal.source else []
        return lines

    def _after(self) -> list[str]:
        lines, outcome = [], self._outcome
        if outcome.refused is not None and (self.ok or self.difference is not None):
            outside = sum(event.count for event in self.events if event.kind in (OUTSIDE, CPU))
            graphs = _count(outcome.ge_graphs, "GE graph")
            lines.append(f"With fxfix: 0 nodes refused, {graphs}, {_count(outside, 'node')} outside the graph.")
        if self.difference is not None:
            verdict = ", equal up to rounding" if self.ok else ""
            lines.append(
                f"Largest difference from eager ({', '.join(outcome.compared)}): {self.difference:.2g}{verdict}."
            )
        return lines + ([f"FAILED: {self.failure}"] if self.failure else [])


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
