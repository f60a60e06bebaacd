"""Where a lowering could part from eager: overflow, rounding on an edge, failures, and errors that depend on data."""

import pytest
import torch
from eager_cures import assert_lowerings_equal_eager
from support import DEVICE, run

import fxfix

special = torch.special


def assigned(x, index, values):
    x = x.clone()
    x[index] = values
    return x


@pytest.mark.parametrize("pair", [(10, 0.1), (-1e30, 1e-30), (1e-40, 1e38), (0.3, 0.3), (3, 3)], ids=str)
def test_a_product_overflows_only_where_it_must(pair):
    x = torch.tensor(pair * 10 if pair[1] == 1e38 else pair * 100, dtype=torch.float32)
    assert_lowerings_equal_eager("scans", lambda x: x.cumprod(0), [x], rtol=1e-4, atol=1e-44)


def test_alternating_factors_are_not_sorted_into_an_overflow():
    x = torch.tensor([10, 0.1] * 64)
    run(lambda x: x.prod(), [x])
    everywhere = torch.zeros(len(x), dtype=torch.int64)
    assert_lowerings_equal_eager("scattering", lambda x: x.new_ones(1).scatter_reduce(0, everywhere, x, "prod"), [x])


@pytest.mark.slow
def test_a_long_product_keeps_its_exponent():
    x = torch.tensor([1e20, -1e-20]).repeat(3, 2500)
    x[1, 7], x[2, 9] = 0, torch.inf
    assert_lowerings_equal_eager("scans", lambda x: x.cumprod(1), [x], rtol=1e-3, atol=0)
    prod = torch.compile(lambda x: x.prod(1), backend=fxfix.backend("torchair", target="A2", strict=True))
    torch.testing.assert_close(prod(x), x.double().cumprod(1)[:, -1].float(), rtol=1e-3, atol=0)


def test_a_spread_overflows_only_where_eagers_does():
    x = torch.stack([torch.randn(999) * scale for scale in (1e18, 1e25, 1e-25)] + [torch.full((999,), 3e38)])
    assert_lowerings_equal_eager("reductions", lambda x: (x.var(1), *torch.std_mean(x, 1)), [x], rtol=1e-4, atol=1e-44)


def test_values_on_an_edge_fall_into_eagers_bin():
    run(lambda x: (*x.histogram(10, range=(0, 100)), *(x / 10).histogram(33)), [torch.arange(100.0)])
    for bins in range(1, 40):
        x = torch.linspace(*torch.randn(2).tolist(), 3 * bins + 1)
        assert_lowerings_equal_eager(
            "scattering", lambda x, n=bins: x.histogram(n).bin_edges, [x], rtol=2e-7, atol=2e-7
        )


def test_a_number_wraps_around_as_in_eager():
    run(
        lambda x, half: (x.fmod(200), half.fmod(1e5)),
        [torch.tensor([100, -100, 57]).to(torch.int8), torch.randn(3).half()],
    )


def test_each_nan_is_a_mode_of_its_own():
    nan = torch.nan
    x = torch.tensor([[nan, nan, 1, 2, 3], [1, nan, nan, 2, 3], [2, 1, 1, nan, nan], [1, 1, nan, nan, nan]])
    assert_lowerings_equal_eager("ordering", lambda x: tuple(x.mode(1)), [x])


def test_a_failed_cholesky_keeps_what_it_had_computed():
    A = torch.tensor([[[1.0, 2, 3], [2, 4, 5], [3, 5, 7]], [[4, 2, 3], [2, -4, 5], [3, 5, 7]], [[0] * 3] * 3])

    def factors(A):  # what follows the failed pivot differs from one LAPACK to the next
        L, info = torch.linalg.cholesky_ex(A)
        return L[:, :2, :2], L.isfinite().all(), info

    assert_lowerings_equal_eager("small_matrices", factors, [A])


MASK, WHOLE = torch.tensor([True, False, True]), torch.tensor([1, 2])


@pytest.mark.parametrize(
    ("function", "operands", "message"),
    [
        (assigned, [MASK, torch.ones(3)], "shape mismatch"),
        (assigned, [MASK | True, torch.ones(2)], "shape mismatch"),
        (assigned, [-WHOLE * 2, torch.ones(2)], "index"),
        (lambda x, mask, source: x.masked_scatter(mask, source), [MASK, torch.ones(1)], "fewer elements"),
        (lambda x, i: x.scatter_reduce(0, i, x, "sum"), [-WHOLE], "index"),
        (lambda x, counts: x[:2].repeat_interleave(counts, output_size=4), [WHOLE], "output_size"),
        (lambda x: (x / 0).histc(4), [], "not finite"),
    ],
    ids=["too many", "too few", "below the start", "short source", "negative index", "output_size", "histc"],
)
def test_where_eager_raises_on_data_so_does_the_graph(function, operands, message):
    with pytest.raises((RuntimeError, IndexError)):
        function(torch.ones(3), *operands)
    with pytest.raises((RuntimeError, IndexError), match=message):
        torch.compile(function, backend=fxfix.backend("torchair", target="A2"))(torch.ones(3), *operands)


