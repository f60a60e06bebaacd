"""Turn the errors in a log into faults and cures."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from fxfix.tools.entries import Entry
from fxfix.tools.explain import logs
from fxfix.tools.explain.signs import MISSING_CONVERTER, SIGNS, USE_FXFIX, Sign
from fxfix.tools.layout import count, labelled
from fxfix.tools.manual import cures_in_brief
from fxfix.vendors.demangle import both_names
from fxfix.vendors.loader import advice_for_symbols

_MAX_SUBJECTS = 20
_EXCERPT = 400


@dataclass
class Explanation:
    fault: str
    why: str
    cure: str
    first_line: int
    excerpt: str
    lines: int = 0
    operators: list[str] = field(default_factory=list)
    symbols: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        where = f"line {self.first_line}" + f", and {count(self.lines - 1, 'more line')}" * (self.lines > 1)
        rows = [
            ("log", self.excerpt),
            ("operator", ", ".join(self.operators)),
            *(("symbol", both_names(symbol)) for symbol in self.symbols),
            ("why", self.why),
            ("cure", self.cure),
            ("rebuild", advice_for_symbols(self.symbols) if self.symbols else None),
        ]
        return f"{self.fault} ({where})\n{labelled(rows)}"


def explain(stream: io.BufferedIOBase, catalogue: Sequence[Entry]) -> list[Explanation]:
    """One explanation for each fault that shows in the log, in the order in which they first appear."""
    own = {sign.name: sign for sign in SIGNS}
    for_fault = {entry.name: own.get(entry.name) or _sign_of(entry) for entry in catalogue}
    by_pattern: dict[str, list[Sign]] = {}
    for sign, patterns in [*((s, s.patterns) for s in SIGNS), *((for_fault[e.name], e.symptoms) for e in catalogue)]:
        for pattern in patterns:
            by_pattern.setdefault(pattern, []).append(sign)
    found: dict[Sign, Explanation] = {}
    last_line: dict[Sign, int] = {}
    seen: set[str] = set()
    for hit in logs.search(stream, [*by_pattern, *(pattern for sign in SIGNS for pattern in sign.in_the_log)]):
        seen.add(hit.pattern)
        groups = hit.match.groupdict()
        operator = (groups.get("operator") or "").replace("::", ".")
        for sign in by_pattern.get(hit.pattern, []):
            if not re.search(sign.on_the_line, hit.match.string):
                continue
            if sign is MISSING_CONVERTER and (entry := _curing(operator, hit.match, catalogue)):
                sign = for_fault[entry.name]
            if sign not in found:
                found[sign] = Explanation(sign.name, sign.why, sign.cure, hit.line_number, _excerpt(hit.match))
            found[sign].lines += last_line.get(sign) != hit.line_number
            last_line[sign] = hit.line_number
            _note(found[sign].operators, operator)
            _note(found[sign].symbols, groups.get("symbol"))
    return [found[sign] for sign in found if not sign.in_the_log or seen.intersection(sign.in_the_log)]


def _sign_of(entry: Entry) -> Sign:
    use = USE_FXFIX.replace("backend()", f'backend(enable=["{entry.name}"])') if entry.opt_in else USE_FXFIX
    return Sign(entry.name, entry.symptoms, entry.reason, f"{use} {cures_in_brief(entry)}")


def _curing(operator: str, match: re.Match[str], catalogue: Sequence[Entry]) -> Entry | None:
    """The fault that owns this refusal: by its own symptom, or else by curing the operator when it is refused."""
    names = {operator, ".".join(operator.split(".")[:2]), f"{operator}.default"}
    owners = [entry for entry in catalogue if names.intersection(entry.operators)]
    message = match.string[match.start() : match.end() + _EXCERPT]
    by_symptom = (entry for entry in owners if any(re.search(symptom, message) for symptom in entry.symptoms))
    # Older torchair words every refusal alike, so a fault's symptom may not be what the log says.
    by_reason = (entry for entry in owners if entry.on_refusal or "no converter" in entry.reason)
    return next(by_symptom, None) or next(by_reason, None)


def _note(subjects: list[str], subject: str | None) -> None:
    if subject and subject not in subjects and len(subjects) < _MAX_SUBJECTS:
        subjects.append(subject)


def _excerpt(match: re.Match[str]) -> str:
    line = match.string.rstrip()
    start = max(0, min(match.start() - _EXCERPT // 2, len(line) - _EXCERPT))
    text = "".join(c if c.isprintable() else " " for c in line[start : start + _EXCERPT]).strip()
    return f"{'...' * (start > 0)}{text}{'...' * (start + _EXCERPT < len(line))}"
