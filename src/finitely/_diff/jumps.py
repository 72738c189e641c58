"""Says whether a pair's error is a *jump*: far above what its operands and its type explain."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from finitely._diff import arguments, rounding
from finitely._diff.distances import Pair
from finitely._diff.graph import FEW, Graph, is_float
from finitely._diff.pairing import Pairs
from finitely._diff.rounding import Expected
from finitely._diff.values import COPY, RANDOM, RECEIVED, STATE, UPDATE

# A jump is this many times the expected error: between different code, and between two kernels
# for one op. One kernel can only amplify, which is a jump if it leaves the result this far off.
OTHER_CODE, OTHER_KERNEL, AMPLIFIED, RUINED = 6, 30, 15, 0.1


@dataclass(eq=False)
class Jump:
    pair: Pair
    brought: float  # by the operands
    is_same_call: bool = False  # the same op and arguments, on operands that are pairs
    is_slight: bool = False  # it is as small as rounding, but an argument explains it
    earlier: Jump | None = None  # for a weight or a batch: the jump in the code that made it
    agreed: int = 0  # how many results had, before it
    shown: list[Pair] = field(default_factory=list)  # the tensors that it has reached
    is_healed: bool = False  # somewhere
    is_drowned: bool = False  # in rounding, on its way to the outputs
    output: Pair | None = None  # the first that it reaches

    @property
    def has_lasted(self) -> bool:
        """A wrong pairing does not."""
        return len(self.shown) >= 5

    @property
    def is_real(self) -> bool:
        return self.is_same_call or self.has_lasted or not self.is_healed


def earliest(*jumps: Jump | None) -> Jump | None:
    return min(filter(None, jumps), key=lambda jump: (jump.is_slight, jump.pair.b), default=None)


def find(pairs: Pairs, pair: Pair, expected: Expected, tolerance: float) -> Jump | None:
    """Arguments within `tolerance` may have been computed from what the script has read."""
    a, b = pairs.a, pairs.b
    theirs, ours = a.values[pair.a], b.values[pair.b]
    brought, is_alike = expected.brought, _has_paired_operands(pairs, pair)
    differing = arguments.differing(theirs.call, ours.call) if is_alike else []
    if all(one.gap <= tolerance for one in differing):
        brought, differing = max([brought, *(one.gap for one in differing)]), []
    expected = expected._replace(safe=max(expected.safe, brought), brought=brought)
    is_same_call = is_alike and not differing and bool(ours.sources)
    is_same_call &= RANDOM not in (theirs.call.kind, ours.call.kind) or expected.is_discrete

    if is_same_call and (expected.is_discrete or _is_a_tie(b, pair.b)):
        return None
    limit = OTHER_CODE * expected.safe
    if is_same_call and brought and ours.call.kind not in (RECEIVED, STATE):
        limit = _limit_of_same_call(pairs, pair, expected)
    if pair.error > limit + expected.kink:
        return Jump(pair, brought, is_same_call)
    # The result of another `eps` may be as near as rounding, and still not be rounding.
    is_plain = theirs.dtype == ours.dtype and is_float(ours) and ours.call.kind != STATE
    is_explained = any(one.gap > 0.1 and isinstance(one.b, float | str) for one in differing)
    if is_plain and is_explained and pair.error > 4 * brought:
        return Jump(pair, brought, is_slight=True)
    return None


def _limit_of_same_call(pairs: Pairs, pair: Pair, expected: Expected) -> float:
    b = pairs.b
    is_forward, limit = b.values[pair.b].context.phase == "forward", math.inf
    if pair.differs_in_kind:
        limit = OTHER_CODE * expected.linear
    elif is_forward and b.sizes[pair.b] >= FEW:
        limit = max(AMPLIFIED * max(expected.linear, expected.brought), RUINED)
    if not is_same_system(pairs.a, b):
        # Backward kernels subtract, and it is not known by how much that cancels.
        limit = min(limit, OTHER_KERNEL * expected.safe * (1 if is_forward else 4))
    return limit


def is_same_system(a: Graph, b: Graph) -> bool:
    """Whether one op runs the same kernel in both."""
    theirs, ours = (
        (one.framework, one.environment.torch, one.environment.paddle, one.environment.device)
        for one in (a.status, b.status)
    )
    return theirs == ours


def is_same_call(pairs: Pairs, pair: Pair) -> bool:
    theirs, ours = pairs.a.values[pair.a], pairs.b.values[pair.b]
    return (
        bool(ours.sources)
        and ours.call.kind not in (RANDOM, STATE, UPDATE)
        and _has_paired_operands(pairs, pair)
        and not arguments.differing(theirs.call, ours.call)
    )


def _has_paired_operands(pairs: Pairs, pair: Pair) -> bool:
    """And the same op. Each operand must also have been reordered in the same way."""
    a, b = pairs.a, pairs.b
    theirs, ours = a.values[pair.a].sources, b.values[pair.b].sources
    if a.families[pair.a] != b.families[pair.b] or len(theirs) != len(ours):
        return False
    return all(
        pairs.in_b[a.bases[x]] == b.bases[y] and _views(a, x) == _views(b, y)
        for x, y in zip(theirs, ours, strict=True)
    )


def _views(graph: Graph, index: int) -> list[object]:
    moves = graph.moves(index)
    return [(one.call.family, one.call.arguments) for one in moves if one.call.kind != COPY]


def _is_a_tie(graph: Graph, index: int) -> bool:
    """Kernels break exact ties in their own ways. In a half type those are common."""
    value = graph.values[index]
    operand = graph.values[value.sources[0]]
    if value.dtype != "int64" or not is_float(operand):
        return False
    return value.call.position > 0 or rounding.unit(operand, 0) > 1e-4
