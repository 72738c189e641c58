"""How far apart the two values of each pair are."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from finitely._diff import sketches
from finitely._diff.graph import FEW, Graph
from finitely._diff.pairing import NONE, Pairs

_AT_ONCE = 4096
_FAR, _ALIKE = 0.5, 0.03  # in order, and in any order


class Pair(NamedTuple):
    a: int
    b: int
    distance: float
    error: float  # the same, or more if the difference lies in a few rows
    is_identical: bool
    rearranged: float | None  # the distance in any order, if only the order seems to differ
    differs_in_kind: bool  # in the number of NaNs, or in whether any value is extreme


def measured(pairs: Pairs) -> Iterator[Pair]:
    """In the order of `b`."""
    a, b = pairs.a, pairs.b
    members = [(other, own) for own, other in enumerate(pairs.in_a) if other != NONE]
    for start in range(0, len(members), _AT_ONCE):
        some = members[start : start + _AT_ONCE]
        x = a.sketches[[a.sketch_of[other] for other, _ in some]]
        y = b.sketches[[b.sketch_of[own] for _, own in some]]
        scale = np.maximum(sketches.norm(x["sums"]), sketches.norm(y["sums"]))
        # In the sums a NaN is ±1, which the other run may well have there.
        of_nans = np.sqrt(abs(x["nans"].astype(float) - y["nans"]) / [b.sizes[n] for _, n in some])
        columns = (
            np.maximum(sketches.distance(x["sums"], y["sums"]), of_nans),
            np.maximum(sketches.errors(x, y), of_nans),
            # The sums of two back ends differ by rounding. The other fields do not.
            (x["hash"] == y["hash"]) & (x["measures"][:, 2:] == y["measures"][:, 2:]).all(axis=1),
            sketches.distance_in_any_order(x["measures"], y["measures"], scale),
            (x["nans"] != y["nans"]) | ((x["extremes"] > 0) != (y["extremes"] > 0)),
        )
        rows = zip(some, *(column.tolist() for column in columns), strict=True)
        for (other, own), distance, error, is_same, in_any_order, in_kind in rows:
            if is_same:
                yield Pair(other, own, 0.0, 0.0, True, None, False)
                continue
            is_rearranged = distance > _FAR and b.sizes[own] >= FEW
            is_rearranged &= in_any_order < _ALIKE or _is_transposed(a, other, b, own)
            rearranged = in_any_order if is_rearranged else None
            yield Pair(other, own, distance, error, False, rearranged, in_kind)


def _is_transposed(a: Graph, other: int, b: Graph, own: int) -> bool:
    theirs, ours = a.values[other].shape, b.values[own].shape
    return len(ours) == 2 and theirs != ours and theirs == ours[::-1]
