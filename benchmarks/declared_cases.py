"""Calibrate the simulator's GE on the cases that torchair's converters declare, which the vendor runs on chips.

    python benchmarks/declared_cases.py [--target A2] [--only REGEX] [--results FILE]

Each case goes through plain torchair on the simulated NPU. A PyTorch operator is compared with the CPU, and one of
torch_npu's with its own eager call. A case that is refused or differs is either the simulator's mistake or the
converter's, so each is printed. With --results, a run that was stopped carries on.
"""

import argparse
import collections
import importlib
import json
import math
import re
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import fxfix
from fxfix.errors import first_line
from fxfix.simulator import ge

MOST_ELEMENTS = 2_000_000
TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2}


def declared_cases():
    """By name: the operator, and the vendor's description of its arguments."""
    converters = importlib.import_module("torchair._ge_concrete_graph.fx2ge_converter")
    for package in ("aten", "prims", "custom")[: 3 if hasattr(torch, "npu") else 2]:
        package = importlib.import_module(f"torchair._ge_concrete_graph.ge_converter.{package}")
        for path in sorted(Path(package.__file__).parent.glob("*.py")):
            if "declare_supported(" in path.read_text("utf-8"):
                importlib.import_module(f"{package.__name__}.{path.stem}")
    return {
        f"{op} {number}": (op, case)
        for op, converter in sorted(converters._declare_supported_converters().items(), key=lambda item: str(item[0]))
        if isinstance(op, torch._ops.OpOverload)
        for number, case in enumerate(converter.supported_cases)
    }


def is_described_tensor(value):
    return hasattr(value, "value_range")


def shape_of(described):
    return tree_leaves(described.dims)


def made(described):
    if not is_described_tensor(described):
        return described
    if described.value is not None:
        return torch.tensor(described.value, dtype=described.dtype)
    shape, dtype = shape_of(described), described.dtype
    if dtype.is_floating_point or dtype.is_complex:
        bounds = described.value_range
        return (torch.empty(shape).uniform_(*bounds) if bounds else torch.randn(shape)).to(dtype)
    low, high = map(int, described.value_range or (0, 2))
    return torch.randint(low, max(high, low + 1), shape).to(dtype)


def call(function, args, kwargs, device):
    """The results and the arguments afterwards, on the CPU."""
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), (args, kwargs))
    kwargs = {name: device if name == "device" else value for name, value in kwargs.items()}
    torch.manual_seed(0)
    with torch.device(device):
        results = function(*args, **kwargs)
    return [leaf.cpu() for leaf in tree_leaves((results, args)) if isinstance(leaf, torch.Tensor)]


def outcome_of(op, case, device):
    """One word, and the detail."""
    described = list(filter(is_described_tensor, tree_leaves((case.args, case.kwargs))))
    if sum(math.prod(shape_of(each)) for each in described) > MOST_ELEMENTS:
        return "skipped", "too large"
    torch.manual_seed(0)
    try:
        args, kwargs = tree_map(made, (case.args, case.kwargs))
        expected = call(op, args, kwargs, "cpu" if op.namespace in ("aten", "prims") else device)
    except Exception as error:
        return "skipped", f"eager gives no answer: {first_line(error)}"
    torch._dynamo.reset()
    backend = importlib.import_module("torchair").get_npu_backend()
    compiled = torch.compile(lambda *args, **kwargs: op(*args, **kwargs), backend=backend, fullgraph=True)
    with ge.watch(compare=True, cpu_random=True) as graphs:
        try:
            actual = call(compiled, args, kwargs, device)
        except ge.Refused as error:
            return "refused", first_line(error)
        except torch._dynamo.exc.TorchDynamoException as error:
            return "skipped", f"it does not convert: {first_line(getattr(error, 'inner_exception', error))}"
    if note := next((graph.note for graph in graphs if graph.note), None):
        return "not modelled", note
    parting = next((str(graph.parting) for graph in graphs if graph.parting), None)
    for got, wanted in zip(actual, expected, strict=True):
        tolerance = max(TOLERANCES.get(each.dtype, 1e-4) for each in [wanted, *described])
        scale = (
            max(1, wanted.abs().nan_to_num(0, 0, 0).max().item())
            if wanted.is_floating_point() and wanted.numel()
            else 1
        )
        try:
            torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
        except AssertionError as error:
            return "differs", parting or first_line(error)
    return ("false alarm", parting) if parting else ("agrees", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="A2")
    parser.add_argument("--only", default="", help="a regular expression for the operators")
    parser.add_argument("--results", type=Path, help="a JSON file to keep the outcomes in")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    fxfix.simulate(options.target)
    importlib.import_module("torchair").get_npu_backend()
    outcomes = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    for name, (op, case) in declared_cases().items():
        if name not in outcomes and re.search(options.only, name):
            outcomes[name] = outcome_of(op, case, "npu")
            if options.results:
                options.results.write_text(json.dumps(outcomes, indent=0))
    for name, (word, detail) in outcomes.items():
        if word not in ("agrees", "skipped"):
            print(f"{word}: {name}: {detail}")
    print(", ".join(f"{count} {word}" for word, count in collections.Counter(w for w, _ in outcomes.values()).items()))


if __name__ == "__main__":
    main()
