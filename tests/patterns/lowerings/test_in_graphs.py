"""Cures for operators that have no converter: equal to eager on awkward values, and wholly in the graph."""

import pytest
import torch
from support import run, run_plain

import fxfix

both_ways = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def awkward(*shape, dtype=torch.float32):
    """Many ties, and the extremes of the dtype."""
    x = torch.randint(-2, 3, shape).to(dtype)
    if dtype != torch.bool:
        extremes = (
            [torch.nan, torch.inf, -torch.inf]
            if x.is_floating_point()
            else [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
        )
        x.view(-1)[torch.randperm(x.numel())[: 2 * len(extremes)]] = torch.tensor(extremes * 2, dtype=dtype)
    return x


def assigned(x, index, values):
    x = x.clone()
    x[index] = values
    return x


@pytest.mark.parametrize(
    "function",
    [lambda x: assigned(x, x.argmax(1), 1.0), lambda x: x.amax(0), lambda x: x.var(0), lambda x: x.roll(1, 0)],
    ids=["index_put", "amax", "var", "roll"],
)
def test_plain_torchair_fails(function):
    with pytest.raises(Exception, match="ge_converter is not implemented"):
        run_plain(function, [torch.randn(3, 3)])


@pytest.mark.slow
@both_ways
def test_indexing_forward_and_backward(dynamic):
    def function(x, repeated, distinct, values):
        column = repeated[:, None]
        return (
            x[repeated],
            x[:, column, distinct],
            x[column, :, distinct],
            assigned(x, (slice(None), distinct), values),
            assigned(x, (distinct, slice(None), distinct), 2.0),
            assigned(x, (..., distinct), values[None, None, :1, 0]),
            x.index_put((column, distinct), values, accumulate=True),
        )

    def inputs(a, b, c):
        return [leaf(a, b, c), torch.tensor([1, -1, 1, a - 1, 0, 1, 2]), torch.tensor([-1, 0, 2]), leaf(3, c)]

    result = run(function, inputs(4, 5, 6), *[inputs(8, 9, 10)] * dynamic, dynamic=dynamic)
    assert (result.dynamo_graphs, len(result.graphs)) == (1, 2)


@both_ways
def test_masks(dynamic):
    def function(x, mask, rows, source):
        return (
            assigned(x, mask, 1.5),
            assigned(x, mask, rows),
            assigned(x, mask, x[0, 0]),
            assigned(x, (slice(None), mask[0]), -1.0),
            assigned(x, mask & False, rows[:0]),
            x.index_put((mask,), rows, accumulate=True),
            x.masked_scatter(mask[..., None], source),
        )

    mask = torch.randperm(12).view(3, 4) < 7
    run(function, [awkward(3, 4, 5), mask, awkward(7, 5), leaf(6, 8)], dynamic=dynamic)


@pytest.mark.parametrize("column", [4, -5])
def test_an_index_out_of_range_does_not_land_in_another_row(column):
    inputs = [torch.zeros(3, 4), torch.tensor([1]), torch.tensor([column])]
    with pytest.raises(RuntimeError, match="index.* (out of bounds|outside)"):
        run(lambda x, i, j: assigned(x, (i, j), 1.0), inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.uint8, torch.bool], ids=str)
def test_extremes_keep_nan_ties_and_the_ends_of_the_range(dtype):
    def function(x):
        return (
            (x.amax(), x.amax((0, -1)), x.amin(1, keepdim=True), x.amin((0, 1, 2), keepdim=True), x.min()),
            (*x.min(-1), *x.min(0, keepdim=True), *x.aminmax(dim=1), *x.aminmax(), x[0, 0, 0].amin(0)),
            (x.all(1), x.all((0, 2), keepdim=True), x.any((0, 1)), x[:0].all(0)),
        )

    run(function, [awkward(3, 4, 5, dtype=dtype)])


