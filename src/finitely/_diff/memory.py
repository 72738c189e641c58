"""Knows which recorded value each tensor holds, through views and writes in place."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from finitely._diff.journal import Action, Journal
from finitely._diff.values import COPY, INPUT, OUTSIDE, VIEW
from finitely._guard.context import OpContext
from finitely._guard.framework import Framework, Region, Tensor

# A larger input may be a whole dataset, on disk. Only what is taken from it is sketched.
MAX_INPUT = 1 << 26


class Held(NamedTuple):
    number: int
    has_sketch: bool
    is_owed: bool = False  # it gets a sketch if an op reads it


@dataclass(slots=True)
class Storage:
    """`last` is the value that all of its contents come from, if that was recorded."""

    last: int | None = None
    writer: tuple[Action, OpContext] | None = None  # what a view that is not in `views` is
    views: dict[object, Held] = field(default_factory=dict)
    has_garbage: bool = False  # a part of it may never have been written
    name: str = ""  # if it is a weight's
    is_changed: bool = True  # since it was last used as a weight
    unused: Callable[[], Tensor | None] | None = None  # a result that nothing has read
    base: Callable[[], Tensor | None] | None = None  # what its first view was taken of
    reference: object = None


class Memory:
    def __init__(self, framework: Framework, journal: Journal, sees_frees: bool) -> None:
        self._framework, self._journal, self._sees_frees = framework, journal, sees_frees
        self.storages: dict[int, Storage] = {}
        self.has_gaps = False  # so a storage that is not known may come from ops

    def parts(self, nest: object) -> list[Tensor]:
        """Those that have elements."""
        return [part for part in self._framework.parts(nest) if 0 not in part.shape]

    def find(self, tensor: Tensor) -> tuple[Storage, Region]:
        region, storages = self._framework.region(tensor), self.storages
        if (storage := storages.get(key := region.key)) is None:
            storage = storages[key] = Storage()
            if self._sees_frees:
                storage.reference = weakref.ref(region.storage, lambda _: storages.pop(key, None))
        return storage, region

    def forget(self, tensor: Tensor) -> None:
        self.storages.pop(self._framework.key(tensor), None)

    def read(self, tensor: Tensor, at: OpContext, sketch: bool = True) -> Held:
        """The value that an operand holds. If it is new, it is recorded."""
        storage, region = self.find(tensor)
        storage.unused = None
        held = storage.views.get(view := _view_of(region))
        if held is None or (held.is_owed and sketch):
            action, made_at = storage.writer or (_FROM_OUTSIDE[self.has_gaps], at)
            sources = [held.number] if held else [] if storage.last is None else [storage.last]
            if (is_new := not sources) and not _is_bytes(region):
                sketch = not storage.has_garbage and math.prod(region.shape) <= MAX_INPUT
            number = self._journal.add(action, made_at, tensor, sources, sketch)
            held = storage.views[view] = Held(
                number, sketch, not sketch and math.prod(region.shape) <= MAX_INPUT
            )
            if is_new and region.whole:
                storage.last, storage.writer = number, (_PART, at)
        return held

    def write(
        self,
        tensor: Tensor,
        action: Action,
        at: OpContext,
        sources: Sequence[int],
        sketch: bool = True,
        is_owed: bool = False,
    ) -> int:
        """Record a new value in `tensor`, and return its number."""
        storage, region = self.find(tensor)
        last = number = self._journal.add(action, at, tensor, sources, sketch)
        writer = Action(VIEW, action.op, "write")
        if not region.whole and storage.last is not None:
            last = self._journal.add(writer, at, tensor, [storage.last, number], False)
        storage.last, storage.writer, storage.is_changed = last, (writer, at), True
        storage.views = {_view_of(region): Held(number, sketch, is_owed)}
        storage.has_garbage &= not (sketch and region.whole)
        return number

    def view(self, tensor: Tensor, base: Tensor, action: Action, at: OpContext) -> None:
        """`tensor` is a view of `base`. It gets a sketch only if it has other values than that."""
        storage, region = self.find(tensor)
        old = self._framework.region(base)
        view, storage.base = _view_of(region), storage.base or self._framework.weakly(base)
        if view == _view_of(old):
            return
        held, size = self.read(base, at, sketch=False), math.prod(region.shape)
        is_part = size < math.prod(old.shape) or region.itemsize != old.itemsize
        is_part |= region.is_flipped != old.is_flipped
        is_of_a_file = _is_bytes(old) and region.itemsize == 1
        sketch = is_part and not (storage.has_garbage or is_of_a_file)
        if size == math.prod(old.shape) and _axes(region) == _axes(old):
            action, has_sketch = action._replace(kind=COPY), held.has_sketch
        elif region.whole and view in storage.views and not is_part and size == region.capacity:
            if storage.views[view].number == storage.last:  # back in the order that it was made in
                return
            has_sketch = False
        else:
            has_sketch = sketch
        number = self._journal.add(action, at, tensor, [held.number], sketch)
        storage.views[view] = Held(number, has_sketch, not sketch and (is_part or held.is_owed))

    def changed(self, tensor: Tensor, action: Action, at: OpContext) -> None:
        """Something unseen is writing to it. What it then holds is recorded when that is used."""
        storage = self.find(tensor)[0]
        storage.views, storage.writer, storage.unused = {}, (action, at), None
        storage.is_changed = True


_FROM_OUTSIDE = Action(INPUT, "input"), Action(OUTSIDE, "unrecorded op")
_PART = Action(VIEW, "view", "view")


def _is_bytes(region: Region) -> bool:
    """As a checkpoint's file is, before its tensors are cut from it."""
    return region.itemsize == len(region.shape) == 1 and region.shape[0] > 1 << 10


def _view_of(region: Region) -> object:
    return region.offset, region.shape, region.strides, region.itemsize, region.is_flipped


def _axes(region: Region) -> list[int]:
    """The lengths and strides, with axes merged where possible. A reshape keeps them."""
    axes = [region.is_flipped, region.offset, 1, 0]
    for length, stride in zip(region.shape, region.strides, strict=True):
        if length == 1:
            continue
        if axes[-2] == 1 or axes[-1] == length * stride:
            axes[-2:] = axes[-2] * length, stride
        else:
            axes += length, stride
    return axes
