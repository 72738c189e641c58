"""Pairs the values of two runs, with no map of layers.

Each value of `b`, in order, looks at a bounded number of values of `a`: those made by the same op
from paired operands, those with the same module or line, and those whose sketch is near. It takes
the best, and may take it from an earlier value that fitted worse. So the time is linear.
"""

from __future__ import annotations

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from finitely._diff import sketches
from finitely._diff.graph import FEW, Graph
from finitely._diff.values import (
    COPY,
    GRADIENT,
    INPUT,
    MARKS,
    OP,
    OUTSIDE,
    STATE,
    UPDATE,
    VIEW,
    WEIGHT,
)

NONE = -1
# What a match of structure is worth, in decades of distance.
_SAME_OPERANDS, _AN_OPERAND, _SAME_TURN, _SAME_LINE, _SAME_MODULE = 1.0, 0.6, 0.5, 0.4, 0.3
_BETTER = 0.25  # to take a value from another
_NEAR = 0.15  # the largest distance between values that have nothing else in common
_FAR = 0.5  # and between those that have only their module
_SIGNS, _TABLES = 12, 3  # Values whose sums have the same signs are looked up together.
# These pair only with their like. A weight that was rewritten counts as an update.
_OWN_CLASS = {*MARKS, WEIGHT, STATE, UPDATE}
_OF_WEIGHTS = WEIGHT, STATE, UPDATE, GRADIENT


class Pairs:
    def __init__(self, a: Graph, b: Graph) -> None:
        self.a, self.b = a, b
        self.in_b, self.in_a = [NONE] * len(a.values), [NONE] * len(b.values)
        self.by_value_alone: set[int] = set()  # of b
        self._distances: dict[int, float] = {}  # of b
        self._scores: dict[int, float] = {}  # of a
        self._cursor = 0  # where in `a` the last telling pair was
        self.has_halves = a.has_halves or b.has_halves
        self.chance = 0.03 if self.has_halves else 1e-4  # a distance that rounding may well give
        self._index: dict[object, list[int]] = defaultdict(list)
        for index, keys in _keys(a):
            operands = (_use(a, index, operand) for operand in set(a.operands(index)))
            for key in (*(key for key, _, _ in keys), *operands):
                self._index[key].append(index)
        for index, keys in _keys(b):
            self._pair(index, keys)
        for index in reversed(range(len(b.values))):
            self._pair_operands(index)

    def _pair(self, own: int, keys: list[tuple[object, float, int]]) -> None:
        a, b = self.a, self.b
        bonuses: dict[int, float] = {}
        for key, bonus, reach in keys:
            for other in self._nearby(key, reach):
                bonuses[other] = bonuses.get(other, 0.0) + bonus
        operands = [self.in_a[operand] for operand in b.operands(own)]
        if (latest := max(operands, default=NONE)) != NONE:
            for other in self._nearby(_use(b, own, latest), 3):
                is_same = a.operands(other) == operands
                bonuses[other] = bonuses.get(other, 0.0) + (
                    _SAME_OPERANDS if is_same else _AN_OPERAND
                )
        if not bonuses:
            return
        is_telling = b.sizes[own] >= FEW and not b.is_constant[b.sketch_of[own]]
        best, least = NONE, math.inf
        distances = dict(zip(bonuses, self._distances_to(own, list(bonuses)), strict=True))
        for other, bonus in bonuses.items():
            distance = distances[other]
            if not bonus and distance > (_NEAR if is_telling else self.chance):
                continue
            if (
                bonus <= _SAME_MODULE
                and distance > _FAR
                and b.values[own].call.kind in (OP, COPY, VIEW)
            ):
                continue
            score = math.log10(distance + 1e-7) * (1 if is_telling else 0.02) - bonus
            # Among equals, the next one wins.
            ahead = other - self._cursor
            score += 0.01 * math.log10(1 + abs(ahead)) + 0.03 * (ahead < 0)
            if score < least and score < self._scores.get(other, math.inf) - _BETTER:
                best, least = other, score
        if best == NONE:
            return
        self.dissolve(self.in_b[best])
        self.in_a[own], self.in_b[best], self._scores[best] = best, own, least
        self._distances[own] = distances[best]
        if not bonuses[best]:
            self.by_value_alone.add(own)
        if is_telling or bonuses[best] >= _AN_OPERAND:
            self._cursor = best

    def _nearby(self, key: object, reach: int) -> list[int]:
        members = self._index.get(key, [])
        middle = bisect.bisect(members, self._cursor)
        return members[max(middle - reach, 0) : middle + reach]

    def _distances_to(self, own: int, others: list[int]) -> list[float]:
        a, b = self.a, self.b
        rows, sketch = [a.sketch_of[other] for other in others], b.sketch_of[own]
        gaps = a.sums[rows] - b.sums[sketch]
        scale = np.maximum([a.norms[other] for other in others], max(b.norms[own], 1e-300))
        distances = np.fmin(sketches.norm(gaps) / scale, sketches.UNRELATED)
        if b.values[own].call.kind in _OF_WEIGHTS and b.sizes[own] >= FEW:
            # Frameworks differ in which way round they keep a matrix.
            measures = a.sketches["measures"][rows], b.sketches["measures"][sketch]
            rearranged = sketches.distance_in_any_order(*measures, scale)
            distances = np.where(
                (distances > _FAR) & (rearranged < self.chance), 3 * rearranged + 1e-6, distances
            )
        return distances.tolist()  # type: ignore[no-any-return]

    def _pair_operands(self, own: int) -> None:
        """The operands of a pair of ops are likely to be pairs too, however far apart they are."""
        a, b, other = self.a, self.b, self.in_a[own]
        if other == NONE or not _has_same_role(a, other, b, own):
            return
        theirs, ours = a.operands(other), b.operands(own)
        if b.values[own].call.kind == UPDATE:  # each optimizer has its own states
            theirs, ours = theirs[:2], ours[:2]
        for x, y in zip(theirs, ours, strict=True) if len(theirs) == len(ours) else ():
            if self.in_a[y] == x:
                self.by_value_alone.discard(y)
            elif a.is_pairable[x] and b.is_pairable[y] and _class_of(a, x) == _class_of(b, y):
                [distance] = self._distances_to(y, [x])
                rivals = [
                    one for one in (self.in_b[x], y) if one != NONE and self.in_a[one] != NONE
                ]
                if all(self._gives_way(rival, distance) for rival in rivals):
                    for rival in rivals:
                        self.dissolve(rival)
                    self.in_b[x], self.in_a[y], self._distances[y] = y, x, distance

    def _gives_way(self, own: int, distance: float) -> bool:
        """Whether its pair is no nearer than this, or may be chance."""
        held = self._distances[own]
        may_be_chance = own in self.by_value_alone and held > self.chance
        return may_be_chance or distance <= min(1.5 * held, _NEAR)

    def dissolve(self, own: int) -> None:
        if own != NONE and (other := self.in_a[own]) != NONE:
            self.in_a[own] = self.in_b[other] = NONE
            self.by_value_alone.discard(own)