@pytest.mark.slow
@both_ways
def test_variance_extremes_and_roll_with_gradients(dynamic):
    def function(x):
        spreads = x.var(), x.var((0, 2), correction=0), *torch.var_mean(x, -1, keepdim=True), *torch.std_mean(x, 1)
        ties = x.round()
        return spreads, (ties + x - x.detach()).amax((0, 1)), x.amin(-1), x.min(), x.roll((-7, 2), (1, 2)), x.roll(3)

    result = run(function, [leaf(3, 4, 5)], *[[leaf(6, 9, 2)]] * dynamic, dynamic=dynamic)
    assert (result.dynamo_graphs, len(result.graphs)) == (1, 2)


def test_variance_is_stable_and_keeps_its_edge_cases():
    def function(x, half):
        return (x + 1000).var(1), half.var(), x[:1].var(0), x.var(0, correction=9), x[:0].var(0), x[0, 0].var()

    run(function, [torch.randn(3, 500), torch.randn(4000).half() * 20])


def every_pair(dtype):
    """Two tensors that broadcast to all pairs of some awkward values."""
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        values = [0.0, -0.0, 1, -1, 0.3, -2.5, 7, 100, info.max / 2, info.tiny, torch.inf, -torch.inf, torch.nan]
    else:
        info = torch.iinfo(dtype)
        values = [v for v in (0, 1, -2, 3, -7, info.bits - 2, info.bits - 1, info.bits, 99) if v >= info.min]
        values += [info.min, info.max]
    x = torch.tensor(values, dtype=dtype)
    return [x[:, None].clone(), x]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_elementwise_on_zeros_infinities_and_nan(dtype):
    def function(x, y):
        return (
            (x.atan2(y), x.hypot(y), x.fmax(y), x.fmin(y), x.clamp_max(y), x.clamp_min(y), x.logical_xor(y)),
            (x.clamp(-1e3, 1e3).fmod(y.masked_fill(y.abs() < 0.1, 0)), x.clamp(-1e3, 1e3).fmod(-2)),
            (x.trunc(), x.frac(), x.exp2(), x.angle(), x.isnan(), x.clamp_max(2), x.logaddexp(y), x.xlogy(y)),
        )

    run(function, every_pair(dtype))


@pytest.mark.skipif(torch.__version__ < (2, 9), reason="this torchair has no converter for view.dtype")
def test_what_reads_bits_is_exact():
    run(lambda x, y: (x.nextafter(y), x.signbit(), x.copysign(y)), every_pair(torch.float32), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8], ids=str)
def test_integer_arithmetic_at_the_ends_of_the_range(dtype):
    def function(x, y):
        return x ^ y, x ^ 5, x & 6, x | 9, x << y, x >> y, x << 3, x >> 2, x.fmod(y.masked_fill(y == 0, 5)), x.fmax(y)

    run(function, every_pair(dtype))


@pytest.mark.slow
def test_special_functions_hold_their_relative_accuracy():
    special = torch.special
    relative = torch.erfc, special.erfcx, special.i0, special.i0e, special.i1, special.i1e
    with_zeros = torch.lgamma, torch.digamma, special.log_ndtr, special.spherical_bessel_j0
    edges = torch.tensor([0.0, -0.0, 1, 2, -1, -2, torch.inf, torch.nan])
    x = torch.cat([torch.rand(2000) * 16 - 8, torch.logspace(-20, 20, 200), edges])
    run(lambda x: [f(x) for f in relative], [x], rtol=1e-5, atol=1e-37)
    run(lambda x: [f(x) for f in with_zeros], [x])
    run(lambda x: (x.lgamma(), x.digamma()), [(torch.rand(99) * 20 + 0.01).requires_grad_()])
    run(lambda x: [x.polygamma(n) for n in (2, 5)], [x[:2000]], rtol=1e-5, atol=1e-5)


