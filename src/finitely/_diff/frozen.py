"""Finds a weight that one run alone trains, when no later result shows that."""

from __future__ import annotations

from typing import NamedTuple

from finitely._diff.distances import Pair
from finitely._diff.graph import FEW, Graph
from finitely._diff.judge import Judge
from finitely._diff.values import GRADIENT, UPDATE, WEIGHT


class Frozen(NamedTuple):
    weight: Pair
    is_trained_in_a: bool
    output: int  # its gradient or its update, in the run that has one


def find(judge: Judge) -> Frozen | None:
    a, b = judge.a, judge.b
    theirs, ours = _training(a), _training(b)
    # A run that has no gradients is not meant to train, and one that was cut short had no time to.
    if not (theirs and ours and all(g.status.is_finished and g.status.is_complete for g in (a, b))):
        return None
    for pair in judge.measured.values():
        x, y = a.values[pair.a].call, b.values[pair.b].call
        is_sure = x.name == y.name or not (
            b.sizes[pair.b] < FEW or b.is_constant[b.sketch_of[pair.b]]
        )
        # Outside a module it may only be copied into a fused weight.
        is_sure &= bool(a.values[pair.a].context.model and b.values[pair.b].context.model)
        if x.kind == y.kind == WEIGHT and is_sure and pair.b in judge.brought:
            in_a, in_b = theirs.get(x.name, {}), ours.get(y.name, {})
            if bool(in_a) != bool(in_b) and (output := _first(in_a or in_b)) is not None:
                return Frozen(pair, bool(in_a), output)
            for one, other in ((in_a, in_b), (in_b, in_a)):
                if UPDATE in one and list(other) == [GRADIENT]:
                    return Frozen(pair, one is in_a, one[UPDATE])
    return None


def _first(outputs: dict[str, int]) -> int | None:
    return outputs.get(GRADIENT, outputs.get(UPDATE))


def _training(graph: Graph) -> dict[str, dict[str, int]]:
    """For each weight, its first output of each kind. Empty if the run has no gradient."""
    found: dict[str, dict[str, int]] = {}
    for index in sorted(graph.outputs):
        if (call := graph.values[index].call).name:
            found.setdefault(call.name, {}).setdefault(call.kind, index)
    return found if any(GRADIENT in kinds for kinds in found.values()) else {}
