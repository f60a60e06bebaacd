import json

import pytest
import torch
import torch.nn.functional as F

import fxfix
from fxfix.limits import aclnn, refusals
from fxfix.limits.refusals import Tensor


def npu(*shape, dtype=torch.float32, **options):
    return torch.ones(shape, dtype=dtype).npu().requires_grad_(options.get("grad", False))


def istft(n_fft):
    spectrum = torch.randn(n_fft // 2 + 1, 5, dtype=torch.complex64)
    return torch.istft(spectrum.npu(), n_fft, n_fft // 2, window=torch.hann_window(n_fft).npu())


def pool_backward(indices):
    return torch.ops.aten.max_pool2d_with_indices_backward(
        npu(1, 1, 2, 2), npu(1, 1, 4, 4), [2, 2], [2, 2], [0, 0], [1, 1], False, indices
    )


def mask():
    return F.max_pool2d(npu(1, 1, 4, 4), 2, return_indices=True)[1]


# The error's text, a call, a value that is refused, and its neighbour that is not.
LIMITS = [
    ("aclnnUnfoldGrad failed, error code is 561002(.|\n)*TasksOnceMaxPerCore 0 must be greater", istft, 1920, 1024),
    (
        "aclnnIndex (.|\n)*for DT_COMPLEX64",
        lambda t: npu(4, dtype=t)[torch.tensor([1]).npu()],
        torch.cfloat,
        torch.half,
    ),
    ("aclnnExpm1 failed, error code is 161002", lambda t: npu(2, dtype=t).expm1(), torch.double, torch.float),
    ("aclnnRepeatInterleaveIntWithDim", lambda t: npu(2, 2, dtype=t).repeat_interleave(2, 1), torch.double, torch.long),
    ("tensors not implemented for DT_UINT64", lambda t: torch.cat([npu(2, dtype=t)] * 2), torch.uint64, torch.long),
    ("self not implemented for DT_INT32", lambda t: npu(2, 2, dtype=t).max(0), torch.int, torch.long),
    ("self not implemented for DT_INT64", lambda t: npu(2, 2, dtype=t).mm(npu(2, 2, dtype=t)), torch.long, torch.half),
    ("DT_FLOAT8_E4M3FN", lambda t: npu(2, dtype=t).bfloat16(), torch.float8_e4m3fn, torch.half),
    ("larger than 8 dimensions", lambda rank: npu(*[1] * rank).sin(), 9, 8),
    ("larger than 6 dimensions", lambda rank: npu(*[2] * rank) @ npu(*[2] * rank), 7, 6),
    ("aclnnRepeat", lambda last: npu(1, 1, 1, 1, 1).repeat(2, 2, 2, 2, last), 2, 1),
    ("aclnnSort", lambda length: npu(2, length, dtype=torch.bfloat16).sort(), 1, 2),
    ("dilation only support 1", lambda dilation: F.max_pool2d(npu(1, 1, 8, 8), 2, dilation=dilation), 2, 1),
    ("mask of the forward", lambda indices: pool_backward(indices()), lambda: npu(1, 1, 2, 2, dtype=torch.long), mask),
    ("dilations - pads", lambda size: F.conv_transpose1d(npu(1, 1, 4), npu(1, 1, size)), 257, 256),
    ("stride", lambda stride: F.conv3d(npu(1, 1, 2, 2, 70), npu(1, 1, 2, 2, 2), stride=(1, 1, stride)), 64, 63),
    ("padding", lambda padding: F.conv1d(npu(1, 1, 4), npu(1, 1, 2), padding=padding), 256, 255),
    ("Backward", lambda size: F.conv1d(npu(1, 1, 300), npu(1, 1, size, grad=True)).sum().backward(), 256, 255),
    ("at most 50", lambda size: F.interpolate(npu(1, 1, 2, 2, size), (2, 2, 2), mode="trilinear"), 101, 100),
    ("Dim -1", lambda dim: npu(8, grad=True).unfold(dim, 2, 2).sum().backward(), -1, 0),
]


@pytest.mark.npu
@pytest.mark.parametrize("text, call, refused, taken", LIMITS, ids=[row[0][:30] for row in LIMITS])
def test_a_call_beyond_a_limit_fails_through_torch_npus_error(text, call, refused, taken):
    with pytest.raises(RuntimeError, match=text) as error:
        call(refused)
    assert "NPU function error: call aclnn" in str(error.value)
    call(taken)


@pytest.mark.npu
def test_a_kernel_is_checked_after_a_mask_has_been_counted():
    x, mask = npu(3, 2, dtype=torch.cfloat), torch.tensor([True, False, True]).npu()
    with pytest.raises(RuntimeError, match="aclnnIndexPutImpl"):
        x[mask] = npu(2, 2, dtype=torch.cfloat)


@pytest.mark.npu
def test_a_refused_call_writes_nothing():
    x = npu(2, dtype=torch.double)
    with pytest.raises(RuntimeError, match="aclnn"):
        x.expm1_()
    assert x.tolist() == [1, 1]


def unfold_fails(target, size, dim=1, dtype="float32"):
    arguments = (Tensor(dtype, (1, 1, size)), (size, size), dim, size, size // 2, Tensor(dtype, (size, size)))
    return refusals.refusal("aclnnUnfoldGrad", arguments, fxfix.Target(target)) is not None


def test_the_overlap_add_limit_depends_on_the_release():
    sizes = (320, 480, 512, 640, 960, 1024, 1920, 2048, 4096)
    assert [size for size in sizes if unfold_fails("A2:8.3.RC2", size)] == [1920, 2048, 4096]
    assert unfold_fails("A3:8.5.0", 2048) and not unfold_fails("A3:9.0.0-beta.1", 2048)
    for target, firsts in (("A2:8.3.RC2", [185, 153]), ("A2:8.5.0", [89, 73])):
        failing = ([n for n in range(2, 200) if unfold_fails(target, n, 0, dtype)] for dtype in ("float32", "float16"))
        assert [sizes[0] for sizes in failing] == firsts


def test_dtypes_differ_by_family_and_by_tensor():
    assert [f for f in ("310P", "A2", "A3", "A5") if aclnn.takes("aclnnIndex", torch.complex64, f)] == ["A5"]
    assert not aclnn.takes("aclnnConvolution", "bfloat16", "310P") and aclnn.takes("aclnnConvolution", "bfloat16", "A2")
    assert not aclnn.takes("aclnnIndex", "complex64", None)
    assert aclnn.dtypes("aclnnEmbedding", "A2")["indices"] == {"int32", "int64"}
    assert aclnn.source("aclnnIndex") == "ops-nn/index/index/docs/aclnnIndex.md"


def test_what_is_unknown_is_allowed():
    assert aclnn.takes("aclnnOfTomorrow", "float64", "A2") and aclnn.takes("aclnnIndex", "hifloat8", "A2")
    other_form = (Tensor("complex64", (2,)), 0, 0, 0, 0)
    assert refusals.refusal("aclnnIndex", other_form, fxfix.Target("A2")) is None


def test_every_rule_has_its_kernels_parameters():
    assert all(aclnn.parameters(kernel) for kernel in refusals._rules)


def test_operators_and_kernels_lead_to_each_other():
    assert aclnn.kernels_for("aten.index.Tensor") == aclnn.kernels_for("aten::index") == ["aclnnIndex"]
    assert "aten::unfold_backward" in aclnn.operators_for("aclnnUnfoldGrad")
    assert "aclnnReduceSum" in aclnn.kernels_for("aten::sum.dim_IntList")  # through a helper in another file
    assert aclnn.kernels_for("aten.view.default") == []


@pytest.fixture
def corrections(tmp_path):
    def write(kernels):
        (path := tmp_path / "limits.json").write_text(json.dumps({"format": 1, "aclnn": kernels}))
        return path

    yield write
    aclnn.forget_corrections()


@pytest.mark.npu
def test_a_correction_changes_what_the_simulator_refuses(corrections):
    npu(2, dtype=torch.half).expm1()
    aclnn.correct(corrections({"aclnnExpm1": {"A2": {"self": {"takes": ["float64"], "refuses": ["float16"]}}}}))
    assert not aclnn.takes("aclnnExpm1", "float64", "A3")
    npu(2, dtype=torch.double).expm1()
    with pytest.raises(RuntimeError, match="DT_FLOAT16"):
        npu(2, dtype=torch.half).expm1()


def test_corrections_can_come_from_the_environment(corrections, monkeypatch):
    path = corrections({"aclnnIndex": {"A2": {"self": {"takes": ["complex64"]}}}})
    monkeypatch.setenv(aclnn.CORRECTIONS_VARIABLE, str(path))
    aclnn.forget_corrections()
    assert aclnn.takes("aclnnIndex", "complex64", "A2")


@pytest.mark.parametrize(
    "bad, message",
    [
        ({"aclnnAbss": {}}, "Did you mean 'aclnnAbs'"),
        ({"aclnnAbs": {"A9": {}}}, "Unknown family"),
        ({"aclnnAbs": {"A2": {"x": {}}}}, "Unknown parameter of aclnnAbs"),
        ({"aclnnAbs": {"A2": {"self": {"takes": "int8"}}}}, "must be a list"),
        ({"aclnnAbs": {"A2": {"self": {"takes": ["double"]}}}}, "Unknown dtype"),
        ({"aclnnAbs": []}, "expected an object"),
    ],
)
def test_bad_corrections_are_named_and_change_nothing(corrections, bad, message):
    with pytest.raises(fxfix.OptionError, match=f"limits.json.*{message}"):
        aclnn.correct(corrections({"aclnnIndex": {"A2": {"self": {"takes": ["complex64"]}}}, **bad}))
    assert not aclnn.takes("aclnnIndex", "complex64", "A2")