def test_double_precision_is_not_given_a_float32_polynomial():
    result = run(lambda x: x.lgamma(), [torch.rand(9, dtype=torch.float64)], whole=False)
    assert result.outside == ["aten.lgamma.default"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_order_statistics_keep_nan_and_ties(dtype):
    def function(x, plain):
        return (
            (*x.sort(dim=1, stable=True), *x.sort(dim=-1, descending=True, stable=True), *x[0, 0, 0].sort()),
            (*x.median(1), *x.nanmedian(-1, keepdim=True), x.median(), x.nanmedian(), x.kthvalue(3, 1).values),
            (*x.cummax(1), *x.cummin(-1), *x[0, 0, 0].cummax(0), *plain.mode(1), *plain.mode(0, keepdim=True)),
        )

    run(function, [awkward(3, 7, 6, dtype=dtype), torch.randint(3, (5, 9)).to(dtype)])


def test_a_stable_sort_does_not_rely_on_the_chip_for_ties():
    def ties_reversed(original, x):
        values, order = original(x.flip(1))
        return values, x.shape[1] - 1 - order

    chip = {"compute": {"Sort": ties_reversed}}
    run(lambda x: (*x.sort(dim=1, stable=True), *x.median(1)), [awkward(4, 30)], chip=chip)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["static", "dynamic"])
def test_products_and_scans(dynamic):
    def function(x, odd):
        scans = odd.cumprod(-1), odd.logcumsumexp(1), odd.cummax(1)
        # PyTorch's gradient of a product adds guards and long scans of its own, so it is taken with static sizes only.
        return (x.detach() if dynamic else x).prod(1), x.cummin(0), odd.prod(0, keepdim=True), scans

    result = run(function, [leaf(3, 5), awkward(4, 7)], *[[leaf(6, 19), awkward(7, 33)]] * dynamic, dynamic=dynamic)
    assert (result.dynamo_graphs, len(result.graphs)) == (1, 2)


def test_products_at_their_edges():
    def function(x, whole):
        return x.cumprod(0), x[:0].prod(), x[1].prod(0), whole.prod(), whole.cumprod(0), (whole > 0).prod()

    run(function, [torch.tensor([0.0, 1e30, 1e30, -1e30, torch.inf]), torch.tensor([99, -3, 127], dtype=torch.int8)])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, False), (torch.int64, False), (torch.float32, True)])
def test_scatter_reduce_with_duplicates(dtype, dynamic):
    def function(x, index, source):
        reductions = ["amax"] if dynamic else ["sum", "mean", "prod", "amax", "amin"]
        return (
            [x.scatter_reduce(1, index, source, r, include_self=own) for r in reductions for own in (True, False)],
            x.index_reduce(-1, index[0], source[:4, : index.shape[1]], "amin", include_self=False),
        )

    inputs = [awkward(4, 6, dtype=dtype), torch.randint(5, (3, 9)), awkward(5, 11, dtype=dtype)]
    run(function, inputs, dynamic=dynamic)


def test_scatter_reduce_shares_a_gradient_among_ties():
    def function(x, index, source):
        return x.scatter_reduce(0, index[:, None].expand(source.shape), source, "amax")

    run(function, [leaf(4, 3), torch.randint(4, (12,)), torch.randn(12, 3).round().requires_grad_()])


def test_counting():
    def function(x, edges, repeats):
        return (
            (x.histc(4, -1, 1), x.histc(5), x[:1].histc(3), *x.histogram(edges, weight=x.abs(), density=True)),
            (x.view(5, 8).relu().nonzero_static(size=30), x.relu().nonzero_static(size=3)),
            x[:4].repeat_interleave(repeats, output_size=5),
            (*x.histogram(4), torch.bucketize(x, edges, right=True)),
        )

    x = torch.cat([torch.randn(37), torch.tensor([-1, 0.5, 1])])
    run(function, [x, torch.tensor([-1, 0.2, 0.5, 1]), torch.tensor([0, 3, 2, 0])])


