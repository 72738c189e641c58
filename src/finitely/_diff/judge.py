"""Goes through the pairs in order, and follows each jump to the outputs.

Each value carries its *noise*, the error that rounding has given it, and the jump that it descends
from. A later pair that agrees again *heals* a jump, so a wrong pairing or a rewrite does no harm.
Only a jump that reaches an output is a finding.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from finitely._diff import arguments, distances, jumps, rounding, sketches, updates
from finitely._diff.distances import Pair
from finitely._diff.graph import FEW, is_float
from finitely._diff.jumps import OTHER_CODE, RUINED, Jump, earliest
from finitely._diff.pairing import NONE, Pairs
from finitely._diff.rounding import Expected
from finitely._diff.values import GRADIENT, INPUT, MARKS, OUTSIDE, READ, STATE, UPDATE, WEIGHT

A, B = 0, 1
HEALED = 3  # times the likely error
FAR = 0.3  # Nothing can be said of values that rounding has taken further apart.
_CLEARLY = 8  # times nearer than the last pair that showed a jump
_FADE = 0.7  # of noise that a result does not show, from op to op
# What may have built up where nothing was measured, with half types and without.
_UNSEEN_HALVES, _UNSEEN = 0.1, 1e-4
_MAX_TOLERANCE = 0.05  # of a number that may have been through Python


class State(NamedTuple):
    noise: float = 0.0
    jump: Jump | None = None
    is_hidden: bool = False  # the jump does not show above the noise here, and may again


class Judge:
    def __init__(self, pairs: Pairs) -> None:
        self.pairs, self.a, self.b = pairs, pairs.a, pairs.b
        self.measured: dict[int, Pair] = {}  # by b
        self.brought: dict[int, float] = {}  # to each pair that no jump has reached
        self.flips: list[Pair] = []
        self.jumps: list[Jump] = []
        self.outputs: list[Pair] = []  # that were compared
        self._agreed = 0
        self._states: tuple[dict[int, State], dict[int, State]] = {}, {}
        self._read_errors: deque[float] = deque([0.0], maxlen=8)
        self._transposed: set[str] = set()  # b's names of weights
        self._unseen = _UNSEEN_HALVES if pairs.has_halves else _UNSEEN
        for pair in distances.measured(pairs):
            if not self._judge(pair):
                pairs.dissolve(pair.b)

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

    def finding(self) -> Jump | None:
        """The first jump that reaches an output."""
        if found := earliest(*(jump for jump in self.jumps if jump.output)):
            return found
        return earliest(*self._reaching_unpaired_outputs(), *self._drowned())

    def dead_ends(self) -> Iterator[Pair]:
        """Results that differ, and that nothing recorded uses. They may have been saved or kept."""
        for pair in self.measured.values():
            state = self._states[B][pair.b]
            differs = state.jump and not (state.is_hidden or state.jump.is_slight)
            if differs and self.a.is_dead_end(pair.a) and self.b.is_dead_end(pair.b):
                yield pair

    def _reaching_unpaired_outputs(self) -> Iterator[Jump]:
        """Outputs that have no pair, as when their shapes differ, cannot heal a jump."""
        theirs = {self.state(A, n).jump for n in self.a.outputs if self.pairs.in_b[n] == NONE}
        ours = {self.state(B, n).jump for n in self.b.outputs if self.pairs.in_a[n] == NONE}
        last = self.outputs[-1].b if self.outputs else NONE
        for jump in filter(None, theirs & ours):
            is_sure = jump.is_same_call or (not jump.is_healed and jump.pair.b > last)
            if is_sure and self.b.sizes[jump.pair.b] >= FEW:
                yield jump

    def _drowned(self) -> Iterator[Jump]:
        """A real difference may go into outputs whose rounding is larger still."""
        lasting = [jump for jump in self.jumps if jump.has_lasted and not jump.is_healed]
        ends = [pair.b for pair in self.outputs if not pair.is_identical]
        used = self.b.all_before(ends, range(len(self.b.values))) if lasting else set()
        for jump in lasting:
            if jump.pair.b in used and self.b.values[jump.pair.b].context.phase == "forward":
                jump.is_drowned = True
                yield jump

    def _inherited(self, side: int, index: int) -> tuple[Expected, Jump | None]:
        graph = (self.a, self.b)[side]
        value, known = graph.values[index], self._states[side]
        sources = value.sources[: 1 if value.call.kind in MARKS else None]
        states = [known.get(source) or self.state(side, source) for source in sources]
        expected = rounding.expected(graph, index, [state.noise for state in states])
        if value.call.kind == OUTSIDE:
            expected = rounding.exactly(self._unseen / OTHER_CODE)
        elif value.call.kind == INPUT and value.call.op != "DataLoader" and not states:
            expected = rounding.exactly(max(expected.safe, *self._read_errors))._replace(brought=0)
        return expected, earliest(*(state.jump for state in states))

    def _judge(self, pair: Pair) -> bool:
        """Returns false if the two turn out to be no pair."""
        theirs, their_jump = self._inherited(A, pair.a)
        ours, our_jump = self._inherited(B, pair.b)
        expected, jump = rounding.either(theirs, ours), earliest(their_jump, our_jump)
        kinds = self.a.values[pair.a].call.kind, self.b.values[pair.b].call.kind
        is_output = pair.a in self.a.outputs and pair.b in self.b.outputs
        if pair.rearranged is not None:
            if self._is_transposed(pair):
                pair = pair._replace(distance=pair.rearranged, error=pair.rearranged / 2)
            elif is_output or kinds[B] in (WEIGHT, INPUT):
                pair = pair._replace(rearranged=None)
            else:  # another layout, or only the same statistics
                return False
        if pair.is_identical:
            state = State()
        elif kinds == (UPDATE, UPDATE):
            state = self._judge_update(pair, jump)
        else:
            state = self._judge_value(pair, expected, jump)
        if state.jump and pair.b in self.pairs.by_value_alone:
            return False

        self.measured[pair.b] = pair
        self._states[A][pair.a] = self._states[B][pair.b] = state
        if state.jump is None or state.jump.is_slight:
            self._agreed += self.b.is_result(pair.b)
            if jump is None or jump.is_slight:
                self.brought[pair.b] = expected.brought
            if kinds[B] == READ:
                self._read_errors.append(pair.distance)
        if state.jump is None and jump is not None:
            jump.is_healed |= _has_gone(jump, pair) and not self.b.values[pair.b].call.position
        elif state.jump is not None and state.jump.pair.b == pair.b:
            state.jump.agreed = self._agreed
            self.jumps.append(state.jump)
        if is_output:
            self._output_reached(pair, None if state.is_hidden else state.jump)
        return True

    def _judge_value(self, pair: Pair, expected: Expected, jump: Jump | None) -> State:
        error, is_few = pair.error, self.b.sizes[pair.b] < FEW
        if jump is None or jump.is_slight:
            if jump is not None and error < 0.01 * jump.pair.error and not is_few:
                jump = None
            jump = earliest(jumps.find(self.pairs, pair, expected, self._tolerance()), jump)
        elif error <= self._limit_of_healing(pair, expected, jump):
            is_forward = self.b.values[pair.b].context.phase == "forward"
            if jump.has_lasted and is_forward and not is_few and not _has_gone(jump, pair):
                return State(min(error, expected.safe), jump, is_hidden=True)
            return State(min(error, expected.safe))
        elif self._starts_anew(pair):
            jump = Jump(pair, expected.brought, earlier=jump)

        if jump is not None and not jump.is_slight:
            # Under a loss scale, the rounding of a whole backward pass shows only in this.
            if (rest := self._unscaled(pair)) < min(error / 10, OTHER_CODE * expected.safe):
                return State(rest, jump)
            if not is_few and self.b.is_result(pair.b):
                jump.shown.append(pair)
            usual = expected.linear if jump.pair.b == pair.b else expected.safe
            # What rounding adds cannot be measured now, and must not grow to hide the jump.
            most = max(self._unseen / 3, 2 * jump.brought)
            return State(min(error, usual, most, expected.likely if is_few else most), jump)
        value = self.b.values[pair.b]
        if error and (expected.is_discrete or not is_float(value)):
            if value.call.kind not in MARKS and (self.flips or self._chooses_among_pairs(pair)):
                self.flips.append(pair)
            if not is_float(value) and value.dtype != "bool":
                return State(1.0, jump)  # as an index, it may lead anywhere
        hidden = min(expected.safe, expected.brought) if is_few else _FADE * expected.brought
        return State(max(error, hidden if is_few else min(hidden, 30 * error)), jump)

    def _chooses_among_pairs(self, pair: Pair) -> bool:
        """Only then is it known that the tie was near."""
        operands = self.b.operands(pair.b)
        return any(is_float(self.b.values[n]) and n in self.measured for n in operands)

    def _limit_of_healing(self, pair: Pair, expected: Expected, jump: Jump) -> float:
        limit = HEALED * expected.likely + expected.kink
        if self.b.values[pair.b].context.phase != "forward":
            return limit
        limit = min(limit, max(RUINED, HEALED * expected.brought))
        if self.b.sizes[pair.b] >= FEW or not jump.has_lasted:
            return limit
        # A few numbers may agree by chance, as the loss of an untrained model does. But they may
        # also have left out the rows that differ, such as those of padding.
        last = jump.shown[-1]
        bands = sketches.band_distances(self.a.sketch(last.a), self.b.sketch(last.b))
        is_used = self.b.sketch(last.b)["band_norms"] > 0
        is_everywhere = is_used.any() and np.quantile(bands[is_used], 0.25) > last.distance / 4
        return min(limit, last.error / (1000 if is_everywhere else 30))

    def _judge_update(self, pair: Pair, jump: Jump | None) -> State:
        theirs, ours = self.a.values[pair.a], self.b.values[pair.b]
        sources = [(A, n) for n in theirs.sources[1:]] + [(B, n) for n in ours.sources[1:]]
        states = [self.state(*source) for source in sources]
        noise = max(state.noise for state in states)
        options = arguments.differing(theirs.call, ours.call, self._tolerance())
        is_trusted = theirs.call.op == ours.call.op and not any(state.jump for state in states)
        change = updates.compare(self.a, self.b, pair, noise, is_trusted, bool(options))
        if change.error <= change.allowed:  # a weight that differed before still does
            olds = self.state(A, theirs.sources[0]), self.state(B, ours.sources[0])
            jump = earliest(*(old.jump for old in olds))
        elif jump is None or jump.is_slight or options:
            jump = Jump(pair._replace(distance=change.error), noise)
        return State(0.0 if jump and not jump.is_slight else pair.error, jump)

    def _tolerance(self) -> float:
        return min(8 * max(self._read_errors), _MAX_TOLERANCE)

    def _is_transposed(self, pair: Pair) -> bool:
        """Whether it is of a weight that the runs keep in different layouts."""
        theirs, ours = self.a.values[pair.a], self.b.values[pair.b]
        kind, name = ours.call.kind, ours.call.name.rpartition(" of ")[2]
        if kind not in (WEIGHT, GRADIENT, STATE, UPDATE):
            return False
        is_first_use = kind == WEIGHT and pair.b not in self.b.outputs
        is_alike = is_first_use and (pair.rearranged or 0) < self.pairs.chance
        if theirs.shape != ours.shape or is_alike:
            self._transposed.add(name)
            return True
        return bool(name) and name in self._transposed

    def _starts_anew(self, pair: Pair) -> bool:
        """A weight as it is first used, or a batch of other samples, tells more than its past."""
        theirs, ours = self.a.values[pair.a].call, self.b.values[pair.b].call
        if ours.kind == WEIGHT:
            return pair.b not in self.b.outputs and pair.a not in self.a.outputs
        return ours.kind == INPUT and bool(arguments.differing(theirs, ours))

    def _unscaled(self, pair: Pair) -> float:
        """The distance that is left if a constant factor is allowed."""
        if self.b.sizes[pair.b] < FEW or pair.rearranged is not None:
            return math.inf
        factor, rest = sketches.factor_between(self.a.sketch(pair.a), self.b.sketch(pair.b))
        return rest if factor else math.inf

    def _output_reached(self, pair: Pair, jump: Jump | None) -> None:
        a, b = self.a, self.b
        kind, is_few = b.values[pair.b].call.kind, b.sizes[pair.b] < FEW
        if jump and not _are_of_one_step(self.pairs, pair):
            return
        if jump and kind == GRADIENT and a.is_used(pair.a) and b.is_used(pair.b):
            # It may be unscaled later, and then the update tells.
            if is_few or pair.rearranged is not None:
                return
            if (rest := self._unscaled(pair)) < pair.distance / 10:
                pair, jump = pair._replace(distance=rest), None
        elif jump and kind == READ and is_few and a.reads_like(pair.a) != b.reads_like(pair.b):
            return  # the loss of a batch is not that of one of its parts
        self.outputs.append(pair)
        if jump is not None and jump.output is None:
            jump.output = pair


def _has_gone(jump: Jump, pair: Pair) -> bool:
    """Otherwise it may only have drowned in the noise."""
    return pair.error < (jump.shown or [jump.pair])[-1].error / _CLEARLY


def _are_of_one_step(pairs: Pairs, pair: Pair) -> bool:
    a, b = pairs.a, pairs.b
    if a.status.counts_steps and b.status.counts_steps:
        return a.step_of(pair.a) == b.step_of(pair.b)
    if b.values[pair.b].call.kind != GRADIENT:
        return True
    return pairs.in_b[a.operands(pair.a)[1]] in (NONE, b.operands(pair.b)[1])  # their weights
