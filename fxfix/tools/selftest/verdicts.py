"""Try each fault's examples on this machine, plain and cured, and say what that shows."""

import dataclasses
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fxfix.errors import CompilerUnavailable, first_line
from fxfix.simulator import wheel
from fxfix.target import Target
from fxfix.tools.entries import Entry, named, read_catalogue
from fxfix.tools.layout import columns, count, paragraphs
from fxfix.tools.machine import Machine, has_torch_npu, inspect_machine
from fxfix.tools.processes import WITHOUT_NPU, NoAnswer, call_forked, call_fresh

PRESENT, MODELLED, ABSENT, UNSEEN = "present", "modelled", "absent", "cannot be seen offline"
_OFFLINE_NOTES = (
    "Offline: nothing ran on an NPU. torchair's real converters built each GE graph, and the CPU computed the result, "
    "so the timings say nothing about a chip.",
    f"'{PRESENT}' means that a real converter refused the example. '{MODELLED}' means that only fxfix's own model of "
    f"the chip showed the fault, which confirms nothing. '{UNSEEN}' means that it shows only on a chip.",
)


@dataclass(frozen=True)
class Run:
    outcome: str  # right, wrong, error, crash, timeout, or not run
    detail: str = ""
    route: str | None = None
    modelled: bool = False  # it was the offline stand-in that failed it
    applied: bool = False  # fxfix met the fault
    first_call_seconds: float | None = None  # with the compile
    call_seconds: float | None = None

    @property
    def failed(self) -> bool:
        return self.outcome not in ("right", "not run")


@dataclass(frozen=True)
class Result:
    fault: str
    example: int
    target: str
    expected: bool  # the catalogue says that the fault applies to this target
    presence: str
    plain: Run
    cured: Run

    @property
    def verdict(self) -> str:
        if self.cured.failed:
            return self.cured.outcome.upper()
        return "right" if self.cured.applied or self.plain.failed else "not needed"


@dataclass(frozen=True)
class Bench:
    """Where the trials run. With a front end they are offline, and with no target each example has its own."""

    target: Target | None
    device: str
    front_end: str | None
    timeout: float
    forks: bool = False

    def run(self, entry: Entry, number: int) -> Result:
        target = str(self.target or entry.example_targets[number])
        plain, cured = (self._run(entry.name, number, cured, target) for cured in (False, True))
        if plain.failed:
            presence = MODELLED if plain.modelled else PRESENT
        else:  # offline, only a converter that is seen to be mended shows absence
            is_mended = plain.outcome == "right" and not cured.applied and not cured.failed
            presence = UNSEEN if self.front_end and not is_mended else ABSENT
        return Result(entry.name, number + 1, target, entry.applies, presence, plain, cured)

    def _run(self, name: str, number: int, cured: bool, target: str) -> Run:
        arguments = [name, number, cured, target, self.device, self.front_end]
        try:
            if self.forks:
                from fxfix.tools.selftest.example_run import run_example

                return Run(**call_forked(run_example, arguments, self.timeout))
            return Run(**call_fresh("fxfix.tools.selftest.example_run:run_example", arguments, self.timeout))
        except NoAnswer as failure:
            # An example's own error is caught in the trial. This one came before it, and proves no fault.
            if failure.outcome == "error":
                raise CompilerUnavailable(f"The trial of {name} could not be set up: {failure}") from failure
            return Run(failure.outcome, str(failure))


@dataclass(frozen=True)
class Selftest:
    chip: str | None  # None offline
    results: list[Result]
    notes: list[str]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.cured.failed]

    def to_dict(self) -> dict[str, Any]:
        results = [{**dataclasses.asdict(result), "verdict": result.verdict} for result in self.results]
        return {"offline": self.chip is None, "chip": self.chip, "notes": self.notes, "results": results}

    def __str__(self) -> str:
        head = ("fault", "example", "target", "route", "fault is", "cure is", "plain", "cured")
        details = [
            f"{result.fault} {result.example}, {label}: {run.detail}"
            for result in self.results
            for label, run in (("plain", result.plain), ("cured", result.cured))
            if run.detail and run.outcome != "not run"
        ]
        states = [result.presence for result in self.results]
        seen = ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states)) or "none"
        cures = f"{count(len(self.failures), 'cure')} failed" if self.failures else "No cure failed"
        return paragraphs(
            columns([head, *map(_row, self.results)]),
            "\n".join(details),
            "\n".join(self.notes),
            f"{count(len(states), 'example')}: {seen}. {cures}.",
        )


def _row(result: Result) -> tuple[str, ...]:
    surprise = ", unexpectedly" * (result.presence == PRESENT and not result.expected)
    timings = (f"{r.call_seconds * 1e3:.2f} ms" if r.call_seconds else "-" for r in (result.plain, result.cured))
    where = (result.target, result.cured.route or result.plain.route or "-")
    return (result.fault, str(result.example), *where, result.presence + surprise, result.verdict, *timings)


def selftest(names: Sequence[str], target: Target | None, timeout: float, say: Callable[[str], None]) -> Selftest:
    machine = inspect_machine() if has_torch_npu() else Machine(None, None)
    notes = [f"torch_npu is installed but does not load: {machine.import_failure}"] * bool(machine.import_failure)
    if machine.chip:
        target = target or machine.target
        bench = Bench(target, "npu", None, timeout)
        notes.append(f"Run on {machine.chip}, and compared with eager on the CPU.")
    else:
        bench = _offline_bench(target, timeout, say)
        notes += _OFFLINE_NOTES
    catalogue = read_catalogue(target)
    entries = named(catalogue, names) if names else catalogue
    # A chip can show that a fault's scope is too narrow. Offline, there is nothing to learn outside it.
    if not machine.chip and (others := [entry.name for entry in entries if not entry.applies]):
        notes.append(f"Not tried, as they do not apply to {target}: {', '.join(others)}.")
        entries = [entry for entry in entries if entry.applies]
    work = [(entry, number) for entry in entries for number in range(len(entry.example_targets))]
    results = []
    for done, (entry, number) in enumerate(work, 1):
        results.append(result := bench.run(entry, number))
        say(f"[{done}/{len(work)}] {entry.name} {result.example}: {result.presence}; cure: {result.verdict}")
    return Selftest(machine.chip, results, notes)


def _offline_bench(target: Target | None, timeout: float, say: Callable[[str], None]) -> Bench:
    os.environ.update(WITHOUT_NPU)
    try:
        from fxfix.tools.selftest import example_run
    except (ImportError, OSError) as error:
        raise CompilerUnavailable(f"The selftest needs torch: {first_line(error)}. Run `fxfix doctor`.") from error
    front_end = wheel.find(say=say)
    if front_end is None:
        raise CompilerUnavailable(
            "There is no NPU here, and the offline front end is not unpacked yet. The selftest downloads nothing: run "
            f"`fxfix check` once on any model, or set {wheel.LOCATION_VARIABLE} to a torch_npu wheel or its folder."
        )
    say(f"No NPU here, so the selftest runs offline, with the torchair in {front_end}")
    example_run.prepare_offline(str(front_end))
    return Bench(target, "cpu", str(front_end), timeout, forks=sys.platform == "linux")
