"""Compares a sample of a tensor with the same sample of its shadow."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from finitely._core.limits import LIMITS

Sample = NDArray[np.float64]

# Values this low are a mask, if the others are far smaller. They would hide all other error.
MASK = -9e3
_MASK_GAP = 10
# The relative error where the true value is exactly 0.
UNBOUNDED = 1e30


class Difference(NamedTuple):
    """`error`, `size`, `real_size` and `spread` are root mean squares."""

    elements: int = 0
    error: float = 0.0
    size: float = 0.0  # of the shadow
    real_size: float = 0.0
    spread: float = 0.0  # of the shadow, about its mean
    peak: float = 0.0
    flushed: float = 0.0  # the share that is 0 in the real run only
    is_finite: bool = True  # wherever the shadow is
    has_masks: bool = False  # they were left out

    @property
    def relative(self) -> float:
        if not self.error:
            return 0.0
        return min(self.error / self.size, UNBOUNDED) if self.size else UNBOUNDED


def rms(values: Sample) -> float:
    return math.sqrt(np.square(values).sum() / values.size) if values.size else 0.0


def compare(real: Sample, shadow: Sample) -> Difference:
    if not shadow.size:
        return Difference()
    low, high, has_masks = shadow.min(), shadow.max(), False
    if not (low > MASK and high < UNBOUNDED) and not (kept := unmasked(shadow)).all():
        return compare(real[kept], shadow[kept])._replace(has_masks=True)
    error = rms(real - shadow)
    if not (is_finite := math.isfinite(error)):  # an overflow has lost the whole value
        real = np.where(np.isfinite(real), real, 0)
        error = rms(real - shadow)
    return Difference(
        shadow.size,
        error,
        rms(shadow),
        rms(real),
        rms(shadow - shadow.sum() / shadow.size),
        float(max(high, -low)),
        max(int(np.count_nonzero(shadow) - np.count_nonzero(real)), 0) / shadow.size,
        is_finite,
        has_masks,
    )


def unmasked(shadow: Sample) -> NDArray[np.bool_]:
    kept = np.abs(shadow) < UNBOUNDED
    low = kept & (shadow <= MASK)
    if not (low.any() and (others := kept & ~low).any()):
        return kept
    return others if np.abs(shadow[others]).max() * _MASK_GAP < -shadow[low].max() else kept


def out_of_range(real: Sample, shadow: Sample, dtype: str) -> tuple[str, float]:
    """How values were too large or too small for the dtype, and the error that this made."""
    limits, kept = LIMITS[dtype], unmasked(shadow)
    real, shadow = real[kept], shadow[kept]
    sizes = np.abs(shadow)
    if (over := (sizes > limits.largest) & ~(np.abs(real) < limits.largest)).any():
        if np.isfinite(real[over]).all():
            return "saturation", rms(np.where(over, sizes - limits.largest, 0))
        return "overflow", rms(np.where(over, sizes, 0))
    step = limits.spacing(0)
    under = np.where(sizes < limits.least_normal, sizes, 0)
    return "underflow", rms(under - np.rint(under / step) * step)
