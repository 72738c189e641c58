"""Follows a tensor that is updated again and again, to see whether the updates arrive."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from finitely._core.limits import LIMITS, is_narrow
from finitely._precision.differences import Sample, rms
from finitely._precision.errors import MOSTLY

# In float32 a smaller update than this is lost only at the end of a descent.
_LEAST_IN_FLOAT32 = 1e-6


class Movement(NamedTuple):
    """Root mean squares, since the first update."""

    wanted: float
    real: float
    drift: float  # between the two
    size: float
    unmoved: float  # the share of the values that should have moved, and did not at all

    @property
    def lost(self) -> float:
        return 1 - self.real / self.wanted


class Drift:
    def __init__(self, dtype: str, real: Sample, ideal: Sample) -> None:
        self.dtype, self.writes = dtype, 0
        self._first = self._last = real, ideal
        self._roundings: tuple[float, ...] = ()  # of the last few writes

    def wrote(self, real: Sample, ideal: Sample, rounding: float | None = None) -> None:
        """`rounding` is the error of this one write, if that is known."""
        self.writes += 1
        self._last = real, ideal
        if rounding is not None:
            self._roundings = (*self._roundings[-3:], rounding)

    def movement(self) -> Movement:
        real, wanted = (now - first for now, first in zip(self._last, self._first, strict=True))
        kept = np.isfinite(real - wanted)
        real, wanted, should_move = real[kept], wanted[kept], kept & (wanted != 0)
        unmoved = np.count_nonzero(real[should_move[kept]] == 0) / max(should_move.sum(), 1)
        size = rms(self._last[0][should_move])
        return Movement(rms(wanted), rms(real), rms(real - wanted), size, float(unmoved))

    def has_drifted(self, movement: Movement, updates: int) -> bool:
        """With a master copy or Kahan's sum, the drift is never more than one write's rounding."""
        one_write = max(self._roundings, default=2 * LIMITS[self.dtype].unit * movement.size)
        matters = is_narrow(self.dtype) or movement.wanted >= _LEAST_IN_FLOAT32 * updates
        return matters and movement.drift > max(MOSTLY * movement.wanted, 2 * one_write)

    def is_stalled(self, movement: Movement, updates: int) -> bool:
        return self.has_drifted(movement, updates) and movement.real < MOSTLY * movement.wanted
