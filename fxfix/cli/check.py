"""Show what plain torchair would refuse in a model, and what fxfix does about it. No NPU is needed.

The model is compiled by torchair's real converters and compared with eager. On first use the torch_npu wheel that
matches torch is downloaded, and its Python files are unpacked into the user's cache.
"""

import argparse
from pathlib import Path

from fxfix.errors import Error
from fxfix.tools.check.process import Request, run_request

_LISTS = {
    "enable": "force on a fault or a cure",
    "disable": "switch off a fault or a cure",
    "fallback": "keep an operator, such as aten.sigmoid, out of the graph",
}
_OPTIONS = ("compiler", "target", "strict", "verify", "max_trials", "max_signatures")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="FILE.py:FUNCTION", help="it returns (model, args[, kwargs]); or give a torch.export archive")
    add("--target", help="such as A2 or A3:8.5.0 (default: this machine's, or else any)")
    add("--dynamic", action="store_true", help="compile with dynamic shapes")
    add("--backward", action="store_true", help="check the backward graph and the gradients too")
    add("--json", action="store_true", help="print the report as JSON")
    add("--html", metavar="FILE", type=Path, help="also write the report as HTML")
    add("--torch-npu", metavar="PATH", help="a torch_npu wheel, or an unpacked one, in place of the download")
    add("--compiler", help="torchair (the default), inductor or eager")
    for name, meaning in _LISTS.items():
        add(f"--{name}", metavar="NAME", action="append", default=[], help=f"{meaning}; repeat it, or use commas")
    add("--strict", action="store_true", help="fail if any node leaves the graph")
    add("--verify", action="store_true", help="search for the node behind any failure or wrong number")
    add("--max-trials", metavar="N", type=int, help="how many compiles that search may use")
    add("--max-signatures", metavar="N", type=int, help="how many static compiles one inductor graph may have")


def run(arguments: argparse.Namespace) -> int:
    given = vars(arguments)
    options = {name: given[name] for name in _OPTIONS if given[name] is not None}
    options |= {name: [item.strip() for items in given[name] for item in items.split(",")] for name in _LISTS}
    request = Request(arguments.dynamic, arguments.backward, arguments.torch_npu, None, arguments.model, options)
    report = run_request(request)
    print(report.to_json() if arguments.json else report)
    if arguments.html:
        try:
            arguments.html.write_text(f'<!doctype html><meta charset="utf-8">{report.to_html()}', encoding="utf-8")
        except OSError as error:
            raise Error(f"Could not write {arguments.html}: {error.strerror}.") from error
    return 0 if report.ok else 1
