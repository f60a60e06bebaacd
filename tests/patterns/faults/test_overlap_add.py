import random

import pytest
import torch
from support import run, run_plain
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from fxfix.compilers import fake_kernels
from fxfix.patterns.faults.overlap_add import add_frames

unfold_backward = torch.ops.aten.unfold_backward.default


def random_call(rng, dtype=torch.float64):
    shape = [rng.randint(1, 3) for _ in range(rng.randint(1, 4))]
    dim = rng.randrange(-len(shape), len(shape))
    size = rng.choice([1, 2, 3, 7, 16, 33])
    step = rng.choice([1, 2, 5, size, size + 3, 100])
    shape[dim] = size + rng.choice([0, 1, rng.randint(0, 60)])
    return torch.randn(torch.empty(shape).unfold(dim, size, step).shape).to(dtype), shape, dim, size, step


def faults_on_aclnn(target, shape, dim, size, step, dtype=torch.float32):
    grad = torch.ones(torch.empty(shape).unfold(dim, size, step).shape, dtype=dtype)
    return run(lambda g: unfold_backward(g, shape, dim, size, step), [grad], compiler="eager", target=target).faults


def test_plain_torchair_has_no_overlap_add():
    with pytest.raises(Exception, match="unfold_backward.default ge_converter is not implemented"):
        run_plain(lambda g: unfold_backward(g, [10], 0, 4, 2), [torch.randn(4, 4)])


def test_random_frames_add_up_as_in_eager():
    rng = random.Random(0)
    for _ in range(500):
        grad, *settings = random_call(rng)
        grad.view(-1)[rng.randrange(grad.numel())] = rng.choice([1.0, torch.nan, torch.inf])
        torch.testing.assert_close(add_frames(grad, *settings), unfold_backward(grad, *settings), equal_nan=True)


@pytest.mark.parametrize(("dynamic", "count"), [(False, 12), (True, 2)])
def test_random_frames_convert(dynamic, count):
    rng = random.Random(1)
    calls = [random_call(rng, torch.float32) for _ in range(count)]
    geometry = [call[2:] for call in calls]

    def frames(signals):
        return [x.unfold(*settings) * 2 for x, settings in zip(signals, geometry, strict=True)]

    result = run(frames, [[torch.randn(call[1], requires_grad=True) for call in calls]], dynamic=dynamic)
    assert "unfold_backward_unconverted" in result.faults


def test_empty_and_scalar_tensors():
    def gradients(scalar, no_batch, no_frame):
        return (
            unfold_backward(scalar, [], 0, 1, 1),
            unfold_backward(no_batch, [0, 6], 1, 2, 2),
            unfold_backward(no_frame, [4], 0, 0, 2),
        )

    run(gradients, [torch.randn(1), torch.randn(0, 3, 2), torch.randn(3, 0)])


def test_half_precision_accumulates_in_float32():
    grad = torch.ones(600, 600, dtype=torch.bfloat16)  # in bfloat16, 256 + 1 is 256
    expected = unfold_backward(grad.float(), [1199], 0, 600, 1).bfloat16()
    assert torch.equal(add_frames(grad, [1199], 0, 600, 1), expected)


@pytest.mark.parametrize(("count", "size", "step"), [(2, 4096, 1), (4096, 3, 1), (469, 2048, 1024), (1, 2, 10**6)])
def test_no_temporary_outgrows_the_data(count, size, step):
    largest = 0

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            nonlocal largest
            result = op(*args, **kwargs or {})
            largest = max(largest, result.numel())
            return result

    grad, length = torch.randn(count, size), (count - 1) * step + size
    with Watch():
        add_frames(grad, [length], 0, size, step)
    assert largest <= grad.numel() + length


