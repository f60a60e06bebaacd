"""Inverses, determinants and solvers for small real matrices, such as poses and covariances, by unrolled elimination.

Larger ones would unroll into more nodes than a cut in the graph costs, so they leave it.
"""

import torch
from torch import Tensor

from fxfix.patterns.fault import Decline
from fxfix.patterns.lowering import lowering
from fxfix.patterns.toolkit import aten, is_static

_LONGEST_SIDE = 8


def _numbered(A: Tensor) -> tuple[Tensor, Tensor]:
    """The row numbers, as a column, and the column numbers."""
    if not is_static(*A.shape[-2:]):
        raise Decline("unrolling would pin the matrix's symbolic size")
    if A.is_complex() or max(A.shape[-2:]) > _LONGEST_SIDE:
        raise Decline(f"it is for real matrices with sides up to {_LONGEST_SIDE}")
    return torch.arange(A.shape[-2], device=A.device)[:, None], torch.arange(A.shape[-1], device=A.device)


def _diagonal(A: Tensor) -> Tensor:
    return A.diagonal(0, -2, -1)


def _info(failed: Tensor, check_errors: bool) -> Tensor:
    """LAPACK's code: the first step that failed, counted from one, or zero."""
    if check_errors:
        raise Decline("the operator itself is to raise")
    return torch.where(failed.any(-1), ((failed.cumsum(-1) == 0).sum(-1) + 1), 0).int()


def _swapped(A: Tensor, row: int, other: Tensor) -> Tensor:
    rows, other = torch.arange(A.shape[-2], device=A.device)[:, None], other[..., None, None].long()
    A, source = torch.broadcast_tensors(A, torch.where(rows == row, other, torch.where(rows == other, row, rows)))
    return A.gather(-2, source)


def _substituted(A: Tensor, B: Tensor, upper: bool, unit: bool = False) -> Tensor:
    rows, _ = _numbered(A)
    B = B.expand(*torch.broadcast_shapes(A.shape[:-2], B.shape[:-2]), *B.shape[-2:])
    for k in range(A.shape[-1])[:: -1 if upper else 1]:
        solved = B[..., k, None, :] if unit else B[..., k, None, :] / A[..., k, k, None, None]
        B = torch.where(
            rows < k if upper else rows > k, B - A[..., k, None] * solved, torch.where(rows == k, solved, B)
        )
    return B


