"""List the known faults, or show one with its operators, scope, evidence and cures."""

import argparse
import dataclasses

from fxfix.errors import OptionError
from fxfix.target import Target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="the fault to show in full")
    parser.add_argument("--target", help="list only the faults of this chip and release, such as A2:8.3.RC2")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--markdown", action="store_true", help="print the whole catalogue as the page docs/faults.md")


def run(arguments: argparse.Namespace) -> int:
    from fxfix.tools import manual
    from fxfix.tools.entries import named, read_catalogue
    from fxfix.tools.explain.signs import SIGNS
    from fxfix.tools.layout import as_json, paragraphs

    target = None if arguments.target is None else Target.parse(arguments.target)
    if arguments.markdown and (target or arguments.name):
        raise OptionError("--markdown prints the whole catalogue, so it takes no NAME or --target.")
    entries = read_catalogue(target)
    signs = [sign for sign in SIGNS if sign.name == arguments.name]
    if signs and not arguments.json and all(entry.name != arguments.name for entry in entries):
        print(paragraphs(*map(manual.outside_catalogue, signs)))
        return 0
    chosen = named(entries, [arguments.name]) if arguments.name else [entry for entry in entries if entry.applies]
    if arguments.json:
        print(as_json({"target": target and str(target), "faults": list(map(dataclasses.asdict, chosen))}))
    elif arguments.markdown:
        print(manual.page(entries))
    else:
        print(manual.in_full(chosen[0], target) if arguments.name else manual.listing(entries, target))
    return 0
