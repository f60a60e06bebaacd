"""The errors that `fxfix explain` knows without torch. `diagnosis` adds one for each fault of the catalogue."""

from collections.abc import Sequence
from dataclasses import dataclass

from fxfix.tools.entries import packet_of


@dataclass(frozen=True, eq=False)
class Sign:
    """A pattern may have a group named `operator`, `kernel` or `symbol`, for what the error is about."""

    name: str  # the fault's, where the catalogue has one
    patterns: Sequence[str]
    why: str
    cure: str
    on_the_line: str = ""  # a pattern that the same line must hold too
    in_the_log: Sequence[str] = ()  # patterns, one of which some line must hold
    routes: Sequence[str] = ()  # where fxfix cures it, which decides the line that `cure` follows
    operators: Sequence[str] = ()
    on_refusal: bool = False
    opt_in: bool = False
    is_ours: bool = True

    def advice(self, route: str | None = None) -> str:
        """The line that cures it, on the route where it was met if that is known, and then how."""
        options = f'enable=["{self.name}"]' * self.opt_in
        command = f"`fxfix run{f' --enable {self.name}' * self.opt_in} SCRIPT`"
        ways = {
            "aclnn": f"call fxfix.enable({options}) before the failing line",
            "ge": f"compile with torch.compile(model, backend=fxfix.backend({options}))",
            "inductor": f'compile with backend=fxfix.backend("inductor"{f", {options}" * self.opt_in})',
        }
        routes = [route] if route and self.routes else self.routes[:2]
        lines = ", or ".join(ways[each] for each in routes)
        return f"{lines[0].upper()}{lines[1:]}, or use {command}. {self.cure}".strip() if lines else self.cure

    def few_operators(self) -> list[str]:
        """Its operators, for a log that names none, if they are few enough to say something."""
        packets = list(dict.fromkeys(map(packet_of, self.operators)))
        packets = [packet for packet in packets if "._" not in packet] or packets
        return packets if len(packets) <= 3 and "*" not in packets else []


_FAILURE = r"(?i)fail|error|unsupported|not (support|implement)|invalid|can ?not|must |should |失败|不支持|错误|报错"
_VENDOR = r"libcust_|/vendors/|op_proto|op_tiling|platform_ascendc|dlopen"
_ISOLATE = (
    "Run `fxfix doctor` to find the broken operator package, and rebuild it. Until then, fxfix.backend() finds the "
    "operator and runs it outside the graph. Do not add a reshape: it only hides the error."
)
_NO_INFERENCE = "a converter is mistaken, or a custom operator's library did not load and it has no shape inference"
_SHADOWED = "an old shape inference shadows the new one"
_NOT_FROM_PYTORCH = (
    "No torchair converter emits this GE operator, so look for a converter of your own or a GE graph built by hand. "
    "`fxfix doctor` shows which package wins each operator type; keep toolkit and operator package at one version."
)
_NET_OUTPUT = (
    "fxfix.backend() cures the converters' known mistakes, and otherwise finds the operator and runs it outside the "
    "graph. Do not add a reshape or a cast: it only hides the error. If the model has custom operators, run `fxfix "
    "doctor` to find a broken package."
)

# These have no pattern: `refusals` reads them, and they stand wherever no one fault fits better.
MISSING_CONVERTER = Sign(
    "missing_converter",
    [],
    "torchair has no converter for this operator, or none for these arguments",
    "fxfix replaces the operator with ones that convert, or else runs it outside the graph.",
    routes=["ge"],
)
UNREGISTERED = Sign(
    "unregistered_operator",
    [],
    "this operator has no converter, and GE has no prototype of its name from which to make one. If a custom operator "
    "package should bring one, that package is not installed, is skipped, or did not load",
    "fxfix runs the operator outside the graph. `fxfix doctor` finds a broken package.",
    routes=["ge"],
)
BUILD_FAILED = Sign(
    "graph_build_failed",
    [],
    "GE would not build this operator with the dtypes, shapes or attributes that torchair gave it",
    "fxfix rewrites the calls that are known to lead to this. For any other, verify=True finds the node and moves it.",
    routes=["ge"],
)
NO_KERNEL_FOR_DTYPE = Sign(
    "missing_dtype",
    [],
    "the chip's kernel does not take this dtype",
    "The call is computed in other dtypes where that is exact, and else on the CPU.",
    routes=["aclnn"],
)
TOO_MANY_AXES = Sign(
    "rank",
    [],
    "kernels take tensors of up to 8 axes, and the eager matmul up to 6",
    "Axes that move together are merged for the call.",
    routes=["aclnn", "ge"],
)

CPU_FALLBACK = Sign(
    "cpu_fallback",
    [r"The operator '(?P<operator>[\w:.]+)' is not currently supported on the NPU backend"],
    "torch_npu has no kernel for this operator, and copies its tensors to the CPU and back. That is slow, but right",
    "The call stays on the NPU if it can be written in other operators exactly, and without waste.",
    routes=["aclnn"],
)
NOT_OURS = (
    Sign(
        "out_of_memory",
        [
            r"NPU out of memory",
            r"Memory_Allocation_Failure",
            r"\bEL0004\b",
            r"(?:error code is|[Ee]rror code:?|ret(?:Code)? ?=|result ?=|ErrCode=) ?207001\b",
        ],
        "not ours: the NPU ran out of memory, which no rewriting by fxfix cures",
        "`npu-smi info` shows what else holds the chip's memory, and torch.npu.memory_summary() what this process "
        "holds. Use a smaller batch or checkpointing. If far more is reserved than allocated, set "
        "PYTORCH_NPU_ALLOC_CONF=expandable_segments:True.",
        is_ours=False,
    ),
    Sign(
        "hccl",
        [
            r"HCCL function error",
            r"HCCL error in",
            r"HCCL OP RETRY FAILED|HCCS LINK ERROR",
            r"\bEI00\d\d\b|\bEJ000\d\b",
            r"ERR02200 DIST",
            r"\[ERROR\] HCCL\(",
            r"HCCL watchdog thread terminated",
            r"current working operator name is (?P<kernel>Hccl\w+)",
        ],
        "not ours: HCCL, which carries tensors between chips, failed. Often one rank died, or never made the call",
        "Find the earliest error of any rank, in its output and in CANN's logs under ~/ascend/log. Then check that "
        "all ranks make the same calls, the network (hccn_tool), and HCCL_CONNECT_TIMEOUT and HCCL_EXEC_TIMEOUT.",
        is_ours=False,
    ),
)

