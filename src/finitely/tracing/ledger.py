"""The trail of every non-finite element, kept by storage so that views and writes share it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import as_strided

from finitely.kernels.formats import INF, NAN
from finitely.tracing.framework import Array, Region
from finitely.tracing.trails import Exchange, Trail

# Twice this, and a few operands' worth of it, still fit the scores of `propagation`.
MOST_TRAILS = 32


@dataclass
class Shadow:
    """The record of one storage.

    Element `i` has `trails[labels[i] - 1]`, or no trail if its label is 0. With no labels,
    every bad element has the one trail. A float's label means nothing while it is finite.
    """

    trails: list[Trail]
    kinds: int
    itemsize: int
    labels: Array | None = None
    tested: bool = False  # holds the outcome of a test on bad values, not the values
    untouched: int | None = None  # the bad elements of fresh memory, until an op writes to it

    def copy(self) -> Shadow:
        return replace(self, labels=None if self.labels is None else self.labels.copy())

    def labels_of(self, region: Region) -> Array | None:
        if self.labels is None:
            return None
        if len(self.labels) < region.capacity:  # the storage has grown
            self.labels = np.pad(self.labels, (0, region.capacity - len(self.labels)))
        return as_strided(self.labels[region.offset :], region.shape, region.strides)


@dataclass
class Stain:
    """The bad elements of one tensor. `kinds` is 0 for integers that came of bad floats."""

    values: Array
    kinds: int
    trails: list[Trail]
    labels: Array | None = None

    @cached_property
    def bad(self) -> Array:
        if self.kinds:
            return non_finite(self.values, self.kinds)
        return np.ones(self.values.shape, bool) if self.labels is None else self.labels != 0

    @cached_property
    def nan(self) -> Array:
        if not self.kinds & INF:
            return self.bad
        return np.isnan(self.values) if self.kinds & NAN else np.zeros(self.values.shape, bool)

    def frozen(self) -> Stain:
        """A copy that an in-place op will not change."""
        labels = None if self.labels is None else self.labels.copy()
        return Stain(self.values.copy(), self.kinds, self.trails, labels)

    def present(self, mask: Array) -> list[Trail]:
        """The trails of the elements in `mask`."""
        if self.labels is None:
            return self.trails if mask.any() else []
        return [self.trails[n - 1] for n in np.flatnonzero(np.bincount(self.labels[mask])) if n]

    def culprit(self, counts: Callable[[Trail, bool], bool] = lambda *_: True) -> Trail | None:
        """The heaviest trail that `counts`, which is also told whether the elements are NaN."""
        candidates = [
            (trail.birth.chosen, is_nan, trail.weight, trail)
            for is_nan, mask in ((True, self.nan), (False, self.bad & ~self.nan))
            for trail in self.present(mask)
            if counts(trail, is_nan)
        ]
        return max(candidates, key=lambda entry: entry[:3])[3] if candidates else None


def non_finite(values: Array, kinds: int) -> Array:
    if values.dtype.name in ("float16", "bfloat16"):  # NumPy would convert each element
        exponent = 0x7C00 if values.dtype.name == "float16" else 0x7F80
        return np.asarray(values.view(np.uint16) & exponent == exponent)
    return np.asarray(np.isnan(values) if kinds == NAN else ~np.isfinite(values))


class Ledger:
    def __init__(self) -> None:
        self.shadows: dict[int, Shadow] = {}
        self.awaited: dict[int, Exchange] = {}  # last filled by another rank
        self._watchers: dict[int, weakref.ref[object]] = {}

    def find(self, region: Region) -> Shadow | None:
        shadow = self.shadows.get(region.key)
        if shadow is None or shadow.itemsize == region.itemsize:
            return shadow
        # Viewed as another type, as by `view_as_real`: the elements no longer line up.
        heaviest = max(shadow.trails, key=lambda trail: trail.weight)
        return Shadow([heaviest], shadow.kinds, region.itemsize, tested=shadow.tested)

    def keep(self, key: int, storage: object, shadow: Shadow) -> None:
        self._watch(key, storage)
        self.shadows[key] = shadow

    def awaits(self, key: int, storage: object, exchange: Exchange) -> None:
        self.forget(key)
        self._watch(key, storage)
        self.awaited[key] = exchange

    def _watch(self, key: int, storage: object) -> None:
        self._watchers[key] = weakref.ref(storage, lambda _: self.forget(key))

    def forget(self, key: int) -> None:
        self.shadows.pop(key, None)
        self.awaited.pop(key, None)
        self._watchers.pop(key, None)

    def write(self, region: Region, stain: Stain) -> None:
        """Record that `region` now holds the bad elements of `stain`."""
        old = None if region.whole else self.find(region)
        if old is not None and old.tested:
            old = None
        trails = merged([*(old.trails if old else ()), *stain.trails])
        shadow = Shadow(
            list(trails.values()), stain.kinds | (old.kinds if old else 0), region.itemsize
        )
        if len(trails) > 1 or not stain.kinds:
            position = {key: label for label, key in enumerate(trails, 1)}

            def relabelled(among: Sequence[Trail], labels: Array | None) -> Array:
                table = np.array([0, *(position[trail.key] for trail in among)], np.uint8)
                return table[1 if labels is None else labels]

            shadow.labels = np.zeros(region.capacity, np.uint8)
            if old is not None:
                kept = None if old.labels is None else old.labels[: region.capacity]
                shadow.labels[: None if kept is None else len(kept)] = relabelled(old.trails, kept)
            view = shadow.labels_of(region)
            assert view is not None
            view[...] = relabelled(stain.trails, stain.labels)
            _prune(shadow)
        self.keep(region.key, region.storage, shadow)


def merged(trails: Sequence[Trail]) -> dict[object, Trail]:
    """The heaviest trail of each key."""
    return {trail.key: trail for trail in sorted(trails, key=lambda trail: trail.weight)}


def _prune(shadow: Shadow) -> None:
    """Bound the trails of a storage: drop the unused, then let one stand for each line's."""
    if len(shadow.trails) <= MOST_TRAILS or shadow.labels is None:
        return
    used = [label for label in np.flatnonzero(np.bincount(shadow.labels)) if label]
    crowded = len(used) > MOST_TRAILS // 2
    table = np.zeros(len(shadow.trails) + 1, np.uint8)
    kept: list[Trail] = []
    labels: dict[object, int] = {}
    for label in reversed(used):  # heaviest first
        trail = shadow.trails[label - 1]
        key = (trail.birth.key, trail.deliberate) if crowded else label
        if key not in labels and len(kept) < MOST_TRAILS:
            kept.append(trail)
            labels[key] = len(kept)
        table[label] = labels.get(key, 1)
    shadow.trails, shadow.labels = kept or shadow.trails[:1], table[shadow.labels]
