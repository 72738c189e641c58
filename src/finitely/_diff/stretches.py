"""The code of each run between the last agreement and a jump, and the op in it to blame."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable
from difflib import SequenceMatcher
from typing import NamedTuple

from finitely._diff import arguments, families, sketches
from finitely._diff.graph import Graph
from finitely._diff.judge import Judge
from finitely._diff.jumps import OTHER_CODE, Jump
from finitely._diff.values import COPY, MARKS, OP, RANDOM, WEIGHT

MAX_VALUES = 20_000  # of a stretch; the latest are kept
_MAX_ALIGNED = 200


class Stretch(NamedTuple):
    """Values in order. The last is the one that differs."""

    members: list[int]
    agreed: list[int]  # what the members were made from
    own: list[int]  # the members whose like the other run has not
    suspect: int  # the one to name


class Parting(NamedTuple):
    a: Stretch
    b: Stretch
    in_rows: tuple[float, float] | None = None  # the distance before and after, if found by rows

    @property
    def ends(self) -> tuple[int, int]:
        return self.a.members[-1], self.b.members[-1]


def of_jump(judge: Judge, jump: Jump) -> Parting:
    a, b, pairs = judge.a, judge.b, judge.pairs

    theirs = _ancestors(a, jump.pair.a, lambda index: pairs.in_b[index] in judge.measured)
    ours = _ancestors(b, jump.pair.b, judge.measured.__contains__)
    in_rows = None
    if found := _by_rows(judge, theirs[0], ours[0]):
        (x, y), agreeing, in_rows = found
        stop_a, stop_b = {*theirs[1], *agreeing.values()}, {*ours[1], *agreeing}
        theirs, ours = _ancestors(a, x, stop_a.__contains__), _ancestors(b, y, stop_b.__contains__)
    own_a, own_b = _own(a, theirs[0], b, ours[0]), _own(b, ours[0], a, theirs[0])
    return Parting(
        Stretch(*theirs, own_a, _suspect(a, own_a or theirs[0][-1:], b, own_b)),
        Stretch(*ours, own_b, _suspect(b, own_b or ours[0][-1:], a, own_a)),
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
    common = {_signature(other, index) for index in theirs}
    ops = (index for index in members if graph.values[index].call.kind not in (*MARKS, WEIGHT))
    own = [index for index in ops if _signature(graph, index) not in common]
    return [index for index in own if not _is_incidental(graph, index)] or [
        index for index in own if graph.values[index].call.family in families.RESHAPES
    ]


def _signature(graph: Graph, index: int) -> tuple[object, ...]:
    """The op, and the text of its line, which stays the same when a file is edited or moved."""
    value = graph.values[index]
    call, context = value.call, value.context
    options = () if call.family in families.RESHAPES else tuple(call.arguments.items())
    line = context.place.source, context.inner and context.inner.source
    return graph.families[index], options, line


def _suspect(graph: Graph, own: list[int], other: Graph, theirs: list[int]) -> int:
    """The last op on the first line that computes something which the other run does not."""
    ops = [
        list(dict.fromkeys(_signature(one, index)[:2] for index in some))[:_MAX_ALIGNED]
        for one, some in ((graph, own), (other, theirs))
    ]
    blocks = SequenceMatcher(None, ops[0], ops[1], autojunk=False).get_matching_blocks()
    matched = {op for start, _, size in blocks for op in ops[0][start : start + size]}
    left = [index for index in own if _signature(graph, index)[:2] not in matched] or own
    computed = (n for n in left if graph.values[n].call.kind == OP and graph.values[n].sources)
    context = graph.values[next(computed, left[0])].context
    return max(index for index in left if graph.values[index].context == context)


def _is_incidental(graph: Graph, index: int) -> bool:
    call = graph.values[index].call
    is_faithful = graph.bases[index] != index
    return (call.kind == COPY and is_faithful) or call.family in families.RESHAPES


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
        healed = b.all_before(agreeing, ours)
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


def with_other_arguments(a: Graph, b: Graph, parting: Parting) -> tuple[int, int] | None:
    """The first op that both stretches have, and call differently."""
    theirs, ours = (
        Counter(map(g.families.__getitem__, one.own)) for g, one in ((a, parting.a), (b, parting.b))
    )
    candidates = [*zip(parting.a.own, parting.b.own, strict=True)] if theirs == ours else []
    candidates.append(parting.ends)
    for other, own in candidates:
        calls = a.values[other].call, b.values[own].call
        is_same_op = a.families[other] == b.families[own] not in families.RESHAPES
        if is_same_op and arguments.differing(*calls):
            return other, own
    return None


def first_draw(graph: Graph, stretch: Stretch) -> int | None:
    """Of random numbers. Those that a weight came from are left out."""
    draws = [index for index in stretch.members if graph.values[index].call.kind == RANDOM]
    weights = [index for index in stretch.members if graph.values[index].call.kind == WEIGHT]
    of_weights = graph.all_before(weights, stretch.members)
    return next((index for index in draws if index not in of_weights), None)
