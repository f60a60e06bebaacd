"""Each process writes its events down as they happen, since a worker may be killed at any moment."""

import contextlib
import dataclasses
import json
import os
import threading
from pathlib import Path
from typing import Any

from fxfix.report import Event, Report


class Journal:
    """Lines of JSON, each with a key. A later line replaces an earlier one with its key, as when a count has grown."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._reports: dict[int, tuple[Report, list[tuple[str, dict[str, Any]]]]] = {}  # with the events written
        self._start_file()
        os.register_at_fork(after_in_child=self._start_file)

    def _start_file(self) -> None:
        self._name, self._lock = f"{os.getpid()}-{os.urandom(4).hex()}", threading.Lock()

    def write(self, **entry: Any) -> None:
        with contextlib.suppress(FileNotFoundError):  # this process has outlived the program, and so the report
            with open(Path(self._folder, self._name), "a", encoding="utf-8") as file:
                file.write(json.dumps(entry, default=str) + "\n")

    def observe(self, report: Report) -> None:
        """Write what is new in a report."""
        with self._lock:
            _, written = self._reports.setdefault(id(report), (report, []))
            for event in report.events[len(written) :]:
                key, fields = f"{self._name}-{id(report)}-{len(written)}", dataclasses.asdict(event)
                written.append((key, fields))
                self.write(key=key, event=fields)
            self.write(notes=report.notes, target=report.target)

    def write_changes(self) -> None:
        with self._lock:
            for report, written in self._reports.values():
                for (key, fields), event in zip(written, report.events, strict=False):
                    if (now := dataclasses.asdict(event)) != fields:
                        self.write(key=key, event=now)


@dataclasses.dataclass
class Merged:
    report: Report
    processes: int  # those that used an NPU


def merge(folder: Path) -> Merged:
    events: dict[str, Event] = {}
    notes: dict[str, None] = {}
    targets: dict[str, None] = {}
    processes = 0
    for path in sorted(folder.iterdir(), key=lambda path: int(path.name.partition("-")[0])):
        for line in path.read_text("utf-8").split("\n")[:-1]:  # a process that was killed may leave half a line
            entry = json.loads(line)
            if "event" in entry:
                events[entry["key"]] = Event(**entry["event"])
            notes |= dict.fromkeys(entry.get("notes", ()))
            targets |= dict.fromkeys(filter(None, [entry.get("target")]))
            processes += entry.get("uses_npu", False)
    return Merged(Report(events.values(), notes, ", ".join(targets) or None), processes)