@pytest.mark.parametrize(
    ("target", "n_fft", "is_cured"),
    [
        ("A2:8.3.RC2", 1024, False),
        ("A2:8.3.RC2", 1920, True),
        ("A3:8.5.0", 4096, True),
        ("A2", 2048, True),
        ("A2:8.2.RC1", 1920, False),
        ("A2:9.0.0", 1024, False),
        ("A2:9.0.0", 1920, False),
    ],
)
def test_eager_istft_is_cured_only_where_it_fails(target, n_fft, is_cured):
    inputs = [torch.randn(2, n_fft // 2 + 1, 5, dtype=torch.complex64), torch.hann_window(n_fft)]
    result = run(lambda x, w: torch.istft(x, n_fft, n_fft // 2, window=w), inputs, compiler="eager", target=target)
    assert result.faults == ({"unfold_backward_size"} if is_cured else set())


@pytest.mark.parametrize(
    ("target", "dtype", "dim", "first_to_fail"),
    [
        ("A2:8.3.RC2", torch.float32, 1, 1521),
        ("A2:8.3.RC2", torch.float16, 1, 1217),
        ("A2:8.3.RC2", torch.float32, 0, 185),
        ("A2:8.3.RC2", torch.bfloat16, 0, 153),
        ("A2:8.5.0", torch.float32, 0, 89),
        ("A2:8.5.0", torch.float16, 0, 73),
    ],
)
def test_the_longest_frame_of_each_tiling(target, dtype, dim, first_to_fail):
    shape = [2, 2]
    shape[dim] = first_to_fail + 1
    assert faults_on_aclnn(target, shape, dim, first_to_fail, 1, dtype) == {"unfold_backward_size"}
    assert not faults_on_aclnn(target, shape, dim, first_to_fail - 2, 1, dtype)


@pytest.mark.parametrize(
    ("target", "shape", "dim", "size", "step", "fault"),
    [
        ("A2:8.3.RC2", [4000], 0, 1520, 1520, None),
        ("A2:8.3.RC2", [4000], 0, 4, 1521, "unfold_backward_size"),
        ("A2:8.3.RC2", [2, 4000], -1, 1920, 960, "unfold_backward_size"),
        ("A2:8.3.RC2", [9, 2, 2], -3, 4, 2, "unfold_backward_early_axis"),
        ("A2:9.0.0-beta.1", [4000], 0, 1920, 960, None),
        ("A2:9.0.0-beta.1", [99, 2], 0, 89, 2, "unfold_backward_early_axis"),
        ("A2:9.0.0", [9, 2, 2], 0, 4, 2, None),
        ("A2:9.0.0", [2, 9], -1, 4, 2, "unfold_backward_negative_axis"),
        ("A2:8.2.RC1", [2, 9], -1, 4, 2, None),
    ],
)
def test_axes_steps_and_releases(target, shape, dim, size, step, fault):
    assert faults_on_aclnn(target, shape, dim, size, step) == {fault} - {None}


def test_the_fake_kernel_matches_the_real_one_without_decomposing(monkeypatch):
    fake_kernels.install()
    monkeypatch.setitem(torch._decomp.decomposition_table, unfold_backward, lambda *args: pytest.fail("decomposed"))
    rng = random.Random(2)
    envelope = (torch.randn(1, 5, 8), [3, 24], 1, 8, 4)
    for grad, *settings in [envelope, (torch.randn(1), [], 0, 1, 1), *(random_call(rng) for _ in range(20))]:
        real = unfold_backward(grad, *settings)
        with FakeTensorMode() as mode:
            fake = unfold_backward(mode.from_tensor(grad), *settings)
        assert (fake.shape, fake.stride(), fake.dtype, fake.device) == (
            real.shape,
            real.stride(),
            real.dtype,
            real.device,
        )


def test_the_fake_kernel_refuses_bad_arguments():
    fake_kernels.install()
    with FakeTensorMode():
        with pytest.raises(ValueError, match="step is 0"):
            unfold_backward(torch.empty(4, 4), [10], 0, 4, 0)
        with pytest.raises(IndexError, match="out of range"):
            unfold_backward(torch.empty(4, 4), [10], 1, 4, 2)
