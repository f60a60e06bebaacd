"""Matrix products. On an NPU, PyTorch leaves `matmul` whole, with `matmul_backward` for its gradient."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fxfix.patterns.converted import IN_GE, in_converters, lowers_with
from fxfix.patterns.fault import Call, Example, Fault
from fxfix.patterns.toolkit import aten


def _same_shape(left: Sequence[int], right: Sequence[int]) -> bool:
    return len(left) == len(right) and statically_known_true(sym_eq(tuple(left), tuple(right)))


def _keeps_batch(grad: Tensor, x: Tensor, other: Tensor, call: Call) -> bool:
    """Is each gradient one batched product? torch_npu sums over some broadcasts, and leaves others to autograd."""
    wanted = (result for result in call.result if result is not None)
    return min(x.dim(), other.dim()) > 1 and all(_same_shape(result.shape[:-2], grad.shape[:-2]) for result in wanted)


def _is_mended(grad: Tensor, x: Tensor, other: Tensor, call: Call) -> bool:
    if _keeps_batch(grad, x, other, call):
        return call.lowered() is not None
    return lowers_with(call, "ReduceSum", "MatMul", "MatMulV2", "Mul")


MATMUL_BACKWARD = Fault(
    "matmul_backward_broadcast",
    op=aten.matmul_backward.default,
    when=lambda grad, x, other, mask, call: not (all(mask) and _keeps_batch(grad, x, other, call)),
    mended=_is_mended,
    reason="the converter of matmul's gradient never sums over a broadcast, and takes no vector and no frozen operand",
    applies=IN_GE,
    evidence=in_converters("matmul_backward.py"),
    examples=[
        Example(
            torch.nn.functional.linear,
            lambda: [torch.randn(2, 3, 5, requires_grad=True), torch.randn(8, 5, requires_grad=True)],
        )
    ],
)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _gradient(left: Tensor, right: Tensor, operand: Tensor, is_summed: bool) -> Tensor:
    """`left @ right`, summed to the operand's shape if need be. Where it can, one product does the summing too."""
    if not is_summed:
        return left @ right
    matrix = (left.shape[-2], right.shape[-1])
    if _same_shape(left.shape[:-2], right.shape[:-2]) and all(_same_shape([size], [1]) for size in operand.shape[:-2]):
        return (left @ right if left.dim() == 2 else _rows(left.mT).t() @ _rows(right)).reshape(operand.shape)
    return (left @ right).sum_to_size(*operand.shape[:-2], *matrix).reshape(operand.shape)


@MATMUL_BACKWARD.cure
def two_products(grad: Tensor, x: Tensor, other: Tensor, mask: Sequence[bool], call: Call) -> list[Tensor | None]:
    """Write out each product that is wanted, with the batch folded into the summed axis."""
    right, grad = (other, grad) if other.dim() > 1 else (other[:, None], grad[..., None])
    left, grad = (x, grad) if x.dim() > 1 else (x[None], grad.unsqueeze(-2))
    factors = [(grad, right.mT, x), (left.mT, grad, other)]
    return [
        _gradient(*product, _same_shape(result.shape, operand.shape)) if is_wanted else None
        for product, is_wanted, result, operand in zip(factors, mask, call.result, call.args[1:3], strict=True)
    ]
