"""Run an unedited Python program, with fxfix in eager mode and in every torch.compile of NPU tensors.

All that follows the script or the module is the program's own, and so is the exit status. The Python processes that
it starts get fxfix too. A summary goes to standard error at the end.
"""

import argparse
import os
from pathlib import Path

from fxfix.errors import OptionError

_LISTS = {
    "enable": "force on a fault or a cure",
    "disable": "switch off a fault or a cure",
    "fallback": "keep an operator, such as aten.sigmoid, out of the graph",
}
_OPTIONS = ("compiler", "target", "strict", "verify", "max_trials", "max_signatures")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION ...] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.allow_abbrev = False  # or the program's own --s would be called ambiguous
    add = parser.add_argument
    add("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="or a module's name; then its own arguments")
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("--simulate", metavar="TARGET", help="with no chip: simulate this one, such as A2 or A3:8.5.0")
    add("--plain", action="store_true", help="cure nothing: what would the chip do?")
    add("--report", metavar="FILE", type=Path, help="write the whole report, as .json or .html")
    add("--torch-npu", metavar="PATH", help="with --simulate: a torch_npu wheel, or an unpacked one, to use")
    add = parser.add_argument_group("the options of fxfix.backend").add_argument
    add("--target", help="the chip and release to cure for (default: the detected ones)")
    add("--compiler", help="torchair, npugraph_ex, inductor or eager, in place of the one that the program names")
    for name, meaning in _LISTS.items():
        add(f"--{name}", metavar="NAME", action="append", default=[], help=f"{meaning}; repeat it, or use commas")
    add("--strict", action="store_true", default=None, help="raise if a node leaves the graph, or a call the NPU")
    add("--verify", action="store_true", default=None, help="compare each graph with eager, and search for any fault")
    add("--max-trials", metavar="N", type=int, help="how many compiles that search may use")
    add("--max-signatures", metavar="N", type=int, help="how many static compiles one inductor graph may have")


def run(arguments: argparse.Namespace) -> int:
    from fxfix.simulator.wheel import LOCATION_VARIABLE
    from fxfix.tools.run.launch import launch

    given = vars(arguments)
    options = {name: given[name] for name in _OPTIONS if given[name] is not None}
    options |= {name: _split(given[name]) for name in _LISTS if given[name]}
    if arguments.plain and options:
        raise OptionError(f"--plain cures nothing, so it takes no --{next(iter(options)).replace('_', '-')}.")
    if arguments.torch_npu and arguments.simulate is None:
        raise OptionError("--torch-npu is for --simulate. On a chip, the program uses the torch_npu that is installed.")
    program = _program(arguments.program, arguments.is_module)
    if arguments.torch_npu:
        os.environ[LOCATION_VARIABLE] = os.path.abspath(os.path.expanduser(arguments.torch_npu))
    launch(program, arguments.simulate, arguments.plain, arguments.report, options)


def _split(lists: list[str]) -> list[str]:
    return [item.strip() for items in lists for item in items.split(",") if item.strip()]


def _program(words: list[str], is_module: bool) -> list[str]:
    """What follows `python`."""
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise OptionError("Name a script, or -m and a module: fxfix run train.py --lr 3e-4")
    if is_module:
        return ["-m", *words]
    if words[0] == "-":
        return words
    if not os.path.exists(words[0]):
        name = Path(words[0]).name
        advice = " Leave out `python`." if name.startswith("python") else ""
        advice = " Give -m torch.distributed.run in its place." if name == "torchrun" else advice
        raise OptionError(f"There is no script {words[0]}.{advice}")
    return ["--", *words]
