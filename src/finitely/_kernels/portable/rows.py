"""The two passes that all the ops share: a row's maximum, and the sum of the other terms."""

import math
from collections.abc import Callable, Iterable, Sequence

from finitely._kernels.backends import Array
from finitely._kernels.namespace import Namespace
from finitely._kernels.portable.chunks import Rows

# Terms are added at 2**40 times their size: many subnormal ones can make a normal sum, and some
# devices flush each of them to 0.
BOOST = 2.0**40


def boosted_exp(xp: Namespace, x: Array) -> Array:
    root = xp.exp(x * 0.5)
    return (root * BOOST) * root


def total(xp: Namespace, chunks: Iterable[Array]) -> Array:
    """The sum of each row, over all its chunks."""
    return _combined(xp, xp.sum, [xp.sum(chunk, 1) for chunk in chunks])


def _combined(xp: Namespace, reduce: Callable[[Array, int], Array], parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else reduce(xp.stack(parts), 0)[0]


def maximum_and_rest(
    rows: Rows,
    read: Callable[[slice], Array],
    more_terms: Callable[[slice, Array], Sequence[Array]] = lambda columns, shifted: (),
    scale: float | None = None,
) -> list[Array]:
    """The statistics MAXIMUM and REST, then the sums of `more_terms(columns, x - MAXIMUM)`.

    `scale` multiplies that difference, wherever it is used.
    """
    xp = rows.xp
    tops = [xp.max(xp.where(xp.isnan(x), -math.inf, x), 1) for x in map(read, rows.columns)]
    top = _combined(xp, xp.max, tops)

    def sums(columns: slice) -> list[Array]:
        x = read(columns)
        tie, shifted = x == top, x - top if scale is None else (x - top) * scale
        # The maximum's own 1 stays out of the sum, where it would round the small terms away.
        others = xp.sum(xp.where(tie, 0.0, boosted_exp(xp, shifted)), 1)
        ties = xp.sum(xp.cast(tie, xp.dtype_name(x)), 1)
        return [others, ties, *(xp.sum(term, 1) for term in more_terms(columns, shifted))]

    by_chunk = map(sums, rows.columns)
    others, ties, *more = (_combined(xp, xp.sum, list(s)) for s in zip(*by_chunk, strict=True))
    return [top, others * (1 / BOOST) + (ties - 1.0), *more]


def nan_unless_finite(xp: Namespace, top: Array, value: Array) -> Array:
    """A row with +Inf, or with only -Inf, has no probabilities."""
    return xp.where(abs(top) < math.inf, value, math.nan)


def top_probability(xp: Namespace, top: Array, rest: Array) -> Array:
    return nan_unless_finite(xp, top, 1.0 / (1.0 + rest))


def weighted(xp: Namespace, mass: Array, gap: Array) -> Array:
    """A class without mass adds nothing, even at -Inf."""
    return xp.where(mass == 0.0, 0.0, mass * gap)
