"""Judges an update by the change that it makes, which is far smaller than the weight."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from finitely._core.limits import LIMITS
from finitely._diff import sketches
from finitely._diff.distances import Pair
from finitely._diff.graph import Graph
from finitely._diff.sketches import TOTAL
from finitely._diff.values import NO_SKETCH, STATE


class Change(NamedTuple):
    error: float  # relative to the change
    allowed: float


def compare(
    a: Graph, b: Graph, pair: Pair, noise: float, is_trusted: bool, has_other_options: bool
) -> Change:
    """`noise` is that of the gradient and the state.

    `is_trusted` says that both agree, and that the optimizer is the same.
    """
    sides = (a, pair.a), (b, pair.b)
    if any(g.sketch_of[g.values[n].sources[0]] == NO_SKETCH for g, n in sides):
        return Change(pair.error, math.inf)
    new, old = [g.sketch(n) for g, n in sides], [g.sketch(g.values[n].sources[0]) for g, n in sides]

    def changes(field: str) -> list[np.ndarray]:
        return [x[field].astype(float) - y[field] for x, y in zip(new, old, strict=True)]

    size = max(*map(sketches.norm, changes("sums")), 1e-300)
    units = (LIMITS[dtype].unit for g, n in sides if (dtype := g.values[n].dtype) in LIMITS)
    rounding = 2 * max(units, default=0.0) * b.norms[pair.b] / size
    error = float(sketches.distance(*changes("sums")))
    if pair.rearranged is not None:  # one sum is left to go by
        theirs, ours = (change[TOTAL] for change in changes("measures"))
        error = abs(theirs - ours) / (3 * size + abs(theirs))
    if has_other_options:
        return Change(error, 3 * (noise + rounding))
    if not any(_is_adaptive(*side) for side in sides):
        return Change(error, 6 * (noise + rounding))
    # Adam takes a whole step along a gradient that is nothing but rounding, as a key's bias has.
    allowed = 6 * rounding + (max(3 * math.sqrt(noise), 0.5 * is_trusted) if noise else 1e-5)
    if pair.rearranged is not None:
        return Change(error, max(allowed, 0.3))
    # So go by the parts that agree best: bands, or in a small tensor, buckets.
    is_used = new[1]["band_norms"] > 0
    if is_used.sum() > 2:
        parts = sketches.distance(*changes("bands"))[is_used]
    else:
        theirs, ours = changes("sums")
        parts = sketches.distance(theirs[:, None], ours[:, None])[(theirs != 0) | (ours != 0)]
    return Change(
        error, math.inf if len(parts) and np.quantile(parts, 0.3) < allowed / 2 else allowed
    )


def _is_adaptive(graph: Graph, index: int) -> bool:
    """Whether it keeps more than a momentum."""
    value = graph.values[index]
    states = (graph.values[source].call for source in value.sources[2:])
    names = [call.name.partition(" ")[0] for call in states if call.kind == STATE]
    return value.call.family != "sgd" and bool(
        {*names} - {"momentum_buffer", "velocity"} or not names
    )
