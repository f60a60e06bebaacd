"""Check this machine: versions, the faults that apply, and the custom operator packages.

Vendor libraries are read, never loaded. It works with no NPU, and where `import torch` fails. It exits 1 on a finding.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    from fxfix.tools.doctor.checkup import Checkup
    from fxfix.tools.layout import as_json
    from fxfix.tools.machine import inspect_machine

    checkup = Checkup(inspect_machine())
    print(as_json(checkup.to_dict()) if arguments.json else checkup)
    return 1 if checkup.findings else 0
