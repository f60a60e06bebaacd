"""The speed and memory figures. With no argument it measures them all, and writes them into docs/figures.md.

    python -m benchmarks.speed [cures | compile | calls | istft | scaling]

Nothing runs on an NPU: torchair's real converters build each GE graph, and the CPU computes the ATen graph behind it.
"""

import gc
import multiprocessing
import platform
import re
import statistics
import sys
import time
import tracemalloc
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

import fxfix
from benchmarks.cure_cases import CASES, TIMED
from fxfix.simulator import front_end, ge, wheel

PAGE = Path(__file__).parent.parent / "docs" / "figures.md"
TARGET = "A2:8.3.RC2"
LIMITS = dict(zip(TIMED, (0.6, 0.6, 20), strict=True))


def load_front_end():
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")
    return front_end.load(wheel.fetch(say=say))


def say(message):
    print(message, file=sys.stderr, flush=True)


def table(head, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows))


def median_ratio(ours, theirs, rounds, calls=1):
    """The two take turns, so that a drift in the machine's speed meets both. Also returns our median, in seconds."""
    samples = {ours: [], theirs: []}
    for number in range(rounds + 1):
        for function in (ours, theirs)[:: 1 if number % 2 else -1]:
            start = time.process_time()
            for _ in range(calls):
                function()
            samples[function].append((time.process_time() - start) / calls)
    pairs = list(zip(samples[ours], samples[theirs], strict=True))[1:]  # the first round warms up
    return statistics.median(a / b for a, b in pairs), statistics.median(a for a, _ in pairs)


class PeakMemory(torch.fx.Interpreter):
    """The most bytes that a graph's tensors hold at once, its inputs and constants included."""

    def __init__(self, gm):
        super().__init__(gm)
        self.peak, self._held = 0, {}

    def call_function(self, target, args, kwargs):
        return (torch.reshape if target is torch.ops.aten.view.default else target)(*args, **kwargs)

    def run_node(self, node):
        result = super().run_node(node)
        for tensor in (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            self._held[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        self._held = {storage: size for storage, size in self._held.items() if not storage.expired()}
        self.peak = max(self.peak, sum(self._held.values()))
        return result


def size_of(values):
    return sum(leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))


def ge_count(graphs):
    return sum(op.type not in ("Data", "Const", "NetOutput") for graph in graphs for op in graph.ge)


def handed_to_ge(function, inputs):
    """The GE graphs of one call."""
    torch._dynamo.reset()
    with ge.watch() as graphs:
        torch.compile(function, backend=fxfix.backend(target=TARGET), dynamic=False)(*inputs)
    return graphs


def in_order(graph, inputs):
    """A graph takes its inputs in the order in which they were first used."""
    unused = list(inputs)
    wanted = (example.shape for example in graph.example_inputs)
    return [unused.pop(next(i for i, x in enumerate(unused) if x.shape == shape)) for shape in wanted]


def cures():
    timed, others = [], []
    for name, (function, shapes) in CASES.items():
        say(name)
        inputs = [torch.randn(shape) for shape in shapes]
        (graph,) = handed_to_ge(function, inputs)
        arguments, memory = in_order(graph, inputs), PeakMemory(graph.fx)
        results = memory.run(*arguments)
        peak = f"{memory.peak / 2**20:.1f} MiB, {memory.peak / size_of([inputs, results]):.1f} times"
        row = [name, "×".join(map(str, shapes[0])), ge_count([graph]), peak]
        if name in TIMED:
            ratio, _ = median_ratio(lambda: graph.fx(*arguments), lambda: function(*inputs), 201)  # noqa: B023
            timed.append([*row, f"**{ratio:.2f}**", LIMITS[name]])
        else:
            others.append(row)
    head = ["Cure", "First input", "GE operators", "Peak memory, against inputs and outputs"]
    return f"{table([*head, 'Time, against the native kernel', 'Aim'], timed)}\n\n{table(head, others)}"


def compile_once(model, inputs, backend):
    torch._dynamo.reset()
    with ge.watch() as graphs:
        compiled = torch.compile(model, backend=backend, dynamic=False)
        compiled(**inputs)
    return compiled, graphs


def clean_model(name):
    from benchmarks.models import build

    model, inputs = build(name)
    return model.eval(), inputs


def graph_peak(graphs):
    peaks = []
    for graph in graphs:
        memory = PeakMemory(graph.fx)
        memory.run(*(torch.zeros(example.shape, dtype=example.dtype) for example in graph.example_inputs))
        peaks.append(memory.peak)
    return f"{max(peaks) / 2**20:.1f} MiB"


def compile_times():
    torchair, rows = load_front_end(), []
    for name in ("T5", "BERT", "ResNet"):
        say(f"compiling {name}")
        model, inputs = clean_model(name)
        ratio, seconds = median_ratio(
            lambda: compile_once(model, inputs, fxfix.backend(target=TARGET)),  # noqa: B023
            lambda: compile_once(model, inputs, torchair.get_npu_backend()),  # noqa: B023
            7,
        )
        _, graphs = compile_once(model, inputs, fxfix.backend(target=TARGET))
        rows.append([name, ge_count(graphs), graph_peak(graphs), f"{seconds:.2f} s", f"**{ratio:.2f}**", 1.2])
    return table(["Model", "GE operators", "Peak memory", "Compile", "Against plain torchair", "Aim"], rows)


def long_function(blocks):
    """Each block is 100 nodes, with one pool to cure, one operator to replace and one to keep outside."""

    def function(x):
        for block in range(blocks):
            for _ in range(46):
                x = x.sin() * 0.9
            x = (x + F.avg_pool1d(x, 100).mean(-1, keepdim=True)).roll(1 + block % 50, -1).sigmoid() + 1
        return x

    return function


def measure_long(blocks, traces_memory):
    """In a process of its own, so that no earlier compile has filled a cache."""
    load_front_end()
    for count in (1, blocks):  # the first pays for the imports
        torch._dynamo.reset()
        gc.collect()
        if traces_memory and count == blocks:
            tracemalloc.start()
        backend, start = fxfix.backend(target=TARGET, fallback=["aten.sigmoid"]), time.process_time()
        _, graphs = compile_once(long_function(count), {"x": torch.randn(2, 3, 200)}, backend)
    if traces_memory:
        return tracemalloc.get_traced_memory()[1] / 2**20
    return time.process_time() - start, ge_count(graphs), len(graphs)


def apart(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def scaling():
    rows, measures = [], []
    for blocks in (20, 200):
        say(f"compiling {blocks * 100} nodes")
        samples = [apart(measure_long, blocks, False) for _ in range(3)]
        seconds, operators, pieces = map(statistics.median, zip(*samples, strict=True))
        heap = apart(measure_long, blocks, True)
        measures.append((seconds, heap))
        rows.append([f"{blocks * 100:,}", pieces, f"{operators:,}", f"{seconds:.0f} s", f"{heap:.0f} MiB"])
    rows.append(
        ["Ratio (aim: 12)", "", "", *(f"**{large / small:.1f}**" for small, large in zip(*measures, strict=True))]
    )
    return table(["Nodes", "GE graphs", "GE operators", "Compile", "Peak of Python's heap"], rows)


def measure_round_trip(through_fxfix, dynamic):
    if through_fxfix:
        load_front_end()

    def round_trip(x, window):
        return torch.istft(torch.stft(x, 2048, 1024, window=window, return_complex=True), 2048, 1024, window=window)

    backend = fxfix.backend(target=TARGET) if through_fxfix else "aot_eager"
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))  # pays for the imports
    inputs, start = (torch.randn(2, 48_000, requires_grad=True), torch.hann_window(2048)), time.process_time()
    with torch.enable_grad():
        torch.compile(round_trip, backend=backend, dynamic=dynamic)(*inputs).sum().backward()
    return time.process_time() - start


