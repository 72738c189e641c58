"""Sketches as a record stores them, and what can be estimated from them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finitely._kernels import sketches as raw
from finitely._kernels.sketches import BANDS, BUCKETS

Sketch = Any  # one element of `SKETCH`
Sketches = NDArray[Any]

_BAND_SUMS, _ROW_SUMS = 4, 16
# This is part of the stored format.
SKETCH = np.dtype(
    [
        ("sums", "<f8", BUCKETS),
        ("measures", "<f8", 4),  # the sum, the sum of magnitudes, the lowest and the highest
        ("hash", "<u8"),
        ("nans", "<u8"),
        ("extremes", "<u8"),
        ("bands", "<f4", (BANDS, _BAND_SUMS)),
        ("band_norms", "<f4", BANDS),
        ("rows", "<f4", (2, _ROW_SUMS)),  # the first and the last
    ]
)
TOTAL, MAGNITUDE, LOW, HIGH = range(4)

# The worst of 16 estimates from 4 sums each is up to this far above the truth.
_BAND_SPREAD = 2.5
_BAND_NOISE = 1e-6  # of their storage in float32
UNRELATED = 2.0  # the largest distance


def fold(segments: NDArray[np.float64]) -> Sketches:
    """From a stack of the kernels' results."""
    out, bands = np.zeros(len(segments), SKETCH), segments[:, :BANDS]
    totals = bands.sum(axis=1)
    out["sums"], out["measures"] = totals[:, :BUCKETS], totals[:, BUCKETS : raw.HASH]
    out["measures"][:, LOW] = bands[:, :, raw.LOW].min(axis=1)
    out["measures"][:, HIGH] = bands[:, :, raw.HIGH].max(axis=1)
    out["hash"] = totals[:, raw.HASH] % (1 << 32)
    out["nans"], out["extremes"] = totals[:, raw.NANS], totals[:, raw.EXTREMES]
    out["bands"] = bands[:, :, :BUCKETS] @ _merging(_BAND_SUMS)
    out["band_norms"] = norm(bands[:, :, :BUCKETS])
    out["rows"] = segments[:, BANDS:, :BUCKETS] @ _merging(_ROW_SUMS)
    return out


def _merging(count: int) -> NDArray[np.float64]:
    return np.eye(count)[np.arange(BUCKETS) % count]


def norm(sums: NDArray[Any]) -> Any:
    """Along the last axis. It estimates the 2-norm of the array, to about 9 %."""
    return np.sqrt(np.einsum("...i,...i->...", sums, sums, dtype=np.float64))


def distance(a: NDArray[Any], b: NDArray[Any]) -> Any:
    """Between signed sums, relative to the larger."""
    scale = np.maximum(np.maximum(norm(a), norm(b)), 1e-300)
    return np.fmin(norm(a - b) / scale, UNRELATED)


def distance_in_any_order(a: NDArray[Any], b: NDArray[Any], scale: Any) -> Any:
    """A rough distance between `measures`, which do not depend on the order of the values."""
    sizes, gaps = np.maximum(abs(a), abs(b)) + 1e-300, abs(a - b)
    of_ends = gaps[..., LOW:].max(axis=-1) / sizes[..., LOW:].max(axis=-1)
    of_totals = gaps[..., TOTAL] / (sizes[..., TOTAL] + scale)
    of_magnitudes = gaps[..., MAGNITUDE] / sizes[..., MAGNITUDE]
    return np.fmin(np.maximum(np.maximum(of_ends, of_totals), of_magnitudes), UNRELATED)


def band_distances(a: Sketches, b: Sketches) -> Any:
    """For each band. Each has its own scale, as one token may dwarf the rest, down to a limit."""
    norms = np.maximum(a["band_norms"], b["band_norms"])
    scale = np.maximum(norms, norm(norms)[..., None] / math.sqrt(BANDS) / 10) + 1e-300
    return np.nan_to_num(norm(a["bands"] - b["bands"]) / scale, posinf=0)


def errors(a: Sketches, b: Sketches) -> Any:
    """The distance, or if the difference lies in a few rows, more."""
    worst = (band_distances(a, b).max(axis=-1) - _BAND_NOISE) / _BAND_SPREAD
    return np.maximum(distance(a["sums"], b["sums"]), worst)


def factor_between(a: Sketch, b: Sketch) -> tuple[float, float]:
    """The factor that takes `a` nearest to `b`, and the distance that is left."""
    factor = float(a["sums"] @ b["sums"] / max(a["sums"] @ a["sums"], 1e-300))
    return factor, float(distance(a["sums"] * factor, b["sums"]))


def scalar(sketch: Sketch) -> float:
    """The value of an array of one element. An extreme one is known only by its kind."""
    value = float(sketch["measures"][TOTAL])
    return math.nan if sketch["nans"] else value * math.inf if sketch["extremes"] else value