SIGNS = (
    Sign(
        "avg_pool_stride",
        [r"AvgPoolV2\w* stride value \d+ is out of", r"Build graph failed, op type: ?AvgPoolV2"],
        "AvgPoolV2 takes strides up to 63",
        "fxfix sums each window and divides by its true count, or lifts the pool to avg_pool3d.",
        routes=["ge"],
    ),
    Sign(
        "frozen_launch",
        [r"grid\(\d+(?:, \d+)*\)", r"triton_unk_\w+\.run\([^()]*, \d+, stream="],
        "a kernel is launched with a literal size, although the graph has symbolic sizes. If that size should "
        "vary, as under torch_npu 2.6.0's inductor, then every other input shape gives wrong results, with no error",
        "fxfix repairs the launch, or compiles once for each shape.",
        routes=["inductor"],
        in_the_log=[r"\bs\d+ = arg", r"\bs0 ?\* ?s1\b", r"_strided\w*\(\([^()]*\bs\d+\b", r"dynamic=True"],
    ),
    Sign(
        "netoutput_rank",
        [r"The dim size of Ascend GE graph NetOutput"],
        f"GE gave an output another rank than PyTorch did: {_NO_INFERENCE}",
        _NET_OUTPUT,
        routes=["ge"],
    ),
    Sign(
        "netoutput_size",
        [r"The dim of Ascend GE graph NetOutput"],
        "GE gave an output other sizes than PyTorch did: a converter is mistaken, or a custom operator's shape "
        "inference is missing, shadowed, or disagrees with its fake kernel",
        _NET_OUTPUT,
        routes=["ge"],
    ),
    Sign(
        "netoutput_dtype",
        [r"net output of Ascend output:.* is not equal to FX graph NetOutput"],
        "GE gave an output another dtype than PyTorch did: a converter is mistaken, or a custom operator's dtype "
        "inference is missing, shadowed, or disagrees with its fake kernel",
        _NET_OUTPUT,
        routes=["ge"],
    ),
    Sign(
        "netoutput_count",
        [r"The number of Ascend GE graph NetOutput"],
        "GE's graph has another number of outputs than PyTorch's: a custom operator's converter or prototype "
        "disagrees with its fake kernel",
        _NET_OUTPUT,
        routes=["ge"],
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
        "unfold_backward_size",
        [r"aclnnUnfoldGrad failed(?!, error code is (?!561002))", r"TasksOnceMaxPerCore \d+ must be greater than 0"],
        "aclnnUnfoldGrad cannot tile a long frame, as in torch.istft with n_fft above 1520 on CANN 8.3 and 8.5",
        "unfold_backward becomes an overlap-add. CANN 9.0.0 has mended the kernel.",
        routes=["aclnn"],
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
        "fxfix computes the statistics from two means, and needs no INTrainingReduceV2.",
        routes=["ge"],
        on_the_line=f"{_FAILURE}|ge_converter",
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
    Sign(
        "channels_last",
        [
            r"NPU (?P<operator>contiguous) operator only supportt?ed contiguous memory format",
            r"Only contiguous_format or preserve_format is supported",
        ],
        "torch_npu copies into the contiguous memory format only, and refuses channels-last",
        "fxfix makes the copy in another way.",
        routes=["aclnn"],
    ),
    Sign(
        "inductor_kernel_failed",
        [
            r"ub overflow",
            r"NoTritonConfigsError",
            r"MLIRCompilationError",
            r"triton\.[\w.]+\.CompilationError",
        ],
        "NPU inductor generated a kernel that triton-ascend cannot build. With `ub overflow`, a fused kernel needs "
        "more than the chip's on-chip buffer",
        "fxfix catches the failure, forward or backward, and runs that part without a generated kernel.",
        routes=["inductor"],
    ),
    Sign(
        "integer_sort",
        [r"kernel \[(?P<kernel>\w*Sort)\] can not support dtype"],
        "integers are sorted on the AI CPU, which is slow, but right",
        "fxfix sorts keys that are exact in float32 instead.",
        routes=["aclnn"],
        operators=["aten.argsort", "aten.sort"],
    ),
    Sign(
        "asynchronous_error",
        [r"The Inner error is reported as above"],
        "a kernel failed after its call had returned, so the traceback may point at a later line. The process cannot "
        "use the NPU again",
        "Run again with ASCEND_LAUNCH_BLOCKING=1 for the true line, and give `fxfix explain` the whole log.",
    ),
    CPU_FALLBACK,
    *NOT_OURS,
    NO_KERNEL_FOR_DTYPE,
    TOO_MANY_AXES,
    BUILD_FAILED,
    UNREGISTERED,
    MISSING_CONVERTER,
)
