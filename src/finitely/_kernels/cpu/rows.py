"""The two passes that all the ops share: a row's maximum, and the sum of the other terms."""

import math

from finitely._kernels.cpu.exponentials import exp_factors, soft_cap
from finitely._kernels.cpu.lanes import Lanes
from finitely._kernels.cpu.memory import Memory
from finitely._kernels.cpu.tiles.tile import Function, Operand, PerRow, Product, Tile
from finitely._kernels.cpu.vector import maximum

# Terms are added at 2**40 times their size: many subnormal ones can make a normal sum.
_BOOST = 40


def maximum_and_rest(
    tile: Tile,
    x: Memory,
    softcap: Lanes | None = None,
    more: int = 0,
    more_terms: Function = lambda shifted: [],
    *operands: Operand,
    scale: Lanes | None = None,
) -> list[PerRow]:
    """The statistics MAXIMUM and REST of each row, then `more` sums made in the same pass.

    Their terms are `more_terms(x - MAXIMUM, *operands)`. With a `scale`, each gap below the maximum
    is multiplied by it, and the first further sum is Σ exp(-gap) · gap.
    """
    top = tile.max(x)
    if softcap is not None:
        [top] = tile.compute(lambda top: [soft_cap(top, softcap)[0]], top)

    def terms(x: Lanes, top: Lanes, *others: Lanes | None) -> list[Lanes | Product]:
        x, _ = soft_cap(x, softcap)
        tie = x == top
        # The maximum's own 1 stays out of the sum, where it would round the small terms away.
        shifted = x - top if scale is None else (x - top) * scale
        fraction, power = exp_factors(shifted, _BOOST)
        own = [Product(~tie, fraction, power), Product(tie, x.like(1.0))]
        if scale is not None:
            own.append(Product(shifted > -math.inf, fraction * power, shifted))
        return own + more_terms(x - top, *others)

    def finish(top: Lanes, boosted: Lanes, ties: Lanes) -> list[Lanes]:
        rest = boosted.fma(2.0**-_BOOST, maximum(ties - 1.0, 0.0))
        return [(ties == 0.0).where(-math.inf, top), rest]

    boosted, ties, *sums = tile.sums(2 + (scale is not None) + more, terms, x, top, *operands)
    if scale is not None:
        sums[:1] = tile.compute(lambda boosted: [boosted * -(2.0**-_BOOST)], sums[0])
    return [*tile.compute(finish, top, boosted, ties), *sums]


def nan_unless_finite(top: Lanes, value: Lanes) -> Lanes:
    """A row with +Inf, or with only -Inf, has no probabilities."""
    return (abs(top) < math.inf).where(value, math.nan)


def top_probability(top: Lanes, rest: Lanes) -> Lanes:
    return nan_unless_finite(top, 1.0 / (1.0 + rest))
