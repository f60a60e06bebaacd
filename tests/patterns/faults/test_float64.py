import math

import pytest
import torch
from support import run

import fxfix


def rotary(x):
    return x.double().cos().repeat_interleave(2, dim=1).float() * 2


def kinds(result):
    return {(event.kind, event.fault) for event in result.report.events if event.kind != "decomposed"}


def doubles_in(result):
    values = [node.meta.get("val") for graph in result.graphs for node in graph.fx.graph.nodes]
    return [value for value in values if isinstance(value, torch.Tensor) and value.dtype == torch.float64]


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_reported_rotary_frequencies_go_to_the_cpu(dynamic):
    result = run(rotary, [torch.randn(16, 8, requires_grad=True)], dynamic=dynamic, whole=False)
    # On an NPU the gradient of the repeat is an operator of torch_npu's, which the CPU does not have.
    assert kinds(result) - {("outside", None)} == {("cpu", "float64")}
    assert all(event.operator.startswith("npu.") for event in result.report.events if event.kind == "outside")
    assert result.graphs and not doubles_in(result)


def test_without_the_fault_float64_reaches_the_compiler():
    assert doubles_in(run(rotary, [torch.randn(16, 8)], disable=["float64"]))


@pytest.mark.parametrize("compiler", ["torchair", "eager"])
@pytest.mark.parametrize("values", [[1e-3, -0.5], 1e-3])
def test_the_reported_expm1_keeps_every_digit(compiler, values):
    x = torch.tensor(values, dtype=torch.float64)
    assert kinds(run(torch.expm1, [x], compiler=compiler, whole=False, rtol=0, atol=0)) == {("cpu", "float64")}


def test_strict_refuses_float64():
    with pytest.raises(fxfix.StrictError, match="narrow_float64"):
        run(rotary, [torch.randn(4, 8)], strict=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_narrowing_leaves_no_float64_in_the_graph(dynamic):
    def mixed(x):
        steps = torch.arange(x.shape[1], dtype=torch.float64, device=x.device)
        return rotary(x), (x.softmax(1, dtype=torch.float64) * steps).max(1).values.float()

    with torch.no_grad():
        result = run(mixed, [torch.randn(16, 8)], dynamic=dynamic, enable=["narrow_float64"])
    assert len(result.graphs) == 1 and not doubles_in(result)


def test_narrowing_keeps_the_dtype_of_outputs_and_gradients():
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    result = run(lambda x: (x @ x.T).expm1().log1p(), [x], enable=["narrow_float64"], rtol=1e-3, atol=1e-4)
    assert "narrow_float64" in {event.cure for event in result.report.events}


def test_python_floats_are_no_fault():
    def scaled(x, s):
        return x * s + 1 / (s + 2), x > s, x * -math.sqrt(s)

    result = run(scaled, *([torch.randn(2, 3), s] for s in (0.3, 0.4)), dynamic=True)
    assert "float64" not in result.faults
