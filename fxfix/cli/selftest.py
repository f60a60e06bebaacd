"""Run each fault's examples and the dtype tables' rows on this machine, plain and cured, against the CPU.

With no NPU it uses the simulator, and says what that cannot show. It exits 1 if a cure fails; a fault that is present
and cured is not a finding. To correct the tables, name the file that --json wrote on a chip in FXFIX_LIMITS.
"""

import argparse
import functools
import sys

from fxfix.errors import OptionError
from fxfix.target import Target

_LONGEST = 86_400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="the faults to try; all if none is named")
    parser.add_argument("--tables", action="store_true", help="try only the tables; then a NAME is such as aten.cat")
    parser.add_argument("--target", help="such as A2:8.3.RC2; by default the detected one, or offline each example's")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="for each run (default: 600)")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    from fxfix.tools.layout import as_json
    from fxfix.tools.selftest.verdicts import selftest

    target = None if arguments.target is None else Target.parse(arguments.target)
    if not 0 < arguments.timeout <= _LONGEST:
        raise OptionError(f"--timeout must be above 0 and at most {_LONGEST} seconds, not {arguments.timeout:g}.")
    say = functools.partial(print, file=sys.stderr)
    outcome = selftest(arguments.names, target, arguments.timeout, say, arguments.tables)
    print(as_json(outcome.to_dict()) if arguments.json else outcome)
    return 1 if outcome.failures else 0
