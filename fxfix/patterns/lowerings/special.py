"""The special functions that models use: in likelihoods, Gaussian tails and Kaiser windows.

Each is an elementary factor and a smooth rest. The rest is a polynomial, fitted here to PyTorch's own double-precision
function, so the result is good to float32 and no further.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.polynomial import Chebyshev, Polynomial
from torch import Tensor, special

from fxfix.patterns.fault import Call, Decline
from fxfix.patterns.lowering import lowering
from fxfix.patterns.toolkit import aten, for_real

Unary = Callable[[Tensor], Tensor]
_HIGHEST_ORDER = 6


@functools.cache
def _coefficients(function: Unary, middle: float, degree: int) -> list[float]:
    def on_interval(t: Any) -> Any:
        return function(middle * (1 + torch.tensor(t)) / (1 - torch.tensor(t))).numpy()

    with for_real():
        return list(map(float, Chebyshev.interpolate(on_interval, degree).convert(kind=Polynomial).coef))


def _horner(coefficients: Sequence[Any], t: Tensor) -> Tensor:
    total: Tensor = functools.reduce(lambda total, coefficient: total * t + coefficient, reversed(coefficients))
    return total


def _fitted(function: Unary, middle: float, degree: int) -> Unary:
    """`function` from zero to infinity, as a polynomial in the t that runs from -1 to 1 and is 0 at `middle`."""
    return lambda x: _horner(_coefficients(function, middle, degree), 1 - 2 * middle / (x + middle))


def _stirling(x: Tensor) -> Tensor:
    return (x - 0.5) * (x.log() - 1)


_erfcx_rest = _fitted(lambda x: special.erfcx(x) * (x + 0.5), 3.0, 11)
_i0e_rest = _fitted(lambda x: special.i0e(x) * (x + 0.5).sqrt(), 4.0, 18)
_i1e_rest = _fitted(lambda x: special.i1e(x) * (x + 1) ** 1.5 / x, 4.0, 18)
_lgamma_rest = _fitted(lambda x: (x + 1).lgamma() - _stirling(x + 1), 1.0, 7)
_digamma_rest = _fitted(lambda x: (x + 1).digamma() - (x + 1).log(), 1.0, 7)


def _in_float32(function: Unary) -> Callable[[Tensor, Call], Tensor]:
    def cure(x: Tensor, call: Call) -> Tensor:
        if call.result.dtype.itemsize > 4:
            raise Decline("the polynomial is only good to float32")
        return function(x.float()).to(call.result.dtype)

    cure.__name__, cure.__doc__ = function.__name__, function.__doc__
    return cure


def erfcx_by_polynomial(x: Tensor) -> Tensor:
    """A fitted polynomial, reflected below zero."""
    positive = _erfcx_rest(x.abs()) / (x.abs() + 0.5)
    return torch.where(x < 0, 2 * (x * x).exp() - positive, positive)


@lowering(aten.erfc.default)
@_in_float32
def erfc_by_polynomial(x: Tensor) -> Tensor:
    """A Gaussian times a fitted polynomial. Unlike `1 - erf`, it keeps the tail."""
    tail = (-x * x).exp() * _erfcx_rest(x.abs()) / (x.abs() + 0.5)
    return torch.where(x < 0, 2 - tail, tail)


def i0e_by_polynomial(x: Tensor) -> Tensor:
    """A fitted polynomial."""
    return _i0e_rest(x.abs()) / (x.abs() + 0.5).sqrt()


def i1e_by_polynomial(x: Tensor) -> Tensor:
    """A fitted polynomial."""
    size = x.abs() + 1
    return _i1e_rest(x.abs()) * torch.where(x.isinf(), x.sign(), x / size) / size.sqrt()


def i0_by_polynomial(x: Tensor) -> Tensor:
    """An exponential times a fitted polynomial."""
    return x.abs().exp() * i0e_by_polynomial(x)


def i1_by_polynomial(x: Tensor) -> Tensor:
    """An exponential times a fitted polynomial."""
    return x.abs().exp() * i1e_by_polynomial(x)


def _sin_pi(x: Tensor) -> Tensor:
    """Up to its sign. Reducing before multiplying by pi keeps the zeros exact."""
    return ((x - x.round()) * math.pi).sin()


def _cot_pi(x: Tensor) -> Tensor:
    return _sin_pi(0.5 - (x - x.round()).abs()) / _sin_pi(x)


def lgamma_by_polynomial(x: Tensor) -> Tensor:
    """Stirling's formula and a fitted polynomial for the rest, shifted below one and reflected below zero."""
    from_one = torch.where(x < 1, x.abs() + 1, x)
    value = _stirling(from_one) + _lgamma_rest(from_one - 1)
    reflected = -(_sin_pi(x).abs() / math.pi).log() - value
    value = torch.where(x < 0, reflected, torch.where(x < 1, value - x.log(), value))
    return value.masked_fill(x.isinf(), math.inf).masked_fill((x == 1) | (x == 2), 0)


def digamma_by_polynomial(x: Tensor) -> Tensor:
    """A logarithm and a fitted polynomial at |x| + 1, shifted or reflected back."""
    value = x.abs().log1p() + _digamma_rest(x.abs())
    reflected = (value - math.pi * _cot_pi(x)).masked_fill(x == x.round(), math.nan)
    return torch.where(x < 0, reflected, value - x.reciprocal())


@functools.cache
def _polygamma(n: int) -> Unary:
    rest = _fitted(lambda x: special.zeta(n + 1, x + 1) * (x + 1) ** n, n, 12)
    derivative = Polynomial([0, 1])  # of the cotangent, as a polynomial in the cotangent
    for _ in range(n):
        derivative = Polynomial([-1, 0, -1]) * derivative.deriv()
    scale = float((-1) ** (n + 1) * math.factorial(n))

    def polygamma(x: Tensor) -> Tensor:
        value = scale * rest(x.abs()) * (x.abs() + 1) ** -n
        periodic = _horner(derivative.coef.tolist(), _cot_pi(x)) * math.pi ** (n + 1)
        reflected = ((-1) ** n * value - periodic).masked_fill(x == x.round(), scale * math.inf)
        return torch.where(x < 0, reflected, value + scale * x.abs() ** -(n + 1))

    return polygamma


def spherical_j0_by_sine(x: Tensor) -> Tensor:
    """The sine over its argument."""
    return (x.sin() / x).masked_fill(x == 0, 1).masked_fill(x.isinf(), 0)


for _function, _names in {
    erfcx_by_polynomial: ["special_erfcx"],
    i0_by_polynomial: ["i0", "special_modified_bessel_i0"],
    i1_by_polynomial: ["special_i1", "special_modified_bessel_i1"],
    i0e_by_polynomial: ["special_i0e"],
    i1e_by_polynomial: ["special_i1e"],
    lgamma_by_polynomial: ["lgamma"],
    digamma_by_polynomial: ["digamma"],
    spherical_j0_by_sine: ["special_spherical_bessel_j0"],
}.items():
    lowering(*(f"aten.{name}.default" for name in _names))(_in_float32(_function))


@lowering(aten.polygamma.default)
def polygamma_by_polynomial(n: int, x: Tensor, call: Call) -> Tensor:
    """A power and a fitted polynomial at |x| + 1, shifted or reflected back."""
    if n > _HIGHEST_ORDER:
        raise Decline(f"only the orders up to {_HIGHEST_ORDER} are fitted")
    return _in_float32(_polygamma(n) if n else digamma_by_polynomial)(x, call)