@pytest.mark.slow
@both_ways
def test_diagonals_distances_and_bilinear(dynamic):
    def function(x, y, weight):
        return (
            (x.diagonal(1, 2, 0) * 2, x.diagonal(-9) * 2, y.detach().trace(), y.diagonal_scatter(y[0, :2], -1)),
            [torch.cdist(x, y, p) for p in (0.5, 1, 2, torch.inf)],
            torch.nn.functional.bilinear(y, y, weight),
            torch.addbmm(y[0, 0], x, x.mT, beta=0.5),
        )

    run(function, [leaf(2, 4, 5), leaf(3, 5), leaf(6, 5, 5)], dynamic=dynamic)


def test_a_wasteful_replacement_leaves_the_graph_instead():
    def function(few, many):
        return torch.pdist(few), torch.cdist(many, many, p=1)

    result = run(function, [leaf(5, 3), torch.randn(200, 200)], whole=False)
    assert result.outside == ["aten.cdist.default"]
    assert "temporary of 32 MB" in str(result.report)


@pytest.mark.slow
@pytest.mark.parametrize("side", [0, 1, 3])
def test_small_matrices_are_eliminated_in_the_graph(side):
    linalg = torch.linalg

    def function(A, B, positive):
        LU, pivots, _ = linalg.lu_factor_ex(A)
        L, failed = linalg.cholesky_ex(positive)
        return (
            (*linalg.inv_ex(A), A.det(), *A.slogdet(), *linalg.solve_ex(A, B), *linalg.lu(B), LU, pivots, L, failed),
            (linalg.lu_solve(LU, pivots, B.mT, left=False), linalg.solve_triangular(L.mT, B, upper=True)),
            B.cholesky_solve(L),
        )

    # Well conditioned, but only after its rows are swapped.
    A = (torch.eye(side) * 4).roll(1, 0) + torch.rand(2, side, side)
    run(function, [A, torch.randn(side, 4), A @ A.mT])


def test_a_failed_factorisation_gives_lapacks_code():
    def function(A):
        return torch.linalg.inv_ex(A).info, torch.linalg.cholesky_ex(A).info, A.det(), *A.slogdet()

    singular = torch.tensor([[1.0, 2], [2, 4]])
    run(function, [torch.stack([singular, torch.zeros(2, 2), torch.eye(2), -torch.eye(2)])])


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="older AOTAutograd may drop the check, under any backend")
def test_inverting_a_singular_matrix_still_raises():
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        torch.compile(torch.linalg.inv, backend=fxfix.backend("torchair", target="A2"))(torch.ones(2, 2))


def test_a_large_matrix_leaves_the_graph():
    result = run(lambda A: A.det() * 2, [torch.eye(9) + torch.rand(9, 9) / 9], whole=False)
    assert result.outside == ["aten._linalg_det.default"]


def test_the_gradients_of_bags_that_are_empty_or_padded():
    def function(index, offsets, weight, shares):
        def bag(mode, **options):
            return torch.nn.functional.embedding_bag(index, weight, offsets, mode=mode, padding_idx=2, **options)

        return bag("mean"), bag("max"), bag("sum", per_sample_weights=shares, include_last_offset=True)

    inputs = [torch.tensor([1, 4, 1, 2, 2, 0, 5]), torch.tensor([0, 0, 4, 5, 7]), leaf(6, 3), leaf(7)]
    result = run(function, inputs, whole=False)
    # The forward may leave, where GE sizes the results that it saves otherwise than the trace did.
    assert set(result.outside) <= {"aten._embedding_bag.default"}
    assert {"add_each_bag_to_its_rows", "row_times_its_bag"} <= {event.cure for event in result.report.events}


def test_an_optimizers_update_stays_in_the_graph():
    run(lambda x, y: x.mul_(0.9).addcmul_(y, y, value=0.1), [torch.randn(3), torch.randn(3)])
