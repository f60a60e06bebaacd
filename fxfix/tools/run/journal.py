"""Each process writes its events down as they happen, since a worker may be killed at any moment."""

import collections
import contextlib
import dataclasses
import json
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fxfix.report import Event, Report


@dataclasses.dataclass
class _Written:
    """How much of one report is in the journal."""

    report: Report
    events: list[tuple[str, Event]] = dataclasses.field(default_factory=list)  # each under its key
    notes: int = 0
    target: str | None = None


class Journal:
    """Lines of JSON. A later event replaces an earlier one with its key, as when its count has grown."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._written: dict[int, _Written] = {}
        self._start_file()
        os.register_at_fork(after_in_child=self._start_file)

    def _start_file(self) -> None:
        self._name, self._lock = f"{os.getpid()}-{os.urandom(4).hex()}", threading.Lock()

    def write(self, **entry: Any) -> None:
        with contextlib.suppress(FileNotFoundError):  # this process has outlived the program, and so the report
            with open(Path(self._folder, self._name), "a", encoding="utf-8") as file:
                file.write(json.dumps(entry, default=str) + "\n")

    def observe(self, report: Report) -> None:
        """Write what is new in a report. Counts wait for `write_counts`: this may run for every eager call."""
        with self._lock:
            written = self._written.get(id(report)) or self._written.setdefault(id(report), _Written(report))
            for event in report.events[len(written.events) :]:
                key = f"{self._name}-{id(report)}-{len(written.events)}"
                written.events.append((key, event))
                self.write(key=key, event=dataclasses.asdict(event))
            if (written.notes, written.target) != (len(report.notes), report.target):
                written.notes, written.target = len(report.notes), report.target
                self.write(notes=report.notes, target=report.target)

    def write_counts(self) -> None:
        with self._lock:
            for written in self._written.values():
                for (key, before), now in zip(written.events, written.report.events, strict=False):
                    if now.count > before.count and dataclasses.replace(before, count=now.count) == now:
                        self.write(key=key, event=dataclasses.asdict(now))


@dataclasses.dataclass
class Merged:
    report: Report
    processes: int  # those that used an NPU


def merge(folder: Path) -> Merged:
    events: dict[str, dict[str, Any]] = {}
    notes: dict[str, None] = {}
    targets: dict[str, None] = {}
    processes = 0
    for path in sorted(folder.iterdir(), key=lambda path: int(path.name.partition("-")[0])):
        for line in path.read_text("utf-8").split("\n")[:-1]:  # a process that was killed may leave half a line
            entry = json.loads(line)
            if "event" in entry:
                events[entry["key"]] = entry["event"]
            notes |= dict.fromkeys(entry.get("notes", ()))
            targets |= dict.fromkeys(filter(None, [entry.get("target")]))
            processes += entry.get("uses_npu", False)
    return Merged(Report(_summed(events.values()), notes, ", ".join(targets) or None), processes)


def _summed(events: Iterable[dict[str, Any]]) -> Iterator[Event]:
    """Eight ranks that meet one fault make one event."""
    counts = collections.Counter[str]()
    for fields in events:
        counts[json.dumps({**fields, "count": None})] += fields["count"]
    return (Event(**{**json.loads(fields), "count": count}) for fields, count in counts.items())
