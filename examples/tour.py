"""What the notebooks share: the choice between an NPU and the simulator, and pictures of graphs."""

import importlib.metadata
import importlib.util
import re
import subprocess
import sys
import tempfile
import warnings

import matplotlib.pyplot as plt
import networkx as nx
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fxfix
from fxfix import cli
from fxfix.numerics import assert_same
from fxfix.simulator import wheel

ORDINARY, FAULTY, NEW, OUTSIDE = "#e8e8e8", "#f6b0a8", "#b5e0b5", "#ffdf91"
_AFTERWORD = re.compile(r"\n(?:\n|Traceback| *Hint:)")
_errors = []
warnings.filterwarnings("ignore", "On the interactive interface|IProgress not found|TypedStorage is deprecated")
warnings.formatwarning = lambda message, category, *where: f"{category.__name__}: {message}\n"


def has_npu():
    return bool(importlib.util.find_spec("torch_npu")) and hasattr(torch, "npu") and torch.npu.is_available()


def use_npu(target):
    """This machine's NPU, or else a simulated one."""
    if has_npu():
        print("Running on this machine's NPU.")
    else:
        print(f"No NPU here, so an {fxfix.simulate(target).target} is simulated. torch_npu and torchair are real.")


def start_inductor():
    """The device, and with no NPU a record of what the generator does."""
    if has_npu():
        print("Running on this machine's NPU.")
        return "npu", None
    if not any(importlib.metadata.distributions(name="triton-ascend")):
        folder = wheel.cache_folder() / f"triton-ascend-{sys.implementation.cache_tag}"
        if not folder.is_dir():
            print("Installing triton-ascend into fxfix's cache, once, for its interpreter.")
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
            subprocess.run([*pip, "triton-ascend==3.2.0", "pybind11", "pyyaml"], check=True)
        sys.path.insert(0, str(folder))
    from fxfix.simulator.inductor import generator  # only now: inductor looks for triton as it loads

    bench = generator.install(wheel.fetch(say=print))
    print(f"No NPU here. The CPU runs the kernels of torch_npu {wheel.torch_version()}'s real generator.")
    return "cpu", bench


def attempt(function, *args):
    """Call a function that is expected to fail, and show how. `explain` then reads the whole error."""
    torch._dynamo.reset()
    try:
        function(*args)
    except Exception as error:
        _errors.append(f"{type(error).__name__}: {error}")
        cause = getattr(error, "inner_exception", error)
        print(f"{type(cause).__name__}: {_AFTERWORD.split(str(cause).strip())[0]}")
    else:
        print("It did not fail here.")
    torch._dynamo.reset()


def explain(log=None):
    """What `fxfix explain` prints for a log, or else for the last error."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        print(log or "".join(_errors[-1:]), file=file, flush=True)
        cli.main(["explain", file.name])


def agree(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu())
    print(f"Equal to eager. Largest difference: {(actual.cpu() - expected.cpu()).abs().max():.1e}")


def judge(function, eager, *args, device="npu"):
    """Judge a function on the device against eager on the CPU, as `fxfix check` does."""
    args = [arg.cpu() for arg in args]
    verdict = assert_same(function, eager, args, device=device)
    allowed = f", where rounding allows {verdict.allowance:.1e}" if verdict.difference else ""
    print(f"Equal to eager on the CPU. Largest difference: {verdict.difference:.1e}{allowed}")


def traced(function, *args, mode="fake"):
    gm = make_fx(function, tracing_mode=mode, _allow_non_fake_inputs=True)(*args)
    gm.graph.eliminate_dead_code()
    gm.recompile()
    return gm


def draw(before, after, faulty=(), outside=(), mended=(), label=None):
    """Two FX graphs side by side. `faulty`, `outside` and `mended` name operators; nodes that fxfix made are green."""
    old = {_name(node) for node in before.graph.nodes}
    layouts = [_layout(gm) for gm in (before, after)]
    depth = max(len({y for _, y in places.values()}) for _, places in layouts)
    widths = [max(2, 1 + 2 * max(x for x, _ in places.values())) for _, places in layouts]
    figure, panels = plt.subplots(1, 2, figsize=(1.75 * sum(widths), 0.62 * depth + 0.5), width_ratios=widths, dpi=80)
    for panel, title, width, (graph, places) in zip(panels, ("Before", "After"), widths, layouts, strict=True):
        boxes = {}
        for node, place in places.items():
            if isinstance(node, tuple):
                continue
            colour = NEW if _name(node) not in old or _name(node) in mended else ORDINARY
            if title == "Before" and _name(node) in faulty:
                colour = FAULTY
            elif title == "After" and _name(node) in outside:
                colour = OUTSIDE
            text = (label and label(node, title)) or f"{_name(node)}\n{_shape(node)}".strip()
            style = dict(boxstyle="round", facecolor=colour, edgecolor="#777")
            boxes[node] = panel.text(*place, text, ha="center", va="center", size=9, bbox=style).get_bbox_patch()
        for source, user in graph.edges:
            arrow = dict(arrowstyle="->" if user in boxes else "-", color="#777", shrinkA=0, shrinkB=0)
            arrow |= dict(patchA=boxes.get(source), patchB=boxes.get(user))
            panel.annotate("", places[user], places[source], arrowprops=arrow, zorder=4)
        panel.set(title=title, xlim=(-width / 2, width / 2), ylim=(0.5 - depth, 0.5))
        panel.axis("off")
    figure.tight_layout()
    plt.show()


def _layout(gm):
    """Each node as late as it can be, so that it stands just above its readers."""
    shown = [node for node in gm.graph.nodes if not isinstance(node.meta.get("val"), torch.SymInt)]
    graph = nx.DiGraph((source, node) for node in shown for source in node.all_input_nodes if source in shown)
    heights = {node: height for height, row in enumerate(nx.topological_generations(graph.reverse())) for node in row}
    for source, user in list(graph.edges):  # a long edge gets a place of its own in each row that it crosses
        graph.remove_edge(source, user)
        nx.add_path(graph, [source, *((source, h) for h in range(heights[source] - 1, heights[user], -1)), user])
    rows = list(nx.topological_generations(graph.reverse()))
    places = {}
    for height, row in enumerate(rows):
        row.sort(key=lambda node: sum(places[user][0] for user in graph[node]) / max(1, len(graph[node])))
        places |= {node: (i - (len(row) - 1) / 2, height + 1 - len(rows)) for i, node in enumerate(row)}
    return graph, places


def _name(node):
    kinds = {"placeholder": "input", "get_attr": "table", "output": "output"}
    return kinds.get(node.op) or getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def _shape(node):
    value = node.meta.get("val")
    return str(list(value.shape)) if isinstance(value, torch.Tensor) else ""
