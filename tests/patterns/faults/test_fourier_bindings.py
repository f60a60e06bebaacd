"""torch_npu's operators, by their schemas alone. Their results are compared with PyTorch's own derivatives."""

import pytest
import torch
from patterns.faults.test_fourier import ROUNDING, needs_symbolic_real_ffts
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule

import fxfix
from fxfix.passes.ladder import Ladder
from fxfix.passes.protocol import Compiler
from fxfix.patterns.fault import GE
from fxfix.patterns.selection import Selection

aten = torch.ops.aten
SCHEMAS = [
    "stft_backward(Tensor grad_output, Tensor self, int n_fft, int? hop_length=None, int? win_length=None,"
    " Tensor? window=None, bool normalized=False, bool? onesided=None, bool? return_complex=None) -> Tensor",
    "fft_r2c_backward(Tensor grad, int[] dim, int normalization, bool onesided, int last_dim_size) -> Tensor",
    "fft_c2r_backward(Tensor grad, int[] dim, int normalization) -> Tensor",
]


def gradient(function, x, grad):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x), x, grad)[0]


@pytest.fixture(scope="module")
def npu():
    """Like torch_npu, this gives them no fake kernels."""
    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        for schema in SCHEMAS:
            library.define(schema)
        yield torch.ops.npu


def compiled(function, *inputs, dynamic=False):
    backend = fxfix.backend(target="A2", strict=True)
    return torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)(*inputs)


STFT_CALLS = [
    ((2, 90), torch.float32, (16, 5, 11, torch.hann_window(11), True, None, True)),
    ((90,), torch.float32, (15, None, None, None, False, None, False)),
    ((2, 90), torch.float32, (16, 20, 9, None, False, False, True)),
    ((2, 90), torch.complex64, (16, 4, None, torch.hann_window(16), False, None, None)),
    ((2, 90), torch.float32, (16, 4, None, torch.hann_window(16) * (1 + 2j), True, None, True)),
]


@pytest.mark.parametrize(("shape", "dtype", "settings"), STFT_CALLS)
def test_stft_backward(npu, shape, dtype, settings):
    x = torch.randn(shape, dtype=dtype)
    grad = torch.randn_like(aten.stft.default(x, *settings))
    actual = compiled(lambda grad, x: npu.stft_backward(grad, x, *settings), grad, x)
    torch.testing.assert_close(actual, gradient(lambda x: aten.stft.default(x, *settings), x, grad), **ROUNDING)


@needs_symbolic_real_ffts
def test_stft_backward_with_symbolic_sizes(npu):
    x, window = torch.randn(3, 90), torch.hann_window(16)
    grad = torch.randn(3, 9, 15, dtype=torch.complex64)
    actual = compiled(
        lambda g, x, w: npu.stft_backward(g, x, 16, 5, 16, w, False, True, True), grad, x, window, dynamic=True
    )
    expected = gradient(lambda x: aten.stft.default(x, 16, 5, 16, window, False, True, True), x, grad)
    torch.testing.assert_close(actual, expected, **ROUNDING)


@pytest.mark.parametrize(("dim", "length", "onesided"), [([1], 8, True), ([0, 1], 7, True), ([1], 6, False)])
def test_derivatives_of_the_real_ffts(npu, dim, length, onesided):
    x = torch.randn(3, length)
    grad, half = torch.randn_like(aten._fft_r2c(x, dim, 1, onesided)), aten._fft_r2c(x, dim, 0, True)

    def derivatives(grad, x):
        return npu.fft_r2c_backward(grad, dim, 1, onesided, length), npu.fft_c2r_backward(x, dim, 2)

    expected = (
        gradient(lambda x: aten._fft_r2c(x, dim, 1, onesided), x, grad),
        gradient(lambda half: aten._fft_c2r(half, dim, 2, length), half, x),
    )
    torch.testing.assert_close(compiled(derivatives, grad, x), expected, **ROUNDING)


@pytest.mark.parametrize(("shape", "dtype", "settings"), STFT_CALLS)
def test_stft_as_one_node(shape, dtype, settings):
    """Built by hand, since on the CPU AOTAutograd takes `stft` apart."""
    inputs, graph = [torch.randn(shape, dtype=dtype), settings[3]], Graph()
    x, window = graph.placeholder("x"), graph.placeholder("window")
    stft = graph.call_function(
        aten.stft.default, (x, *settings[:3], None if inputs[1] is None else window, *settings[4:])
    )
    graph.output((stft,))
    gm = GraphModule({}, graph)
    expected = gm(*inputs)
    with FakeTensorMode() as mode:
        for node, value in zip((x, window, stft), (*inputs, *expected), strict=True):
            node.meta["val"] = None if value is None else mode.from_tensor(value)
    events = Ladder(gm, Compiler(frozenset({GE})), fxfix.Target("A2"), Selection()).climb(ask=False)
    gm.recompile()
    assert [event.cure for event in events] == ["transform_frames"]
    torch.testing.assert_close(gm(*inputs), expected, **ROUNDING)
