"""Fake kernels that are too slow, missing or broken. They run before any backend, so they stay installed."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch._decomp
import torch._refs
import torch._subclasses.fake_impls
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch._prims_common import canonicalize_dim
from torch._subclasses.fake_tensor import in_kernel_invocation_manager

from fxfix.private import private


def _unfold_backward(grad_in: Tensor, input_sizes: Sequence[int], dim: int, size: int, step: int) -> Tensor:
    """PyTorch finds this shape by running a decomposition that, for a batched `istft`, loops `n_fft` times."""
    torch._check_value(step > 0, lambda: f"step is {step} but must be > 0")
    canonicalize_dim(len(input_sizes), dim)
    return grad_in.new_empty(input_sizes)


def _on_fake_tensors(mode: Any, op: Any, *args: Any, **kwargs: Any) -> Tensor:
    with mode:
        return _unfold_backward(*args, **kwargs)


def _istft(*args: Any, **kwargs: Any) -> Any:
    """PyTorch's tracing kernel raises on an odd `n_fft`, which eager mode takes. Other calls go to it unchanged."""
    reference: Any = torch._refs.istft
    call = inspect.signature(reference).bind(*args, **kwargs)
    call.apply_defaults()
    half, n_fft, window, onesided = (call.arguments[name] for name in ("input", "n_fft", "window", "onesided"))
    is_real = not call.arguments["return_complex"] and (window is None or not window.is_complex())
    if n_fft % 2 == 0 or not is_real or not half.is_complex() or half.dim() < 2:
        return reference(*args, **kwargs)
    is_whole = half.shape[-2] == n_fft and not onesided
    if not is_whole and (half.shape[-2] != n_fft // 2 + 1 or onesided is False):
        return reference(*args, **kwargs)  # which names the mistake
    half = half.narrow(-2, 0, n_fft // 2 + 1)
    whole = torch.cat([half, half.narrow(-2, 1, n_fft // 2).flip(-2).conj_physical()], -2)
    return reference(**call.arguments | {"input": whole, "onesided": False, "return_complex": True}).real.clone()


def _view_as_complex(mode: Any, op: Any, x: Tensor) -> Any:
    """Go around torchair 2.6's kernel, which keeps the last axis. Where there is no such kernel, this does nothing."""
    kernel = op.py_kernels.get(torch._C.DispatchKey.Meta)
    if "torchair" not in getattr(kernel, "__module__", ""):
        return NotImplemented
    with in_kernel_invocation_manager(mode), no_python_dispatcher():
        view = op(x)
    return mode.fake_tensor_converter.from_meta_and_device(mode, view, x.device)


def _stft_backward(grad_output: Tensor, x: Tensor, *settings: Any) -> Tensor:
    return x.new_empty(x.shape)


def _fft_r2c_backward(grad: Tensor, dim: list[int], normalization: int, onesided: bool, length: int) -> Tensor:
    shape = list(grad.shape)
    shape[dim[-1]] = length
    return grad.new_empty(shape, dtype=grad.dtype.to_complex()).real


def _fft_c2r_backward(grad: Tensor, dim: list[int], normalization: int) -> Any:
    return torch.ops.aten._fft_r2c(grad, dim, normalization, True)


# torch_npu differentiates `stft` and the real FFTs with these. Without fake kernels, no backward graph can be traced.
_NPU_DERIVATIVES = {
    "stft_backward": _stft_backward,
    "fft_r2c_backward": _fft_r2c_backward,
    "fft_c2r_backward": _fft_c2r_backward,
}
_npu_library = torch.library.Library("npu", "IMPL")


def _lacks_fake_kernel(name: str) -> bool:
    if not torch._C._jit_get_schemas_for_operator(name):
        return False
    keys = ("Meta", "CompositeImplicitAutograd", "CompositeExplicitAutograd")
    return not any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys)


def install() -> None:
    """Idempotent. Real tensors, and the decomposition that inductor compiles, are not touched."""
    op = torch.ops.aten.unfold_backward.default
    # The first entry stops fake tensors from running the decomposition. The second is what they run instead.
    private(torch._decomp, "meta_table")[op] = _unfold_backward
    fake_only = private(torch._subclasses.fake_impls, "op_implementations_dict")
    fake_only[op] = _on_fake_tensors
    fake_only.setdefault(torch.ops.aten.view_as_complex.default, _view_as_complex)
    for name, kernel in _NPU_DERIVATIVES.items():
        if _lacks_fake_kernel(f"npu::{name}"):
            _npu_library.impl(name, kernel, "Meta")
    istft, key = torch.ops.aten.istft.default, torch._C.DispatchKey.CompositeImplicitAutograd
    if istft.py_kernels.get(key) is torch._refs.istft:
        del istft.py_kernels[key]
        istft.py_impl(key)(_istft)
