"""The code of each run between the last agreement and a jump, and the op in it to blame."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

from finitely._diff import arguments, families, sketches
from finitely._diff.graph import Graph
from finitely._diff.judge import OTHER_CODE, Judge, Jump
from finitely._diff.pairing import NONE
from finitely._diff.values import COPY, MARKS, OP, RANDOM, VIEW, WEIGHT, Value

MAX_VALUES = 20_000  # of a stretch; the latest are kept


class Stretch(NamedTuple):
    """Values in order. The last is the one that differs."""

    members: list[int]
    agreed: list[int]  # what the members were made from
    own: list[int]  # the members whose like the other run has not


class Parting(NamedTuple):
    a: Stretch
    b: Stretch
    in_rows: tuple[float, float] | None = None  # the distance before and after, if found by rows


def of_jump(judge: Judge, jump: Jump) -> Parting:
    a, b, pairs = judge.a, judge.b, judge.pairs

    def agrees(own: int) -> bool:
        if own == NONE or own not in judge.measured:
            return False
        return judge.measured[own].rearranged is None or b.values[own].call.kind == WEIGHT

    theirs = _ancestors(a, jump.pair.a, lambda index: agrees(pairs.in_b[index]))
    ours = _ancestors(b, jump.pair.b, agrees)
    in_rows = None
    if found := _by_rows(judge, theirs[0], ours[0]):
        (x, y), agreeing, in_rows = found
        stop_a, stop_b = {*theirs[1], *agreeing.values()}, {*ours[1], *agreeing}
        theirs, ours = _ancestors(a, x, stop_a.__contains__), _ancestors(b, y, stop_b.__contains__)
    return Parting(
        Stretch(*theirs, _own(a, theirs[0], b, ours[0])),
        Stretch(*ours, _own(b, ours[0], a, theirs[0])),
        in_rows,
    )


def _ancestors(
    graph: Graph, last: int, stops: Callable[[int], bool]
) -> tuple[list[int], list[int]]:
    members, agreed, pending, seen = list[int](), list[int](), [-last], {last}
    while pending and len(members) < MAX_VALUES:
        members.append(index := -heapq.heappop(pending))
        value = graph.values[index]
        for source in value.sources[: 1 if value.call.kind in MARKS else None]:
            if source not in seen:
                seen.add(source)
                agreed.append(source) if stops(source) else heapq.heappush(pending, -source)
    return members[::-1], agreed


def _own(graph: Graph, members: list[int], other: Graph, theirs: list[int]) -> list[int]:
    """Casts and plain reshapes are left out, unless there is nothing else."""
    common = Counter(_signature(other, index) for index in theirs)
    own = []
    for index in members:
        if common[signature := _signature(graph, index)] > 0:
            common[signature] -= 1
        elif graph.values[index].call.kind not in MARKS:
            own.append(index)
    return [index for index in own if not _is_incidental(graph, index)] or [
        index for index in own if graph.values[index].call.family in families.RESHAPES
    ]


def _signature(graph: Graph, index: int) -> object:
    value = graph.values[index]
    call, sized = value.call, value.call.family in families.RESHAPES
    options = () if sized else tuple(sorted(call.arguments.items()))
    return call.kind, graph.families[index], options, call.position, line_of(value)


def _is_incidental(graph: Graph, index: int) -> bool:
    call = graph.values[index].call
    is_faithful = graph.bases[index] != index
    return (call.kind == COPY and is_faithful) or call.family in families.RESHAPES


def line_of(value: Value) -> tuple[str, str]:
    """Its text, which stays the same when a file is edited or moved."""
    context = value.context
    return context.place.source, context.inner.source if context.inner else ""


def _by_rows(
    judge: Judge, theirs: list[int], ours: list[int]
) -> tuple[tuple[int, int], dict[int, int], tuple[float, float]] | None:
    """Where shapes differ all along, as with a KV cache, the last or first rows may still match.

    Returns the first pair whose rows differ for good, the pairs that agree (a by b), and the
    distances before and after.
    """
    a, b = judge.a, judge.b
    for row, order in ((1, 1), (0, -1)):
        labels = _labelled(a, theirs[::order])
        agreeing, differing, before = dict[int, int](), dict[int, tuple[int, float]](), 0.0
        for label, own in _labelled(b, ours[::order]).items():
            if (other := labels.get(label)) is None or a.sizes[other] == b.sizes[own]:
                continue
            rows = a.sketch(other)["rows"][row], b.sketch(own)["rows"][row]
            distance = float(sketches.distance(*rows))
            noise = max(judge.state(0, other).noise, judge.state(1, own).noise, 1e-6)
            if distance > OTHER_CODE * noise:
                differing[own] = other, distance
            elif rows[1].any() and not b.is_constant[b.sketch_of[own]]:
                agreeing[own], before = other, max(before, distance)
        healed = _all_before(b, agreeing, ours)
        if agreeing and (lasting := sorted(differing.keys() - healed)):
            other, after = differing[lasting[0]]
            return (other, lasting[0]), agreeing, (before, after)
    return None


def _labelled(graph: Graph, members: list[int]) -> dict[object, int]:
    """For each op in each place, its last member."""
    found: dict[object, int] = {}
    for index in members:
        value = graph.values[index]
        if graph.is_result(index) and len(value.shape) > 1 and value.shape[-1] >= 4:
            place = (
                value.context.phase,
                value.context.module,
                value.context.inner or value.context.place,
            )
            found[place, graph.families[index], value.call.position, value.shape[-1]] = index
    return found


def _all_before(graph: Graph, ends: Collection[int], members: list[int]) -> set[int]:
    reached = set(ends)
    for index in reversed(members):
        if index in reached:
            reached.update(graph.values[index].sources)
    return reached


def with_other_arguments(a: Graph, b: Graph, parting: Parting) -> tuple[int, int] | None:
    """The first op that both stretches have, and call differently."""
    if a.status.framework != b.status.framework:
        ends = parting.a.members[-1], parting.b.members[-1]
        calls = a.values[ends[0]].call, b.values[ends[1]].call
        differs = any(not one.name.startswith("argument") for one in arguments.differing(*calls))
        return ends if differs and a.families[ends[0]] == b.families[ends[1]] else None
    if Counter(a.families[n] for n in parting.a.own) != Counter(
        b.families[n] for n in parting.b.own
    ):
        last = parting.a.members[-1:], parting.b.members[-1:]
        candidates = zip(*last, strict=True)
    else:
        candidates = zip(parting.a.own, parting.b.own, strict=True)
    for other, own in candidates:
        theirs, ours = a.values[other].call, b.values[own].call
        is_same_op = a.families[other] == b.families[own] and ours.family not in families.RESHAPES
        if is_same_op and arguments.differing(theirs, ours):
            return other, own
    return None


def suspect(graph: Graph, stretch: Stretch) -> int:
    """The op to name in a stretch of code that the other run does not have."""
    own = stretch.own or stretch.members[-1:]
    for kinds in ((RANDOM,), (OP, VIEW)):
        if found := [index for index in own if graph.values[index].call.kind in kinds]:
            return found[0]
    return own[0]
