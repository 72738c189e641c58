"""Finds the jumps: pairs whose error is far above what operands and types explain.

Each value carries its *noise*, the error that rounding has given it, and the jump that it descends
from. A later pair that agrees again *heals* a jump, so a wrong pairing or a rewrite does no harm.
Only a jump that reaches an output is a finding.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from finitely._diff import arguments, distances, rounding, sketches, updates
from finitely._diff.distances import Pair
from finitely._diff.graph import FEW, Graph, is_float
from finitely._diff.pairing import NONE, Pairs
from finitely._diff.rounding import Expected
from finitely._diff.values import (
    COPY,
    GRADIENT,
    INPUT,
    MARKS,
    OUTSIDE,
    RANDOM,
    READ,
    RECEIVED,
    STATE,
    UPDATE,
    WEIGHT,
)

# A jump is this many times the expected error: between different code, and between two kernels
# for one op. One kernel can only amplify, which is a jump if it leaves the result this far off.
OTHER_CODE, OTHER_KERNEL, AMPLIFIED, RUINED = 6, 30, 15, 0.1
HEALED = 3
_FADE = 0.7  # of noise that a result does not show, from op to op
# What may have built up where nothing was recorded, with half types and without.
_UNSEEN_HALVES, _UNSEEN = 0.1, 1e-4


@dataclass(eq=False)
class Jump:
    pair: Pair
    brought: float
    agreed: int  # how many results had, before it
    is_same_call: bool = False  # the same op and arguments, on operands that are pairs
    is_slight: bool = False  # it is as small as rounding, but an argument explains it
    earlier: Jump | None = None  # for a weight: the jump in the code that prepared it
    is_healed: bool = False  # somewhere
    output: Pair | None = None  # the first that it reaches


class State(NamedTuple):
    noise: float = 0.0
    jump: Jump | None = None


class Judge:
    def __init__(self, pairs: Pairs) -> None:
        self.pairs, self.a, self.b = pairs, pairs.a, pairs.b
        self.measured: dict[int, Pair] = {}  # by b
        self.jumps: list[Jump] = []
        self.outputs: list[Pair] = []  # that were compared
        self.agreed = 0
        self.flips: list[Pair] = []
        self.unjudged: list[Pair] = []  # far apart, but so were their operands
        self.amplifier: tuple[float, Pair] | None = None
        self._states: tuple[dict[int, State], dict[int, State]] = {}, {}
        self._read_errors: deque[float] = deque([0.0], maxlen=8)
        self.is_same_system = _system(self.a) == _system(self.b)
        self._unseen = _UNSEEN_HALVES if self.a.has_halves or self.b.has_halves else _UNSEEN
        for pair in distances.measured(pairs):
            if (state := self._judge(pair)) is None:
                pairs.dissolve(pair.b)
            else:
                self.measured[pair.b] = pair
                self._states[0][pair.a] = self._states[1][pair.b] = state

    def state(self, side: int, index: int) -> State:
        """Of a value that has no pair, it follows from its sources."""
        graph, states, pending = (self.a, self.b)[side], self._states[side], [index]
        while pending:
            sources = graph.values[last := pending[-1]].sources
            if last in states:
                pending.pop()
            elif unknown := [source for source in sources if source not in states]:
                pending += unknown
            else:
                expected, jump = self._inherited(side, last)
                states[last] = State(expected.safe, jump)
        return states[index]

    def _inherited(self, side: int, index: int) -> tuple[Expected, Jump | None]:
        graph = (self.a, self.b)[side]
        value, known = graph.values[index], self._states[side]
        states = [known.get(source) or self.state(side, source) for source in value.sources]
        jumps = (state.jump for state in states[: 1 if value.call.kind in MARKS else None])
        noises = [state.noise for state in states]
        expected = rounding.expected(graph, index, noises)
        if value.call.kind == OUTSIDE:
            expected = Expected(*[self._unseen / OTHER_CODE] * 4, False)
        elif value.call.kind == INPUT and value.call.op != "DataLoader" and not states:
            error = max(expected.safe, *self._read_errors)  # it may have been through Python
            expected = Expected(0.0, error, error, error, False)
        return expected, _earliest(*jumps)

    def _judge(self, pair: Pair) -> State | None:
        """None if the two were paired for being near, and are not near enough."""
        (theirs, their_jump), (ours, our_jump) = (
            self._inherited(0, pair.a),
            self._inherited(1, pair.b),
        )
        expected = Expected(*map(max, theirs, ours))  # type: ignore[arg-type]
        jump, kind = _earliest(their_jump, our_jump), self.b.values[pair.b].call.kind
        is_output = pair.a in self.a.outputs and pair.b in self.b.outputs
        if pair.is_identical:
            state = State()
        elif kind == UPDATE:
            state = self._judge_update(pair, jump)
        elif pair.rearranged is not None and not (is_output and kind not in (WEIGHT, GRADIENT)):
            state = self._judge_value(pair._replace(error=pair.rearranged / 2), expected, jump)
        else:
            state = self._judge_value(pair, expected, jump)
        if state.jump and pair.b in self.pairs.by_value_alone:
            if state.jump.pair.b == pair.b:
                self.jumps.pop()
            return None
        if jump and state.jump is None and self.b.sizes[pair.b] > 1:
            jump.is_healed = True
        if state.jump is None:
            self.agreed += self.b.is_result(pair.b)
            if kind == READ:
                self._read_errors.append(pair.distance)
        if is_output and not (state.jump and self._is_doubtful(pair)):
            self.outputs.append(pair)
            if state.jump and state.jump.output is None:
                state.jump.output = pair
        return state

    def _judge_value(self, pair: Pair, expected: Expected, jump: Jump | None) -> State:
        value, error = self.b.values[pair.b], pair.error
        kink = max(
            rounding.kink_allowance(graph, index, expected.brought)
            for graph, index in ((self.a, pair.a), (self.b, pair.b))
        )
        if jump is None:
            jump = self._jump(pair, expected, kink)
        elif self._heals(jump, pair, HEALED * expected.likely + kink):
            return State(min(error, expected.safe))
        elif self._starts_anew(pair):
            jump = self._new_jump(pair, expected.brought, earlier=jump)
        if jump is not None:
            # Under a loss scale, the rounding of a whole backward pass shows only in this.
            rest = self._unscaled(pair)
            is_scaled = rest < min(error / 10, OTHER_CODE * expected.safe)
            return State(rest if is_scaled else min(error, expected.safe), jump)
        if value.call.kind not in MARKS:
            self._note_agreement(pair, expected)
        if not is_float(value) and value.dtype != "bool" and expected.is_discrete:
            return State(1.0)  # as an index, it may lead anywhere
        if self.b.sizes[pair.b] < FEW:
            return State(max(error, min(expected.safe, expected.brought)))
        return State(max(error, min(_FADE * expected.brought, 30 * error)))

    def _jump(self, pair: Pair, expected: Expected, kink: float) -> Jump | None:
        theirs, ours, error = self.a.values[pair.a], self.b.values[pair.b], pair.error
        brought, is_alike = expected.brought, self._has_paired_operands(pair)
        differing = []
        if is_alike and self.a.status.framework == self.b.status.framework:
            differing = arguments.differing(theirs.call, ours.call)
            if not arguments.differing(theirs.call, ours.call, 8 * max(self._read_errors)):
                brought, differing = max([brought, *(one.gap for one in differing)]), []
        safe = max(expected.safe, brought)
        is_same_call = is_alike and not differing and bool(ours.sources)
        is_same_call &= RANDOM not in (theirs.call.kind, ours.call.kind) or expected.is_discrete
        if not is_same_call or not brought or ours.call.kind in (RECEIVED, STATE):
            limit = OTHER_CODE * safe + kink
            if is_same_call and not is_float(ours) and self._is_a_tie(pair):
                limit = math.inf
        elif expected.is_discrete:
            limit = math.inf
        else:
            limit = self._limit_of_same_call(pair, expected._replace(safe=safe)) + kink
        if error > limit:
            return self._new_jump(pair, brought, is_same_call=is_same_call)
        is_plain = theirs.dtype == ours.dtype and is_float(ours) and ours.call.kind != STATE
        if is_plain and error > 4 * brought and any(one.gap > 0.1 for one in differing):
            # The result of another `eps` may be as near as rounding, and still not be rounding.
            is_numeric = all(isinstance(one.b, float | str) for one in differing)
            return self._new_jump(pair, brought, is_slight=True) if is_numeric else None
        return None

    def _limit_of_same_call(self, pair: Pair, expected: Expected) -> float:
        is_forward = self.b.values[pair.b].context.phase == "forward"
        limit = math.inf
        if pair.differs_in_kind:
            limit = OTHER_CODE * expected.linear
        elif is_forward and self.b.sizes[pair.b] >= FEW:
            limit = max(AMPLIFIED * max(expected.linear, expected.brought), RUINED)
        if not self.is_same_system:
            limit = min(limit, OTHER_KERNEL * expected.safe * (1 if is_forward else 4))
        return limit

    def _judge_update(self, pair: Pair, jump: Jump | None) -> State:
        a, b = self.a.values[pair.a], self.b.values[pair.b]
        sources = [(0, n) for n in a.sources[1:]] + [(1, n) for n in b.sources[1:]]
        noise = max(self.state(*source).noise for source in sources)
        options = arguments.differing(a.call, b.call, 8 * max(self._read_errors))
        is_same = a.call.op == b.call.op and self.a.status.framework == self.b.status.framework
        change = updates.compare(
            self.a, self.b, pair, noise, is_same_code=is_same, has_other_options=bool(options)
        )
        error = pair.error if pair.rearranged is None else pair.rearranged
        if change.error <= change.allowed:
            # A weight that differed before still does.
            jump = _earliest(self.state(0, a.sources[0]).jump, self.state(1, b.sources[0]).jump)
        elif jump is None:
            jump = self._new_jump(pair._replace(distance=change.error), noise)
        return State(0.0 if jump else error, jump)

    def _new_jump(self, pair: Pair, brought: float, **options: object) -> Jump:
        self.jumps.append(jump := Jump(pair, brought, self.agreed, **options))  # type: ignore[arg-type]
        return jump

    def _heals(self, jump: Jump, pair: Pair, limit: float) -> bool:
        if jump.is_slight:
            return pair.error < 0.01 * jump.pair.error and self.b.sizes[pair.b] >= FEW
        return pair.error <= limit

    def _starts_anew(self, pair: Pair) -> bool:
        """A weight as it is first used, or a batch of other samples, tells more than its past."""
        theirs, ours = self.a.values[pair.a].call, self.b.values[pair.b].call
        if ours.kind == WEIGHT:
            return pair.b not in self.b.outputs and pair.a not in self.a.outputs
        return ours.kind == INPUT and bool(arguments.differing(theirs, ours))

    def is_same_call(self, pair: Pair) -> bool:
        calls = self.a.values[pair.a].call, self.b.values[pair.b].call
        has_operands = bool(self.b.values[pair.b].sources) and calls[1].kind != RANDOM
        return has_operands and self._has_paired_operands(pair) and not arguments.differing(*calls)

    def _has_paired_operands(self, pair: Pair) -> bool:
        """And the same op. Each operand must also have been reordered in the same way."""
        a, b = self.a, self.b
        theirs, ours = a.values[pair.a].sources, b.values[pair.b].sources
        if a.families[pair.a] != b.families[pair.b] or len(theirs) != len(ours):
            return False
        return all(
            self.pairs.in_b[a.bases[x]] == b.bases[y] and _views(a, x) == _views(b, y)
            for x, y in zip(theirs, ours, strict=True)
        )

    def _is_a_tie(self, pair: Pair) -> bool:
        """Kernels break exact ties in their own ways. In a half type those are common."""
        value = self.b.values[pair.b]
        operand = self.b.values[value.sources[0]]
        has_values = value.call.position > 0
        return is_float(operand) and (has_values or rounding.unit(operand, 0) > 1e-4)

    def _unscaled(self, pair: Pair) -> float:
        """The distance that is left if a constant factor is allowed."""
        if self.b.sizes[pair.b] < FEW:
            return math.inf
        factor, rest = sketches.factor_between(self.a.sketch(pair.a), self.b.sketch(pair.b))
        return rest if factor else math.inf

    def _is_doubtful(self, pair: Pair) -> bool:
        """Whether two outputs that differ may not have been meant to be the same."""
        a, b = self.a.values[pair.a], self.b.values[pair.b]
        if b.call.kind == GRADIENT:  # it may be unscaled later
            is_scaled = self._unscaled(pair) < pair.distance / 10 or self.b.sizes[pair.b] < FEW
            return is_scaled and self.a.is_used(pair.a) and self.b.is_used(pair.b)
        if b.call.kind != READ or self.b.sizes[pair.b] >= FEW:
            return False
        # The loss of a batch is not that of one of its parts.
        counts = [g.reads[v.context.place.source, v.step] for g, v in ((self.a, a), (self.b, b))]
        return counts[0] != counts[1]

    def _note_agreement(self, pair: Pair, expected: Expected) -> None:
        is_discrete = expected.is_discrete or not is_float(self.b.values[pair.b])
        if is_discrete and pair.error and not expected.brought > 0.3:
            self.flips.append(pair)
        # A gradient may be nothing but rounding, as that of a bias before a norm is.
        if is_discrete or self.b.sizes[pair.b] < FEW or self.b.values[pair.b].context.phase != "forward":
            return
        if pair.error > 0.3:
            self.unjudged.append(pair)
        if expected.brought:
            gain = pair.error / expected.brought * (pair.error > 0.02)
            if gain > (self.amplifier[0] if self.amplifier else 3):
                self.amplifier = gain, pair

    def finding(self) -> Jump | None:
        """The first jump that reaches an output."""
        if found := _earliest(*(jump for jump in self.jumps if jump.output)):
            return found
        # If outputs have no pair, as when their shapes differ, nothing can show a jump to be healed.
        reached = [
            {self.state(side, index).jump for index in graph.outputs if partners[index] == NONE}
            for side, graph, partners in (
                (0, self.a, self.pairs.in_b),
                (1, self.b, self.pairs.in_a),
            )
        ]
        last = self.outputs[-1].b if self.outputs else NONE
        return _earliest(
            *(
                jump
                for jump in reached[0] & reached[1]
                if jump and not jump.is_healed and jump.pair.b > last
                if self.b.sizes[jump.pair.b] >= FEW
            )
        )


def _earliest(*jumps: Jump | None) -> Jump | None:
    return min(filter(None, jumps), key=lambda jump: jump.pair.b, default=None)


def _views(graph: Graph, index: int) -> list[object]:
    moves = graph.moves(index)
    return [(one.call.family, one.call.arguments) for one in moves if one.call.kind != COPY]


def _system(graph: Graph) -> object:
    environment = graph.status.environment
    return graph.status.framework, environment.torch, environment.paddle, environment.device