def test_special_functions_hold_over_their_whole_range():
    x = torch.cat([torch.rand(2000) * 30, torch.logspace(-20, 3, 200)])
    names = [name for name in dir(special) if "bessel_k" in name]
    assert_lowerings_equal_eager(
        "bessel", lambda x: [getattr(special, n)(x) for n in names], [x], rtol=1e-5, atol=1e-37
    )
    oscillating = [getattr(special, f"bessel_{name}") for name in ("j0", "j1", "y0", "y1")]
    assert_lowerings_equal_eager("bessel", lambda x: [f(x) for f in oscillating], [x[x < 30]])
    p = torch.cat([torch.rand(2000), torch.logspace(-37, 0, 200), torch.tensor([0, 0.5, -1, 2])])
    assert_lowerings_equal_eager("special", special.ndtri, [p], rtol=1e-5, atol=1e-6)
    assert_lowerings_equal_eager("elementwise", lambda x: tuple(x.frexp()), [2 ** torch.arange(-149, 128, 0.5)])


def test_nan_splits_the_runs_of_a_short_mode_as_in_eager():
    def with_nan(*shape):
        return torch.randint(4, shape).float().masked_fill(torch.rand(shape) < 0.2, torch.nan)

    for length in range(1, 17):
        assert_lowerings_equal_eager("ordering", lambda x: tuple(x.mode(0)), [with_nan(length, 200)])
    run(lambda x: tuple(x.mode()), [with_nan(50, 7)])


def test_integers_are_not_divided_by_zero_in_silence():
    x, fmod = torch.tensor([7, -7, 5], dtype=torch.int8), lambda x, y: x.fmod(y)
    run(lambda x, y: (x.fmod(y), x[:0, None].fmod(y - y)), [x, torch.tensor([2, 3, -4], dtype=torch.int8)])
    for divisor in (torch.tensor([2, 0, 3]), torch.tensor(256)):
        torch._dynamo.reset()
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            torch.compile(fmod, backend=fxfix.backend("torchair", target="A2"))(x.to(DEVICE), divisor.to(DEVICE))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_a_point_that_is_not_finite_is_sampled_as_in_eager(mode, padding):
    def sampled(x, grid):
        return torch.nn.functional.grid_sample(x, grid, mode, padding, align_corners=False)

    grid = torch.randn(1, 3, 3, 3, 3)
    grid[0, 0], grid[0, 1] = torch.eye(3).log(), (torch.eye(3) - 0.5).sqrt() / 2
    grid[0, 2, 0], grid[0, 2, 1] = 0.1 / (1 - torch.eye(3)), (0.5 - torch.eye(3)).sqrt()
    assert_lowerings_equal_eager(
        "grid_sampling", sampled, [torch.randn(1, 2, 3, 4, 5).requires_grad_(), grid.requires_grad_()]
    )


@pytest.mark.parametrize("p", [0, 1, 2, torch.inf])
def test_a_distance_to_a_point_that_is_not_finite(p):
    x = torch.tensor([[1, torch.nan, 3], [torch.inf, 0, 1], [0, 0, 0.5], [torch.inf, 1, 1]])
    assert_lowerings_equal_eager("products", lambda x: (torch.cdist(x, x[1:], p), torch.pdist(x, p)), [x])


@pytest.mark.parametrize("kind", "tu")
def test_a_chebyshev_polynomial_that_has_overflowed_is_nan(kind):
    polynomial = getattr(special, f"chebyshev_polynomial_{kind}")
    x, n = torch.tensor([[9.0], [-5.0]]), torch.tensor([0.0, 1, 2, 9, 100, 250])
    assert polynomial(x, n)[:, -1].isnan().all()
    assert_lowerings_equal_eager("special", polynomial, [x, n], rtol=1e-4, atol=0)


def test_a_wide_margin_keeps_its_small_gradient():
    x, target = torch.linspace(-30, 30, 40, requires_grad=True), torch.tensor([1.0, -1] * 20)
    for reduction in ("mean", "sum", "none"):
        loss = torch.nn.SoftMarginLoss(reduction=reduction)
        assert_lowerings_equal_eager("activations", loss, [x, target], rtol=1e-5, atol=0)
