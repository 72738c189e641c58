"""exp, log1p and tanh on vectors of float32 or float64, each good to about two roundings."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from finitely.kernels.cpu.compiling import has_feature
from finitely.kernels.cpu.lanes import F32, Lanes

_LN2 = math.log(2)


class _Precision(NamedTuple):
    fraction_bits: int
    bias: int
    ln2: tuple[float, float]  # the first part is short, so that its multiples are exact
    exp: Sequence[float]  # (exp(r) - 1) / r, for |r| <= ln 2 / 2
    expm1: Sequence[float]  # the same, with a small error relative to exp(r) - 1
    atanh: Sequence[float]  # 2 atanh(s) / s in powers of s², for |s| <= 0.172


def _taylor(terms: int) -> list[float]:
    return [1 / math.factorial(k + 1) for k in range(terms)]


_SINGLE = _Precision(
    fraction_bits=23,
    bias=127,
    ln2=(355 / 512, _LN2 - 355 / 512),
    exp=(0.999999705, 0.499991461, 0.166676401, 0.0418983901, 0.0082902294),  # minimax: 9.3e-8
    expm1=_taylor(7),
    atanh=[2 / (2 * k + 1) for k in range(5)],
)
_DOUBLE = _Precision(
    fraction_bits=52,
    bias=1023,
    ln2=(float.fromhex("0x1.62e42fee00000p-1"), float.fromhex("0x1.a39ef35793c76p-33")),
    exp=_taylor(12),
    expm1=_taylor(13),
    atanh=[2 / (2 * k + 1) for k in range(10)],
)


def _precision(x: Lanes) -> _Precision:
    return _SINGLE if x.element == F32 else _DOUBLE


def _polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def _reduce(x: Lanes, boost: int) -> tuple[Lanes, Lanes]:
    """r and 2ⁿ, where exp(x) · 2**boost = exp(r) · 2ⁿ."""
    precision = _precision(x)
    # Adding this rounds to an integer, and leaves the exponent of 2ⁿ in the lowest bits.
    shifter = 1.5 * 2**precision.fraction_bits + precision.bias + boost
    shifted = x.fma(1 / _LN2, shifter)
    n = shifted - shifter
    if precision is _SINGLE and has_feature("fma"):
        r = n.fma(-_LN2, x)  # the rounding of ln 2 costs at most 3e-7
    else:
        r = n.fma(-precision.ln2[1], n.fma(-precision.ln2[0], x))
    return r, (shifted.bits() << precision.fraction_bits).view(x.element)


def exp(x: Lanes, boost: int = 0) -> Lanes:
    """exp(x) · 2**boost for x up to about 0. Exact at 0; NaN stays; a subnormal result may be 0."""
    precision = _precision(x)
    r, power = _reduce(x, boost)
    lowest = (1 - precision.bias - boost - 0.25) * _LN2
    return (x < lowest).where(0.0, _polynomial(r, [1.0, *precision.exp]) * power)


def log1p(x: Lanes) -> Lanes:
    """log(1 + x) for x >= 0. NaN and Inf stay."""
    precision = _precision(x)
    # 1 + x = 2ⁿ (1 + f), with 1 + f from √½ to √2.
    whole = (x + 1.0).bits()
    n = (whole - x.like(math.sqrt(0.5)).bits()) >> precision.fraction_bits
    f = (n == 0).where(x, (whole - (n << precision.fraction_bits)).view(x.element) - 1.0)
    s = f / (f + 2.0)
    result = n.to(x.element).fma(_LN2, s * _polynomial(s * s, precision.atanh))
    return (x < math.inf).where(result, x)


def soft_cap(x: Lanes, cap: Lanes | None) -> tuple[Lanes, Lanes | None]:
    """cap · tanh(x / cap), and its slope. Without a cap, `x` itself."""
    if cap is None:
        return x, None
    precision = _precision(x)
    twice = abs(x) * (2.0 / cap)
    largest = (precision.bias - 1) * _LN2
    r, power = _reduce((twice > largest).where(largest, twice), 0)
    grown = (r * _polynomial(r, precision.expm1)).fma(power, power - 1.0)
    share = 1.0 / (grown + 2.0)
    # Two forms of tanh: each keeps its digits at one end.
    capped = (twice < 1.0).where(grown * share * cap, share.fma(-2.0 * cap, cap))
    slope = (twice > largest).where(0.0, share * 4.0 * (1.0 - share))
    return capped.call("copysign", x), slope
