"""One process of a record, indexed for comparison."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from finitely._core.limits import LIMITS
from finitely._diff import families, sketches
from finitely._diff.sketches import HIGH, LOW, Sketch
from finitely._diff.values import (
    COPY,
    GRADIENT,
    KEPT,
    MARKS,
    NO_SKETCH,
    OP,
    READ,
    RETURNED,
    UPDATE,
    VIEW,
    WEIGHT,
    Process,
    Value,
)

FEW = 16  # A value with fewer elements may agree with another by chance, or be a cancellation.


class Graph:
    def __init__(self, name: str, process: Process) -> None:
        self.name, (self.status, self.values, self.sketches) = name, process
        self.sums = self.sketches["sums"]
        self.sizes = [math.prod(value.shape) for value in self.values]
        self.families = [families.common(value.call.family) for value in self.values]
        self.sketch_of: list[int] = []  # a copy and a mark may share that of their source
        self.norms: list[float] = []  # the 2-norm, roughly
        self.is_pairable: list[bool] = []
        self.bases: list[int] = []  # what it is a copy or another order of, or else itself
        self._norms = sketches.norm(self.sums).tolist()
        for index, value in enumerate(self.values):
            self._add(index, value)
        self.outputs = self._outputs()
        for index, value in enumerate(self.values):
            if value.call.kind in (GRADIENT, KEPT) and index not in self.outputs:
                self.is_pairable[index] = False

    def _add(self, index: int, value: Value) -> None:
        kind, sketch, size = value.call.kind, value.sketch, self.sizes[index]
        source = value.sources[0] if value.sources else None
        is_alike = source is not None and self.sizes[source] == size
        shared = self.sketch_of[source] if source is not None and is_alike else NO_SKETCH
        if sketch == NO_SKETCH and kind in (COPY, WEIGHT, *MARKS):
            sketch = shared
        is_copy = kind == COPY and shared != NO_SKETCH and self._is_rounding(value, sketch, shared)
        norm = self._norms[sketch] if sketch != NO_SKETCH else 0.0
        if sketch == NO_SKETCH and source is not None:
            norm = self.norms[source] * math.sqrt(size / max(self.sizes[source], 1))
        is_moved = kind in (COPY, VIEW) and len(value.sources) == 1 and size > 0
        is_moved = is_moved and (sketch == NO_SKETCH or is_copy or (kind == COPY and shared < 0))
        self.sketch_of.append(sketch)
        self.norms.append(norm)
        self.is_pairable.append(sketch != NO_SKETCH and size > 0 and not is_copy)
        self.bases.append(self.bases[source] if is_moved and source is not None else index)

    def _is_rounding(self, value: Value, own: int, source: int) -> bool:
        """A cast may also overflow, or cut off fractions."""
        if own == source:
            return True
        unit = LIMITS[value.dtype].unit if value.dtype in LIMITS else 1e-6
        gap = self.sums[own] - self.sums[source]
        return bool(math.sqrt(gap @ gap) <= 2 * max(unit, 1e-7) * self._norms[source])

    def _outputs(self) -> set[int]:
        """The values by which a run is judged."""
        last_gradients: dict[object, int] = {}
        outputs, names = set[int](), set[str]()
        for index, value in enumerate(self.values):
            call = value.call
            if call.kind == GRADIENT:
                last_gradients[self.bases[value.sources[1]], value.step] = index
            elif call.kind == WEIGHT:
                outputs.update([index] * (call.name in names))
                names.add(call.name)
            elif call.kind in (UPDATE, READ) or (
                call.kind == RETURNED and call.family == "model" and not self.is_used(index)
            ):
                outputs.add(index)
        outputs.update(last_gradients.values())
        # What was left over before the last output is not what the run was for.
        last = max((n for n in outputs if self.values[n].call.kind != WEIGHT), default=-1)
        kept = (n for n, value in enumerate(self.values) if value.call.kind == KEPT)
        return outputs | {n for n in kept if self.values[n].sources[0] > last}

    def reads_like(self, index: int) -> int:
        """How often the line of this read reads a value in its step."""
        value = self.values[index]
        return self._reads[value.context.place.source, value.step]

    @cached_property
    def _reads(self) -> Counter[tuple[str, int]]:
        marks = (value for value in self.values if value.call.kind == READ)
        return Counter((value.context.place.source, value.step) for value in marks)

    @cached_property
    def _used(self) -> set[int]:
        used = set[int]()
        for index in reversed(range(len(self.values))):
            kind = self.values[index].call.kind
            if kind not in MARKS and (kind not in (COPY, VIEW) or index in used):
                used.update(self.values[index].sources)
        return used

    def is_used(self, mark: int) -> bool:
        """Whether an op has computed with what was marked."""
        return self.values[mark].sources[0] in self._used

    @cached_property
    def _judged(self) -> set[int]:
        return self.all_before(self.outputs, range(len(self.values)))

    def is_dead_end(self, index: int) -> bool:
        """Whether it is a result of the script's own, and neither an op nor an output has it."""
        call, context = self.values[index].call, self.values[index].context
        is_own = context.phase == "forward" and not (context.model or context.inner)
        is_result = call.kind == OP and not call.position and self.sizes[index] >= FEW
        return is_own and is_result and index not in self._used and index not in self._judged

    @cached_property
    def is_constant(self) -> list[bool]:
        """By sketch."""
        measures = self.sketches["measures"]
        return np.equal(measures[:, LOW], measures[:, HIGH]).tolist()  # type: ignore[no-any-return]

    @cached_property
    def has_halves(self) -> bool:
        kinds = {(value.dtype, value.call.computes_in) for value in self.values}
        return any(math or (dtype in LIMITS and LIMITS[dtype].bits < 24) for dtype, math in kinds)

    def sketch(self, index: int) -> Sketch:
        return self.sketches[self.sketch_of[index]]

    def step_of(self, index: int) -> int:
        """From the record's first step, since a run may have been resumed."""
        return self.values[index].step - self.values[0].step

    def rms(self, index: int) -> float:
        return self.norms[index] / math.sqrt(max(self.sizes[index], 1))

    def operands(self, index: int) -> list[int]:
        return [self.bases[source] for source in self.values[index].sources]

    def moves(self, index: int) -> Iterator[Value]:
        """The copies and views that lead back to its base."""
        while self.bases[index] != index:
            yield self.values[index]
            index = self.values[index].sources[0]

    def all_before(self, ends: Iterable[int], among: Sequence[int]) -> set[int]:
        """`ends`, and what they come from by way of `among`, which is in order."""
        reached = set(ends)
        for index in reversed(among):
            if index in reached:
                reached.update(self.values[index].sources)
        return reached

    def is_result(self, index: int) -> bool:
        """Whether it counts among the compared results."""
        return self.is_pairable[index] and self.values[index].call.kind not in MARKS


def is_float(value: Value) -> bool:
    return "float" in value.dtype or "complex" in value.dtype
