"""The findings of a check, named so that they stay the same when lines move or the project does."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fxfix.errors import OptionError
from fxfix.report import CPU, JSON_FORMAT, OUTSIDE

_LINE = re.compile(r"(?:.*?[\\/])?([^\\/]+?):\d+(?=:|$)")
_NUMBER = re.compile(r"\S*[\\/]\S*|[-+]?\d[\w.+-]*")


@dataclass(frozen=True)
class Baseline:
    file: str
    findings: frozenset[str]


def read_baseline(file: str | os.PathLike[str]) -> Baseline:
    path, advice = Path(file).expanduser(), "Write one with `fxfix check ... --json > FILE`."
    try:
        stored = json.loads(path.read_bytes())
        if stored.get("format") == JSON_FORMAT and "ok" in stored:
            return Baseline(str(path), frozenset(findings_in(stored)))
    except OSError as error:
        raise OptionError(f"Could not read the baseline {path}: {error.strerror}. {advice}") from error
    except ValueError as error:
        raise OptionError(f"The baseline {path} is not JSON: {error}. {advice}") from error
    except (AttributeError, KeyError, TypeError):
        pass  # some other JSON, or the error of a check that did not run
    raise OptionError(f"The baseline {path} is not the report of a check. {advice}")


def findings_in(report: Mapping[str, Any]) -> list[str]:
    """From a report as JSON, of this release or an earlier one."""
    found = [
        f"{event['operator']} runs {'on the CPU' if event['kind'] == CPU else 'outside the graph'}{_at(event)}"
        for event in report["events"]
        if left_the_graph(event["kind"], event["reason"])
    ]
    found += [f"a graph break{_at(entry)}" for entry in report.get("graph_breaks", ())]
    found += [f"work runs eagerly{_at(entry)}" for entry in report.get("eager_work", ()) if entry["is_real"]]
    found += [f"{name} is wrong" for name in report.get("wrong_results", ())]
    if report["failure"] and not report.get("wrong_results") and not report.get("only_strict"):
        found.append(_NUMBER.sub("_", report["failure"]))
    return list(dict.fromkeys(found))


def left_the_graph(kind: str, reason: str) -> bool:
    """Is this the event of a node that left the graph unasked?"""
    return kind in (OUTSIDE, CPU) and not reason.endswith("listed in fallback=")


def _at(entry: Mapping[str, Any]) -> str:
    if not (source := entry["source"]):
        return ""
    line = _LINE.match(source)
    return f" at {line[1]}{source[line.end() :]}" if line else f" at {source}"
