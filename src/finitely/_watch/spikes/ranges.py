"""Keeps the recent losses and gradient norms, and says when one is far above them."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Collection
from statistics import median
from typing import NamedTuple

from finitely._watch.spikes.levels import Levels, by_module

_RECENT = 32  # steps
_WARM_UP = 8
_SPREADS = 5 * 1.4826  # five standard deviations, in median absolute deviations
_LOSS_FACTOR, _NORM_FACTOR = 3, 10  # the least that a spike is above the median
_ABOVE_HIGHEST = 2
# More spikes than these, in a row or in the recent steps, are a new level.
_IN_A_ROW, _IN_RECENT = 3, 8
_MAX_CALLS = 256  # the later calls of an accumulation window share one history


class Range(NamedTuple):
    usual: float
    limit: float


class Baseline(NamedTuple):
    """What a call is judged by. A range is None while too few values are known."""

    loss: Range | None
    norm: Range | None
    modules: dict[str, float]  # the usual result of `by_module`
    earlier_calls: float  # the weight of the window's earlier calls, if this call's is 1

    def loss_jumped(self, levels: Levels) -> bool:
        return self.loss is not None and levels.loss != 0 and levels.loss > self.loss.limit

    def norm_jumped(self, levels: Levels) -> bool:
        return self.norm is not None and levels.norm > self.norm.limit

    def is_exceeded_by(self, levels: Levels) -> bool:
        return self.loss_jumped(levels) or self.norm_jumped(levels)


def _range_of(values: Collection[float], factor: float) -> Range | None:
    if len(values) < _WARM_UP:
        return None
    usual, lowest, highest = median(values), min(values), max(values)
    if lowest < 0:  # a ratio says nothing about a loss that has either sign
        return Range(usual, highest + factor * max(highest - lowest, abs(usual)))
    spread = median(abs(math.log(value) - math.log(usual)) for value in values)
    ratio = max(factor, math.exp(min(_SPREADS * spread, 100)))
    return Range(usual, max(usual * ratio, highest * _ABOVE_HIGHEST))


class _History:
    """Of the calls at one position in their accumulation windows."""

    def __init__(self) -> None:
        self.losses: deque[float] = deque(maxlen=_RECENT)
        self.norms: deque[float] = deque(maxlen=_RECENT)
        self.latest: deque[Levels] = deque(maxlen=5)

    def add(self, levels: Levels) -> None:
        # A batch with nothing to learn from has zeros, which say nothing about the next one.
        for values, value in ((self.losses, levels.loss), (self.norms, levels.norm)):
            if value and math.isfinite(value):
                values.append(value)
        if 0 < levels.norm < math.inf:
            self.latest.append(levels)

    def is_plainly_usual(self, levels: Levels) -> bool:
        """Spares most calls the medians."""
        loss, norm = max(self.losses, default=math.inf), max(self.norms, default=math.inf)
        return levels.loss <= loss + abs(loss) / 2 and levels.norm <= norm * _ABOVE_HIGHEST

    def baseline(self, earlier_calls: float) -> Baseline:
        steps = [by_module(levels) for levels in self.latest]
        names = dict.fromkeys(name for step in steps for name in step)
        modules = {name: median(step.get(name, 0.0) for step in steps) for name in names}
        loss, norm = _range_of(self.losses, _LOSS_FACTOR), _range_of(self.norms, _NORM_FACTOR)
        return Baseline(loss, norm, modules, earlier_calls)


class Detector:
    """Its decisions rest only on numbers that all ranks share."""

    def __init__(self) -> None:
        self.earlier = 0.0  # the sum of the shares of the window's calls so far
        self._histories: defaultdict[int, _History] = defaultdict(_History)
        self._spiked: deque[bool] = deque([False], maxlen=_RECENT)  # for each step, this one last

    def step_begins(self) -> None:
        self.earlier = 0.0
        self._spiked.append(False)

    def judge(self, levels: Levels, call: int) -> Baseline | None:
        """The baseline that the call exceeds, if it is a spike."""
        if self._spiked[-1]:  # the gradients still hold that spike
            return None
        position, earlier = min(call, _MAX_CALLS), self.earlier
        self.earlier += levels.share
        history = self._histories[position]
        if not history.is_plainly_usual(levels):
            baseline = history.baseline(earlier / levels.share if levels.share else 0.0)
            if baseline.is_exceeded_by(levels):
                before = list(self._spiked)[:-1]
                if sum(before[-_IN_A_ROW:]) < _IN_A_ROW and sum(before) < _IN_RECENT:
                    self._spiked[-1] = True
                    return baseline
                self._histories.clear()
                self._spiked.extend([False] * _RECENT)
        self._histories[position].add(levels)
        return None
