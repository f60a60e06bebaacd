"""Run PyTorch's OpInfo database through torchair's real front end, plain and under fxfix, and write docs/coverage.md.

    python -m benchmarks.coverage
    python -m benchmarks.coverage --match 'scatter|index' --samples 10 --backward   # prints, and leaves the page alone

Nothing runs on an NPU: the converters build the GE graph, and the ATen graph behind it is computed on the CPU.
"""

import argparse
import collections
import json
import logging
import multiprocessing
import os
import random
import re
import signal
import sys
import textwrap
import warnings
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode

import fxfix
from fxfix.errors import first_line
from fxfix.numerics.evaluation import evaluate
from fxfix.simulator import front_end, ge, wheel

PAGE = Path(__file__).parent.parent / "docs" / "coverage.md"
START, END = "<!-- measured -->", "<!-- /measured -->"
TARGET, TOLERANCE, SECONDS_PER_SAMPLE = "A2:8.3.RC2", 1e-4, 300
REFERENCE, PLAIN, FXFIX = "aot_eager", "torchair", "fxfix"
OPERATORS = {
    f"{info.name}.{info.variant_test_name}".rstrip("."): info
    for info in op_db
    if torch.float32 in info.supported_dtypes("cpu") and not info.has_nondeterministic_output
}


class NoRandomNumbers(TorchDispatchMode):
    """Watches each call, because OpInfo wraps random operators so that they restore the generator."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in op.tags else None
        result = op(*args, **kwargs or {})
        if before is not None and not torch.equal(before, torch.get_rng_state()):
            raise ValueError(f"{op} draws random numbers")
        return result


def samples_of(name, options):
    """The samples that the seed picks, by their number in the database."""
    info = OPERATORS[name]
    torch.manual_seed(options.seed)
    gradients = options.backward and info.supports_autograd
    every = list(info.sample_inputs("cpu", torch.float32, requires_grad=gradients, set_seed=False))
    picked = random.Random(f"{options.seed} {name}").sample(range(len(every)), min(options.samples, len(every)))
    return {number: every[number] for number in sorted(picked)}


def run_sample(name, sample, compiler, options):
    """Raise unless the results are eager's. Returns whatever kept the call from being one GE graph."""
    op, args = OPERATORS[name].op, (sample.input, *sample.args)

    def function(*args, **kwargs):
        return op(*args, **kwargs)

    if compiler == REFERENCE:
        backend = REFERENCE
        with NoRandomNumbers():
            evaluate(function, args, sample.kwargs)
    elif compiler == PLAIN:
        backend = sys.modules["torchair"].get_npu_backend()
    else:
        backend = fxfix.backend("torchair", target=TARGET)
    expected = evaluate(function, args, sample.kwargs)
    torch._dynamo.reset()
    with ge.watch() as graphs:
        compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=options.dynamic)
        actual = evaluate(compiled, args, sample.kwargs)
    torch.testing.assert_close(actual, expected, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)
    events = backend.report.events if compiler == FXFIX else []
    outside = [event.operator for event in events if event.kind in ("outside", "cpu")]
    return outside or ["several graphs"] * (len(graphs) > 1 + bool(expected["gradients"]))


def measure(name, compiler, numbers, options):
    """One row of results: the samples that ran right, the error of each that did not, and what left the graph."""
    signal.alarm(SECONDS_PER_SAMPLE)  # ends this worker, which counts as a crash
    row = {"right": [], "errors": {}, "outside": []}
    samples = samples_of(name, options)
    warnings.simplefilter("ignore")  # here, because making samples can reset the filters
    for number, sample in samples.items():
        if numbers is None or number in numbers:
            signal.alarm(SECONDS_PER_SAMPLE)
            try:
                row["outside"] = sorted({*row["outside"], *run_sample(name, sample, compiler, options)})
                row["right"].append(number)
            except Exception as error:
                row["errors"][number] = first_line(getattr(error, "inner_exception", error))
                if compiler == PLAIN:
                    break
    signal.alarm(0)
    return row