def round_trips():
    rows = []
    for dynamic in (False, True):
        say(f"compiling stft and istft, dynamic={dynamic}")
        ours, plain = (apart(measure_round_trip, through_fxfix, dynamic) for through_fxfix in (True, False))
        rows.append(
            ["dynamic" if dynamic else "static", f"{ours:.1f} s", f"{plain:.0f} s", f"**{ours / plain:.3f}**", 0.1]
        )
    return table(["Shapes", "fxfix and torchair", "Plain `aot_eager`", "Ratio", "Aim"], rows)


def calls():
    torchair, rows = load_front_end(), []
    model, inputs = clean_model("BERT")
    graphs = compile_once(model, inputs, fxfix.backend(target=TARGET))[1]
    for compiler, alone in (("torchair", torchair.get_npu_backend()), ("inductor", "inductor"), ("eager", "aot_eager")):
        say(f"calling through {compiler}")
        functions = []
        for backend in (fxfix.backend(compiler, target=TARGET), alone):
            # Dynamo keeps its entries by code object, and two in one list would slow the second's look-up.
            functions.append(
                torch.compile(eval("lambda: model(**inputs)", {"model": model, "inputs": inputs}), backend=backend)
            )
        ratio, seconds = median_ratio(*functions, rounds=301, calls=10)
        counts = [ge_count(graphs), graph_peak(graphs)] if compiler == "torchair" else ["none", "as the compiler's"]
        rows.append([compiler, *counts, f"{seconds * 1e6:.0f} µs", f"**{ratio:.3f}**", 1.02])
    return table(["Compiler", "GE operators", "Peak memory", "One call", "Against the compiler alone", "Aim"], rows)


def machine():
    processor = (
        re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) if sys.platform == "linux" else None
    )
    return (
        f"Measured with torch {torch.__version__} on one core of: {processor[1] if processor else platform.machine()}."
    )


SECTIONS = {
    "cures": cures,
    "compile": compile_times,
    "calls": calls,
    "istft": round_trips,
    "scaling": scaling,
    "machine": machine,
}


def main(names):
    if unknown := set(names) - SECTIONS.keys():
        sys.exit(f"Unknown section {unknown.pop()!r}. Choose from: {', '.join(SECTIONS)}.")
    load_front_end()
    page = PAGE.read_text(encoding="utf-8")
    for name in names or SECTIONS:
        print(text := SECTIONS[name](), end="\n\n", flush=True)
        before, start, rest = page.partition(f"<!-- {name} -->\n")
        page = before + start + text + rest[rest.index("\n<!-- end -->") :]
    if not names:
        PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