def _class_of(graph: Graph, index: int) -> tuple[str, int]:
    """Only values of one class can be paired."""
    kind = graph.values[index].call.kind
    is_rewritten = kind == WEIGHT and index in graph.outputs
    return UPDATE if is_rewritten else kind if kind in _OWN_CLASS else "", graph.sizes[index]


def _has_same_role(a: Graph, other: int, b: Graph, own: int) -> bool:
    kinds = a.values[other].call.kind, b.values[own].call.kind
    return kinds == (UPDATE, UPDATE) or a.families[other] == b.families[own]


def _use(graph: Graph, index: int, operand: int) -> object:
    call = graph.values[index].call
    role = call.name.partition(" ")[0] if call.kind == STATE else call.position
    family = "" if call.kind == UPDATE else graph.families[index]
    return operand, _class_of(graph, index), family, role * (call.kind not in MARKS)


def _keys(graph: Graph) -> Iterator[tuple[int, list[tuple[object, float, int]]]]:
    """For each value: what to look it up by, what a match is worth, and how far to look."""
    bits = (graph.sums[:, : _SIGNS * _TABLES] > 0).reshape(-1, _TABLES, _SIGNS)
    signs = (bits @ (1 << np.arange(_SIGNS)) + (np.arange(_TABLES) << _SIGNS)).tolist()
    turns = Counter[object]()
    for index, value in enumerate(graph.values):
        if not graph.is_pairable[index]:
            continue
        call, context, own = value.call, value.context, _class_of(graph, index)
        keys: list[tuple[object, float, int]] = [(own, 0.0, 8)]
        if own[1] >= FEW:
            keys += [((own, table), 0.0, 2) for table in signs[graph.sketch_of[index]]]
        what = own, graph.families[index], context.phase, call.position
        if call.name:
            keys.append(((own, call.name), _SAME_TURN, 2))
            step = graph.step_of(index) if graph.status.counts_steps else None
            keys.append(((own, call.name, step), _SAME_TURN, 2))
        else:
            line = what, context.module, (context.inner or context.place).source
            keys.append((line, _SAME_LINE, 2))
            if context.module or call.family == "model" or call.kind in (INPUT, OUTSIDE):
                keys.append(((what, context.module), _SAME_MODULE, 2))
            turns[line, value.step] += 1
            keys.append(((line, value.step, turns[line, value.step]), _SAME_TURN, 1))
        yield index, keys
