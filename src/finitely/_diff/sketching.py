"""Sketches tensors as they come. A device's results are fetched later, many at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from finitely._diff.sketches import Sketches, fold
from finitely._guard.framework import Framework, Stream, Tensor
from finitely._kernels import backends
from finitely._kernels.cpu.sketch import sketch_run
from finitely._kernels.namespace import namespace_of
from finitely._kernels.sketches import FIELDS, SEGMENTS, Parts, merge

BATCH = 256

_WIDE = "float16", "bfloat16", "float32", "float64"
# The narrowest float type that holds each value exactly. Any other integer goes to float64.
_EXACT = {"bool": "float16", "int8": "float16", "uint8": "float16", "int16": "float32"}


class Flat(NamedTuple):
    tensor: Tensor  # real and contiguous
    device: str  # its type, as `backends.select` takes it
    address: int  # if it is on the host


Flatten = Callable[[Tensor, str | None], Flat]  # it also casts, if given a type


def sketched_as(dtype: str) -> str | None:
    """The type to cast to, if any."""
    if dtype in _WIDE or "complex" in dtype:
        return None
    return "float32" if "float" in dtype else _EXACT.get(dtype, "float64")


class Sketcher:
    def __init__(self, framework: Framework, flatten: Flatten) -> None:
        self._framework, self._flatten = framework, flatten
        self._batch = np.empty((BATCH, SEGMENTS, FIELDS))
        self._address = self._batch.ctypes.data
        self._used = self.count = 0
        self._ahead: tuple[int | None, int] = None, 0  # a tensor's id, and its sketch
        self._has_extremes = True  # of the last that was sketched on the host
        self._done: list[Sketches] = []
        self.waiting: dict[
            tuple[Stream | None, object], dict[int, Parts]
        ] = {}  # by place in the batch

    def add(self, tensor: Tensor) -> int:
        """Returns the sketch's number."""
        if self._ahead[0] == id(tensor):
            return self._ahead[1]
        if self._used == BATCH:
            self._fold()
        shape, framework = tuple(tensor.shape), self._framework
        flat = self._flatten(tensor, sketched_as(framework.dtype_name(tensor)))
        size = math.prod(flat.tensor.shape)
        width = size // math.prod(shape[:-1]) if len(shape) > 1 else 0
        if flat.address and backends.cpu_kernels_chosen():
            out = self._address + self._used * self._batch.strides[0]
            self._has_extremes = sketch_run(
                framework.dtype_name(flat.tensor), flat.address, size, width, out
            )
        else:
            parts = backends.select_for_scans(flat.device).sketch(flat.tensor, width)
            stream = None if flat.address else framework.stream(flat.tensor)
            self.waiting.setdefault((stream, parts.floats.dtype), {})[self._used] = parts
        self._used += 1
        self.count += 1
        return self.count - 1

    def is_ordinary(self, tensor: Tensor) -> bool:
        """Sketch a result on the host before `add` asks for it, and say if none of it is extreme.

        That saves the guard a pass of its own.
        """
        self._ahead = None, 0
        number = self.add(tensor)
        self._ahead = id(tensor), number
        return not self._has_extremes

    def forget_ahead(self) -> None:
        self._ahead = None, 0

    def take(self) -> Sketches:
        """All since the last call."""
        self._fold()
        done, self._done = self._done, []
        return np.concatenate(done)

    def _fold(self) -> None:
        with np.errstate(all="ignore"):
            for (stream, _), waiting in self.waiting.items():
                with stream.entered() if stream else nullcontext():
                    self._fetch(waiting)
            self._done.append(fold(self._batch[: self._used]))
        self.waiting.clear()
        self._used = 0

    def _fetch(self, waiting: dict[int, Parts]) -> None:
        _, *fields = zip(*waiting.values(), strict=True)
        concat = namespace_of(fields[0][0]).concat
        floats, integers = (self._framework.values(concat(field)) for field in fields)
        start = 0
        for place, parts in waiting.items():
            own = slice(start, start := start + len(parts.segments))
            merge(parts.segments, floats[own], integers[own], self._batch[place])
