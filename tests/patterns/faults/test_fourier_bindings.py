"""`stft` and the real FFTs on NPU tensors, which trace to torch_npu's own operators."""

import pytest
import torch
from patterns.faults.test_fourier import ROUNDING, needs_symbolic_real_ffts
from support import run, run_plain

pytestmark = pytest.mark.npu
aten = torch.ops.aten


def signal(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def windowed(x, window):
    return aten.stft.default(x, 16, 5, 11, window, True, None, True)


def test_plain_torchair_refuses_stft():
    with pytest.raises(Exception, match="stft"):
        run_plain(windowed, [signal(2, 90), torch.hann_window(11)])


@pytest.mark.slow
def test_stft_trains_in_the_graph():
    def transforms(batch, one, complex_batch, window):
        return (
            windowed(batch, window),
            aten.stft.default(one, 15, None, None, None, False, None, False),
            aten.stft.default(batch, 16, 20, 9, None, False, False, True),
            aten.stft.default(complex_batch, 11, 4, None, window, False, None, None),
            aten.stft.default(batch, 11, 4, None, window * (1 + 2j), True, None, True),
        )

    run(
        transforms, [signal(2, 90), signal(90), signal(2, 90, dtype=torch.complex64), torch.hann_window(11)], **ROUNDING
    )


@pytest.mark.slow
@needs_symbolic_real_ffts
def test_stft_trains_with_symbolic_sizes():
    run(windowed, [signal(3, 90), torch.hann_window(11)], dynamic=True, **ROUNDING)


def test_the_real_ffts_train_in_the_graph():
    def transforms(x, half):
        forward = [aten._fft_r2c(x, dim, 1, onesided) for dim, onesided in (([1], True), ([0, 1], True), ([1], False))]
        return *forward, aten._fft_c2r(half, [1], 2, 8), aten._fft_c2r(half, [0, 1], 2, 9)

    run(transforms, [signal(3, 7), signal(3, 5, dtype=torch.complex64)], **ROUNDING)
