"""The catalogue as plain data, for commands that must go on where `import torch` fails or crashes."""

import dataclasses
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fxfix.errors import Error, unknown_name
from fxfix.target import Target
from fxfix.tools.processes import WITHOUT_NPU, NoAnswer, call_fresh

if TYPE_CHECKING:
    from fxfix.patterns.fault import Fault

IMPORT_TIMEOUT = 180


class CatalogueUnavailable(Error):
    """The faults are written in PyTorch, which could not be imported."""


@dataclass(frozen=True)
class CureEntry:
    name: str
    summary: str
    operators: list[str]  # empty: all of the fault's
    opt_in: bool


@dataclass(frozen=True)
class Entry:
    name: str
    reason: str
    operators: list[str]
    scopes: list[str]
    evidence: list[str]
    cures: list[CureEntry]
    opt_in: bool
    on_refusal: bool  # its cures are tried whenever the compiler refuses one of its operators
    symptoms: list[str]
    example_targets: list[str]
    applies: bool  # to the target that was asked about


def describe_catalogue(target: str) -> list[dict[str, Any]]:
    from fxfix.patterns import catalogue

    return [dataclasses.asdict(_entry(fault, Target(target))) for fault in catalogue()]


def _entry(fault: "Fault", target: Target) -> Entry:
    from fxfix.patterns.fault import Trigger

    cures: dict[tuple[str, str], CureEntry] = {}
    for cure in fault.cures:  # a forward and a backward function may be one cure
        entry = cures.setdefault((cure.name, cure.summary), CureEntry(cure.name, cure.summary, [], cure.opt_in))
        entry.operators.extend(cure.ops or fault.ops)
    for entry in cures.values():
        if set(entry.operators) == set(fault.ops):
            entry.operators.clear()
    return Entry(
        fault.name,
        fault.reason,
        list(fault.ops),
        list(map(str, fault.scopes)),
        list(map(str, fault.sources)),
        list(cures.values()),
        fault.opt_in,
        fault.trigger is not Trigger.CONDITION,
        list(fault.symptoms),
        [example.target for example in fault.examples],
        fault.in_scope(target),
    )


def as_entries(described: Iterable[Mapping[str, Any]]) -> list[Entry]:
    return [Entry(**{**entry, "cures": [CureEntry(**cure) for cure in entry["cures"]]}) for entry in described]


def read_catalogue(target: Target | None = None) -> list[Entry]:
    """Every built-in fault. Unless torch is loaded already, it is imported in another process."""
    wanted = str(target or Target())
    if sys.modules.get("torch"):
        return as_entries(describe_catalogue(wanted))
    try:
        return as_entries(call_fresh(f"{__name__}:describe_catalogue", [wanted], IMPORT_TIMEOUT, WITHOUT_NPU))
    except NoAnswer as failure:
        raise CatalogueUnavailable(f"The catalogue needs torch, and could not be loaded: {failure}") from failure


def named(entries: Sequence[Entry], names: Iterable[str]) -> list[Entry]:
    by_name = {entry.name: entry for entry in entries}
    for name in names:
        if name not in by_name:
            raise unknown_name("fault", name, by_name)
    return [by_name[name] for name in dict.fromkeys(names)]