@lowering(aten.linalg_lu_factor_ex.default)
def lu_unrolled(A: Tensor, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Eliminate one column at a time, with partial pivoting."""
    (rows, columns), pivots = _numbered(A), []
    if not pivot:
        raise Decline("it always pivots")
    for k in range(min(A.shape[-2:])):
        pivots.append(A[..., k:, k].abs().max(-1).indices + k)
        A = _swapped(A, k, pivots[-1])
        head = A[..., k, k, None, None]
        factors = A[..., k, None] / head.masked_fill(head == 0, 1)
        eliminated = torch.where(columns == k, factors, A - factors * A[..., k, None, :])
        A = torch.where((rows > k) & (columns >= k), eliminated, A)
    swaps = torch.stack(pivots, -1) if pivots else A.new_zeros(*A.shape[:-2], 0)
    return A, swaps.int() + 1, _info(_diagonal(A) == 0, check_errors)


def _permuted(B: Tensor, pivots: Tensor, undo: bool = False) -> Tensor:
    for k in range(pivots.shape[-1])[:: -1 if undo else 1]:
        B = _swapped(B, k, pivots[..., k] - 1)
    return B


def _identity(A: Tensor, rows: int, columns: int) -> Tensor:
    return torch.eye(rows, columns, dtype=A.dtype, device=A.device).expand(*A.shape[:-2], rows, columns)


@lowering(aten.lu_unpack.default)
def unpack_by_swaps(
    LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """Take the two triangles, and swap the rows of an identity."""
    _numbered(LU_data)
    rows, rank, nothing = LU_data.shape[-2], min(LU_data.shape[-2:]), LU_data.new_zeros(0)
    P = _permuted(_identity(LU_data, rows, rows), LU_pivots, undo=True) if unpack_pivots else nothing
    if not unpack_data:
        return P, nothing, nothing
    return P, LU_data[..., :rank].tril(-1) + _identity(LU_data, rows, rank), LU_data[..., :rank, :].triu()


@lowering(aten.linalg_lu.default)
def factor_and_unpack(A: Tensor, pivot: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Eliminate one column at a time, and take the two triangles."""
    return unpack_by_swaps(*lu_unrolled(A, pivot)[:2])


@lowering(aten.linalg_lu_solve.default)
def substitute_twice(LU: Tensor, pivots: Tensor, B: Tensor, left: bool = True, adjoint: bool = False) -> Tensor:
    """Swap the rows, and substitute through both triangles."""
    if not left:
        return substitute_twice(LU, pivots, B.mT, True, not adjoint).mT
    _numbered(LU)
    if adjoint:
        return _permuted(_substituted(LU.mT, _substituted(LU.mT, B, False), True, unit=True), pivots, undo=True)
    return _substituted(LU, _substituted(LU, _permuted(B, pivots), False, unit=True), True)


@lowering(aten.linalg_solve_triangular.default)
def substitute(x: Tensor, B: Tensor, upper: bool, left: bool, unitriangular: bool) -> Tensor:
    """Solve for one row at a time."""
    return _substituted(x, B, upper, unitriangular) if left else _substituted(x.mT, B.mT, not upper, unitriangular).mT


@lowering(aten.linalg_inv_ex.default)
def solve_for_identity(A: Tensor, check_errors: bool) -> tuple[Tensor, Tensor]:
    """Eliminate one column at a time, and solve for the identity."""
    LU, pivots, info = lu_unrolled(A, check_errors=check_errors)
    return substitute_twice(LU, pivots, _identity(A, *A.shape[-2:])), info


# These three also return factors, of the matrix or of its transpose, depending on its strides and on the release of
# PyTorch. A backward graph that reads those keeps the original operator.
@lowering(aten._linalg_solve_ex.default)
def factor_and_solve(A: Tensor, B: Tensor, left: bool, check_errors: bool) -> tuple[Tensor, None, None, Tensor]:
    """Eliminate one column at a time, and substitute."""
    LU, pivots, info = lu_unrolled(A, check_errors=check_errors)
    if B.dim() == 1 or B.shape == A.shape[:-1]:
        return substitute_twice(LU, pivots, B[..., None], left)[..., 0], None, None, info
    return substitute_twice(LU, pivots, B, left), None, None, info


def _signed_diagonal(A: Tensor) -> Tensor:
    LU, pivots, _ = lu_unrolled(A)
    return torch.where(pivots == _numbered(A)[1] + 1, _diagonal(LU), -_diagonal(LU))


@lowering(aten._linalg_det.default)
def det_by_elimination(A: Tensor) -> tuple[Tensor, None, None]:
    """Eliminate one column at a time, and multiply the diagonal."""
    return _signed_diagonal(A).prod(-1), None, None


@lowering(aten._linalg_slogdet.default)
def slogdet_by_elimination(A: Tensor) -> tuple[Tensor, Tensor, None, None]:
    """Eliminate one column at a time, and sum the logarithms of the diagonal."""
    diagonal = _signed_diagonal(A)
    return diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), None, None


@lowering(aten.linalg_cholesky_ex.default)
def cholesky_unrolled(x: Tensor, upper: bool, check_errors: bool) -> tuple[Tensor, Tensor]:
    """Eliminate one column at a time."""
    (rows, _), rest, columns = _numbered(x), x.mT if upper else x, []
    for k in range(x.shape[-1]):
        columns.append(torch.where(rows >= k, rest[..., k, None] / rest[..., k, k, None, None].sqrt(), 0))
        rest = rest - columns[-1] * columns[-1].mT
    L = torch.cat(columns, -1) if columns else x
    return L.mT if upper else L, _info(~(_diagonal(L) > 0), check_errors)


@lowering(aten.cholesky_solve.default)
def substitute_both_ways(x: Tensor, input2: Tensor, upper: bool) -> Tensor:
    """Substitute through the factor and its transpose."""
    L = input2.mT if upper else input2
    return _substituted(L.mT, _substituted(L, x, False), True)