class Sweep:
    """Measures in a worker process, so that a crash costs one operator, and keeps each row so that it can resume."""

    def __init__(self, options):
        self.options, self.worker = options, None
        self.settings = [torch.__version__, options.seed, options.samples, options.backward, options.dynamic]
        lines = options.results.read_text().splitlines() if options.results and options.results.exists() else []
        rows = (row for row in map(json.loads, lines) if row["settings"] == self.settings)
        self.kept = {(row["name"], row["compiler"]): row for row in rows}

    def row(self, name, compiler, numbers=None):
        kept, redo = self.kept.get((name, compiler)), self.options.redo
        if kept and (compiler != FXFIX or redo is None or (redo == "failures" and is_whole(kept))):
            return kept
        self.worker = self.worker or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        try:
            row = self.worker.submit(measure, name, compiler, numbers, self.options).result()
        except BrokenProcessPool:
            self.worker, row = None, {"right": [], "errors": {"any": "it crashed or timed out"}, "outside": []}
        row |= {"name": name, "compiler": compiler, "settings": self.settings}
        if self.options.results:
            with self.options.results.open("a") as file:
                print(json.dumps(row), file=file)
        return row

    def run(self, names):
        """For each compiler, a row for each operator that has a sample which aot_eager gets right."""
        rows = {compiler: {} for compiler in self.options.compilers}
        for name in names:
            if numbers := self.row(name, REFERENCE)["right"]:
                for compiler in rows:
                    row = rows[compiler][name] = self.row(name, compiler, numbers)
                    if compiler == FXFIX and not is_whole(row):
                        print(f"{name}: {row['errors'] or ', '.join(row['outside'])}", file=sys.stderr, flush=True)
        return rows


def is_right(row):
    return not row["errors"]


def is_whole(row):
    return is_right(row) and not row["outside"]


def table(rows):
    lines = ["| | Operators | Run right | Wholly in one GE graph |", "|---|---|---|---|"]
    for compiler, found in rows.items():
        counts = (sum(map(test, found.values())) for test in (is_right, is_whole))
        shares = " | ".join(f"{count} ({count / len(found):.1%})" for count in counts)
        lines.append(f"| {'plain torchair' if compiler == PLAIN else compiler} | {len(found)} | {shares} |")
    return "\n".join(lines)


def section(rows, options):
    """The measured part of the page."""
    found, leaving = rows[FXFIX], collections.defaultdict(list)
    for name, row in found.items():
        if is_right(row) and row["outside"]:
            leaving[", ".join(f"`{op.removesuffix('.default')}`" for op in row["outside"])].append(f"`{name}`")
    wrong = [f"- `{name}`: {next(iter(row['errors'].values()))}" for name, row in found.items() if not is_right(row)]
    count = sum(len(row["right"]) + len(row["errors"]) for row in found.values())
    setting = (
        f"**Traced on a CPU; nothing ran on an NPU.** torch {torch.__version__.partition('+')[0]} with the torchair of "
        f"the same release, target `{TARGET}`, {count} samples in all."
    )
    return "\n\n".join(
        [
            table(rows),
            textwrap.fill(setting, 120),
            f"```sh\npython -m benchmarks.coverage --seed {options.seed} --samples {options.samples}\n```",
            "## What does not run right",
            "\n".join(wrong) or "Nothing, on these samples.",
            "## What leaves the graph",
            "| Runs outside | In these OpInfo entries |\n|---|---|\n"
            + "\n".join(f"| {ops} | {', '.join(names)} |" for ops, names in sorted(leaving.items())),
        ]
    )


def write_page(text):
    head, start, rest = PAGE.read_text().partition(START)
    _, end, tail = rest.partition(END)
    if not (start and end):
        sys.exit(f"{PAGE} has lost its markers, {START} and {END}.")
    PAGE.write_text(f"{head}{START}\n{text}\n{END}{tail}")


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="picks the samples and their values")
    parser.add_argument("--samples", type=positive, default=3, help="at most this many for each operator")
    parser.add_argument("--match", default="", help="only operators whose name has this regular expression")
    parser.add_argument("--slice", type=positive, help="only this many operators, picked by the seed")
    parser.add_argument("--compilers", nargs="+", choices=[PLAIN, FXFIX], default=[PLAIN, FXFIX])
    parser.add_argument("--backward", action="store_true", help="compare gradients too")
    parser.add_argument("--dynamic", action="store_true", help="trace with symbolic sizes")
    parser.add_argument("--results", type=Path, help="keep the rows in this file of JSON lines, and resume from it")
    parser.add_argument("--redo", choices=["failures", "all"], help="measure these kept rows of fxfix again")
    options = parser.parse_args()
    names = [name for name in OPERATORS if re.search(options.match, name)]
    if options.slice:
        names = sorted(random.Random(options.seed).sample(names, min(options.slice, len(names))))

    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    wheel.fetch(say=lambda message: print(message, file=sys.stderr))
    front_end.load(wheel.find()).get_npu_backend()
    rows = Sweep(options).run(names)
    if not any(rows.values()):
        parser.error("no operator that aot_eager gets right was selected")
    print(table(rows))
    if len(names) == len(OPERATORS) and len(rows) == 2 and not (options.backward or options.dynamic):
        write_page(section(rows, options))


if __name__ == "__main__":
    main()
