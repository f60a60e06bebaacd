"""The errors that `fxfix explain` knows without torch. The catalogue's `symptoms` are added to them."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Sign:
    """A pattern may have a group named `operator` or `symbol`, for what the error is about."""

    name: str  # the fault's, where the catalogue has one
    patterns: Sequence[str]
    why: str
    cure: str
    on_the_line: str = ""  # a pattern that the same line must hold too
    in_the_log: Sequence[str] = ()  # patterns, one of which some line must hold


USE_FXFIX = "Compile with torch.compile(model, backend=fxfix.backend())."
_FAILURE = r"(?i)fail|error|unsupported|not (support|implement)|invalid|can ?not|must |should |失败|不支持|错误|报错"
_VENDOR = r"libcust_|/vendors/|op_proto|op_tiling|platform_ascendc|dlopen"
_ISOLATE = (
    "Run `fxfix doctor` to find the broken operator package, and rebuild it. Until then, fxfix.backend() finds the "
    "operator and runs it outside the graph. Do not add a reshape: it only hides the error."
)
_NO_INFERENCE = "usually because a custom operator's library did not load, so that it has no shape inference"
_SHADOWED = "an old shape inference shadows the new one"
_NOT_FROM_PYTORCH = (
    "No torchair converter emits this GE operator, so look for a converter of your own or a GE graph built by hand. "
    "`fxfix doctor` shows which package wins each operator type; keep toolkit and operator package at one version."
)
_OPERATOR = r"(?:torch\.ops\.)?(?P<operator>\w+(?:(?:\.|::)\w+){0,2})"

MISSING_CONVERTER = Sign(
    "missing_converter",
    [
        rf"(?<![\w.]){_OPERATOR} ge_converter is (?:not|only|redundant)",
        rf"(?<![\w.]){_OPERATOR} have some unprocessed parameters",
        rf"Ascend op converter is not implemented of: {_OPERATOR}",
        rf"Failed to auto-generated? converter for {_OPERATOR}",
        rf"Failed to converter {_OPERATOR} to AscendIR",
        rf"Unsupported torch op {_OPERATOR}",
    ],
    "torchair has no converter for this operator, or none for these arguments",
    f"{USE_FXFIX} It replaces the operator with ones that convert, or else runs it outside the graph.",
)

SIGNS = (
    Sign(
        "avg_pool_stride",
        [r"AvgPoolV2\w* stride value \d+ is out of", r"Build graph failed, op type: ?AvgPoolV2"],
        "AvgPoolV2 takes strides up to 63",
        f"{USE_FXFIX} It sums each window and divides by its true count, or lifts the pool to avg_pool3d.",
    ),
    Sign(
        "frozen_launch",
        [r"grid\(\d+(?:, \d+)*\)", r"triton_unk_\w+\.run\([^()]*, \d+, stream="],
        "a kernel is launched with a literal size, although the graph has symbolic sizes. If that size should "
        "vary, as under torch_npu 2.6.0's inductor, then every other input shape gives wrong results, with no error",
        'Compile with backend=fxfix.backend("inductor"), which repairs the launch or compiles once for each shape.',
        in_the_log=[r"\bs\d+ = arg", r"\bs0 ?\* ?s1\b", r"_strided\w*\(\([^()]*\bs\d+\b", r"dynamic=True"],
    ),
    Sign(
        "netoutput_rank",
        [r"The dim size of Ascend GE graph NetOutput"],
        f"GE gave an output another rank than PyTorch did, {_NO_INFERENCE}",
        _ISOLATE,
    ),
    Sign(
        "netoutput_size",
        [r"The dim of Ascend GE graph NetOutput"],
        "GE gave an output other sizes than PyTorch did: a custom operator's shape inference is missing, shadowed, "
        "or disagrees with its fake kernel",
        _ISOLATE,
    ),
    Sign(
        "netoutput_dtype",
        [r"net output of Ascend output:.* is not equal to FX graph NetOutput"],
        "GE gave an output another dtype than PyTorch did: a custom operator's dtype inference is missing, shadowed, "
        "or disagrees with its fake kernel",
        _ISOLATE,
    ),
    Sign(
        "netoutput_count",
        [r"The number of Ascend GE graph NetOutput"],
        "GE's graph has another number of outputs than PyTorch's: a custom operator's converter or prototype "
        "disagrees with its fake kernel",
        _ISOLATE,
    ),
    Sign(
        "unloadable_vendor_library",
        [
            r"undefined symbol: ?(?P<symbol>\w+)",
            r"libcust_op(?:sproto|master).*(?:cannot open shared object|invalid ELF|file too short|wrong ELF class)",
        ],
        "a custom operator library did not load, so its operators have no shape inference. GE only warns, and goes on",
        _ISOLATE,
        on_the_line=_VENDOR,
    ),
    Sign(
        "unregistered_operator",
        [r"No AscendIR (?P<operator>\w+) was found to be registered"],
        "GE has no prototype for this operator type: its package is not installed, is skipped, or did not load",
        _ISOLATE,
    ),
    Sign(
        "unfold_backward_size",
        [r"aclnnUnfoldGrad failed(?!, error code is (?!561002))", r"TasksOnceMaxPerCore \d+ must be greater than 0"],
        "aclnnUnfoldGrad cannot tile a long frame, as in torch.istft with n_fft above 1520 on CANN 8.3 and 8.5",
        'Compile with backend=fxfix.backend(), or fxfix.backend("eager") to stay in eager mode: unfold_backward '
        "becomes an overlap-add. Or upgrade to CANN 9.0.0.",
    ),
    Sign(
        "relu6_grad_broadcast",
        [r"Relu6Grad(?![A-Za-z])"],
        f"{_SHADOWED}, and refuses a scalar gradient or a cross broadcast",
        f"Give both operands one shape and dtype, as fxfix.backend() does for hardtanh_backward. {_NOT_FROM_PYTORCH}",
        on_the_line=_FAILURE,
    ),
    Sign(
        "instance_norm",
        [r"INTrainingReduceV2", r"_native_batch_norm_legit\.no_stats ge_converter is not"],
        "before A5, torchair's converter for instance norm raises, and INTrainingReduceV2 cannot be tiled. "
        f"In that operator, too, {_SHADOWED}",
        f"{USE_FXFIX} It computes the statistics from two means, and needs no INTrainingReduceV2.",
        on_the_line=_FAILURE,
    ),
    *(
        Sign(
            "shadowed_shape_inference",
            [rf"{name}(?![A-Za-z])"],
            f"in {name}, {_SHADOWED}",
            f"fxfix has nothing to rewrite, as no PyTorch graph reaches it. {_NOT_FROM_PYTORCH}",
            on_the_line=_FAILURE,
        )
        for name in ("L2Normalize", "NormalizeBBox", "RaggedBinCount")
    ),
    MISSING_CONVERTER,
)
