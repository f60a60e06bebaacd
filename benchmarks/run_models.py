"""Compile 24 architectures with plain torchair and with fxfix, and write docs/models.md.

    python -m benchmarks.run_models            # all of them, and the page
    python -m benchmarks.run_models Swin T5    # print these only

Nothing runs on an NPU: torchair's real converters build each GE graph, and the CPU computes it.
"""

import argparse
import platform
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import transformers

import fxfix
from benchmarks.models import MODELS, build, has_sdpa
from fxfix.errors import first_line
from fxfix.numerics.evaluation import evaluate
from fxfix.simulator import front_end, ge, wheel

PAGE = Path(__file__).parent.parent / "docs" / "models.md"
TARGET = "A2:8.3.RC2"
TRAINED = ("Llama", "Swin", "wav2vec2")
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Setting:
    plain: bool = False
    dynamic: bool = False
    sdpa: bool = False
    training: bool = False


@dataclass(frozen=True)
class Result:
    summary: str
    is_whole: bool = False
    detail: str = ""


INFERENCE = {
    "Plain torchair": Setting(plain=True),
    "fxfix": Setting(),
    "fxfix, dynamic": Setting(dynamic=True),
    "fxfix, SDPA": Setting(sdpa=True),
}
TRAINING = {title: replace(setting, training=True) for title, setting in INFERENCE.items() if not setting.dynamic}
Table = dict[str, dict[str, Result | None]]


def measure(name: str, setting: Setting) -> Result | None:
    """None if the model has no such attention."""
    model, inputs = build(name, eager_attention=not setting.sdpa)
    if setting.sdpa and not has_sdpa(model):
        return None
    model.train(setting.training)
    backend = sys.modules["torchair"].get_npu_backend() if setting.plain else fxfix.backend("torchair", target=TARGET)

    def step(function: torch.nn.Module) -> dict[str, list[torch.Tensor]]:
        torch.manual_seed(1)  # the same dropout both times
        with torch.set_grad_enabled(setting.training):
            return evaluate(function, (), inputs, list(model.parameters()))

    expected = step(model)
    torch._dynamo.reset()
    try:
        with ge.watch() as graphs:
            actual = step(torch.compile(model, backend=backend, dynamic=setting.dynamic))
    except Exception as error:
        return Result("fails", detail=first_line(getattr(error, "inner_exception", error)))
    for kind in ("outputs", "gradients"):
        # A sum of large terms is rounded by a share of them, even where they cancel.
        largest = max([1.0, *(float(x.abs().max()) for x in expected[kind] if torch.is_tensor(x) and x.numel())])
        try:
            torch.testing.assert_close(actual[kind], expected[kind], rtol=TOLERANCE, atol=TOLERANCE * largest)
        except AssertionError as error:
            return Result("wrong", detail=" ".join(str(error).split()))
    events = [] if setting.plain else backend.report.events
    if outside := sorted({event.operator for event in events if event.kind in ("outside", "cpu")}):
        return Result("split", detail=", ".join(outside))
    return Result(f"{len(graphs)} graph{'s' * (len(graphs) != 1)}", is_whole=bool(graphs))


def measure_all(names: list[str], settings: Mapping[str, Setting]) -> Table:
    table: Table = {name: {} for name in names}
    for name in names:
        for title, setting in settings.items():
            result = table[name][title] = measure(name, setting)
            if result:
                print(f"{name}{', training' * setting.training}, {title}: {result.summary} {result.detail}", flush=True)
    return table


def markdown(table: Table) -> str:
    titles = list(next(iter(table.values())))
    columns = [[row[title] for row in table.values() if row[title]] for title in titles]
    rows = [
        ["Model", *titles],
        ["---"] * (1 + len(titles)),
        *([name, *(result.summary if result else "" for result in row.values())] for name, row in table.items()),
        ["**Wholly in the graph**", *(f"**{sum(r.is_whole for r in column)} of {len(column)}**" for column in columns)],
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def page(inference: Table, training: Table) -> str:
    return f"""# Models

Which architectures compile, and give eager's numbers. **Nothing here ran on an NPU**: torchair's real converters built
each GE graph from CPU tensors, and the CPU computed it.

`python -m benchmarks.run_models` writes this page. It ran on an {platform.machine()} CPU with torch \
{torch.__version__.partition("+")[0]}, the torchair of that
release, transformers {transformers.__version__} and the target `{TARGET}`. The models are tiny, with random weights;
`benchmarks/models.py` defines them.

| Entry | Meaning |
|---|---|
| n graphs | No operator left the graph, and the results equal eager's. A training step has a forward and a backward \
graph. Any more come from dynamo's own graph breaks, whose code runs eagerly with any backend. |
| split | The results equal eager's, but some operators ran outside the graph. |
| wrong | A result is off by more than {TOLERANCE} of its own size plus {TOLERANCE} of the largest result (or of 1). |
| fails | Compiling or calling it raised. |

Shapes are static, and attention is written out (`attn_implementation="eager"`), unless the column says otherwise. SDPA
is the default attention of transformers; that column is empty for a model without it.

## Inference

{markdown(inference)}

## A training step

In training mode, with each model's default dropout. The gradient of every parameter is compared.

{markdown(training)}

## Pretrained models

`python examples/transcribe.py [speech.wav]` compiles `openai/whisper-tiny` and `facebook/wav2vec2-base-960h`, and
compares their transcripts with eager's.
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    chosen = parser.parse_args().names
    if unknown := [name for name in chosen if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]!r}; choose from {', '.join(MODELS)}")
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore", fxfix.FallbackWarning)  # the table says as much
    front_end.load(wheel.fetch()).get_npu_backend()
    names = chosen or list(MODELS)
    inference = measure_all(names, INFERENCE)
    training = measure_all([name for name in names if name in TRAINED], TRAINING)
    if not chosen:
        PAGE.write_text(page(inference, training))
    rows = [*inference.values(), *training.values()]
    return int(any(r and not r.is_whole for row in rows for title, r in row.items() if not INFERENCE[title].plain))


if __name__ == "__main__":
    sys.exit(main())
