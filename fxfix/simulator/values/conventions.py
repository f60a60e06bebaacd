"""ATen's operators whose kernels, before A5, save something else for their backward than the CPU's do."""

from typing import Any

from torch import Tensor

from fxfix.internals import tree_map_only
from fxfix.simulator.values.common import BEFORE_A5, aten, wide
from fxfix.simulator.values.registry import models


@models("aten::native_batch_norm", families=BEFORE_A5)
def batch_norm(eps: float, **given: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The slot for the inverse deviation holds the variance."""
    output, mean, inverse = aten.native_batch_norm(*given.values(), eps)
    return output, mean, inverse.pow(-2) - eps


@models("aten::native_batch_norm_backward", families=BEFORE_A5)
def batch_norm_backward(**given: Any) -> Any:
    if given["train"]:
        given["save_invstd"] = (given["save_invstd"] + given["eps"]).rsqrt()
    return aten.native_batch_norm_backward(*tree_map_only(Tensor, wide, list(given.values())))


@models("aten::native_layer_norm_backward")
def layer_norm_backward(**given: Any) -> Any:
    """Beside weights in half precision the saved statistics are float32, which the CPU's kernel refuses."""
    return aten.native_layer_norm_backward(*tree_map_only(Tensor, wide, list(given.values())))


@models("aten::max_pool2d_with_indices", families=BEFORE_A5)
def max_pool(**given: Any) -> tuple[Tensor, None]:
    """The indices are an int8 mask of another shape, which only the backward kernel can read."""
    return aten.max_pool2d_with_indices(*given.values())[0], None


@models("aten::max_pool2d_with_indices_backward", families=BEFORE_A5)
def max_pool_backward(grad_output: Tensor, indices: Tensor, **given: Any) -> Any:
    _, found = aten.max_pool2d_with_indices(*given.values())
    return aten.max_pool2d_with_indices_backward(grad_output, *given.values(), found)


@models("aten::max_pool3d_with_indices_backward", families=("910", "310P", "310B"))
def max_pool3d_backward(grad_output: Tensor, indices: Tensor, **given: Any) -> Any:
    """The forward kernel gave its values for the indices."""
    _, found = aten.max_pool3d_with_indices(*given.values())
    return aten.max_pool3d_with_indices_backward(grad_output, *given.values(), found)


@models("aten::log_sigmoid_backward")
def log_sigmoid_backward(grad_output: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    """The forward kernel leaves the buffer empty, on every chip."""
    return grad_output * (-x).sigmoid()


@models("aten::_prelu_kernel_backward")
def prelu_backward(grad_output: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The kernel sums the weight's gradient, which the CPU leaves to autograd."""
    grad_input, grad_weight = aten._prelu_kernel_backward(grad_output, x, weight)
    return grad_input, grad_weight.sum_to_size(weight.shape)
