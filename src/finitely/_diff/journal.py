"""Numbers a run's values, and writes them to its file in chunks."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from finitely._diff import stored
from finitely._diff.sketching import BATCH, Flatten, Sketcher
from finitely._diff.values import NO_SKETCH, Call, Context, Status
from finitely._guard.context import OpContext
from finitely._guard.environment import environment_of
from finitely._guard.framework import Tensor
from finitely._guard.session import Session
from finitely._guard.sites import MAX_SITES, USER, roles

Entry = TypeVar("Entry")

_FRAMES = 12  # of a stack, the innermost
MAX_SECONDS = 0.5  # between chunks, while ops run. A kill loses no more than this.
MAX_ITEMS = 64  # of a list that is an argument
# Kept free below the format's limits, for the chunk at hand.
_ROOM, _ROOM_IN_BYTES = 4096, stored.MAX_CHUNK_BYTES
_FULL = "The record reached its limit, and lacks the rest. Choose less with --steps or --modules."


class Action(NamedTuple):
    """A `Call` that can be hashed."""

    kind: str
    op: str
    family: str = ""
    arguments: tuple[tuple[str, Any], ...] = ()
    name: str = ""
    position: int = 0
    computes_in: str = ""


def plain_arguments(named: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    """Those that are numbers, text or None, and lists of them."""
    found = ((name, _plain(value)) for name, value in named.items())
    return tuple((name, value) for name, value in found if value is not _OTHER)


_OTHER = object()


def _plain(value: Any, may_be_list: bool = True) -> Any:
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, complex | slice):
        return str(value)
    if may_be_list and isinstance(value, list | tuple):
        items = tuple(_plain(item, False) for item in value[:MAX_ITEMS])
        return _OTHER if any(item is _OTHER for item in items) else items
    return _OTHER


class Journal:
    def __init__(self, session: Session, path: Path, name: str, flatten: Flatten) -> None:
        self._session, self._path, self._status = session, path, Status(name)
        self._framework, self.sketcher = session.framework, Sketcher(session.framework, flatten)
        self._writer: stored.Writer | None = None
        self._calls = _Table[Call]()
        self._contexts = _Table[Context]()
        self._rows: list[stored.Row] = []
        self._count = self._sketches_written = 0
        self._written_at = time.monotonic()
        self._device: object = None
        self.is_open = True

    def add(
        self, action: Action, at: OpContext, tensor: Tensor, sources: Sequence[int], sketch: bool
    ) -> int:
        """Returns the value's number."""
        if (call := self._calls.numbers.get(action)) is None:
            fields = {**action._asdict(), "arguments": dict(action.arguments)}
            call = self._calls.add(action, Call(**fields))
        # In a backward pass a site is made anew each time, of the same frames.
        site, op = at.site, at.op if at.phase == "backward" else ""
        inner = site.inner and (id(site.inner.code), site.inner.offset)
        key = id(site.frames), inner, at.phase, op, at.scope and at.scope[:3]
        if (context := self._contexts.numbers.get(key)) is None:
            context = self._contexts.add(key, _context_of(at), at.site)
        number = self.sketcher.add(tensor) if sketch else NO_SKETCH
        dtype, shape = self._framework.dtype_name(tensor), tuple(tensor.shape)
        self._rows.append((call, context, at.step.number, dtype, shape, sources, number))
        self._count += 1
        if len(self._rows) >= _ROOM // 2:
            self.write()
        return self._count - 1

    def write_if_due(self, is_a_pause: bool = False) -> None:
        """At a pause, such as a module's return, it is due unless a device must be waited for."""
        if (
            self.sketcher.count - self._sketches_written >= BATCH
            or (is_a_pause and not self.sketcher.waiting)
            or time.monotonic() - self._written_at > MAX_SECONDS
        ):
            self.write()

    def write(self, ending: str | None = None) -> None:
        """If the run has ended, `ending` is empty, or says how it was cut short."""
        if not self.is_open or not (self._rows or (ending is not None and self._writer)):
            return
        checked, size = self._session.checked, self._writer.size if self._writer else 0
        if self._count > stored.MAX_VALUES - _ROOM or size > stored.MAX_BYTES - _ROOM_IN_BYTES:
            checked.missed(_FULL, complete=False)
            self.is_open, ending = False, ""
        sketches, rows, self._rows = self.sketcher.take(), self._rows, []
        self._sketches_written, self._written_at = self.sketcher.count, time.monotonic()
        try:
            status = self._current_status(ending)
            self._writer = self._writer or stored.Writer(self._path)
            self._writer.append(status, self._calls.take(), self._contexts.take(), rows, sketches)
        except OSError as error:
            self.is_open = False
            checked.missed(f"The record could not be written: {error.strerror}.", complete=False)

    def _current_status(self, ending: str | None) -> Status:
        session, status = self._session, self._status
        if self._writer is None or (session.window.stream and self._device is None):
            status.environment, self._device = environment_of([session]), session.window.stream
        status.rank = self._framework.rank() or status.rank  # the job may have ended
        return replace(
            status,
            counts_steps=session.checker.counter.counts_steps,
            is_finished=ending is not None,
            is_complete=session.checked.complete and not ending,
            not_seen=[*session.checked.not_seen, *filter(None, [ending])],
        )


class _Table(Generic[Entry]):
    """Entries that are stored once, and then named by number."""

    def __init__(self) -> None:
        self.numbers: dict[object, int] = {}
        self._owners: list[object] = []  # of the ids in the keys
        self._new: list[Entry] = []
        self._count = 0

    def add(self, key: object, entry: Entry, owner: object = None) -> int:
        if len(self.numbers) > MAX_SITES:
            self.numbers.clear()
            self._owners.clear()
        self._owners.append(owner)
        self._new.append(entry)
        self.numbers[key] = self._count
        self._count += 1
        return self._count - 1

    def take(self) -> list[Entry]:
        new, self._new = self._new, []
        return new


def _context_of(at: OpContext) -> Context:
    site, scope = at.site, at.scope
    place, inner = site.place(), site.library_place()
    if inner and site.inner and roles[site.inner.code.co_filename] == USER:
        place, inner = inner, None  # a line of a hand-written backward
    return Context(
        at.phase,
        at.op if at.phase == "backward" else "",
        scope.model if scope else "",
        scope.path if scope else "",
        place,
        inner,
        site.stack()[-_FRAMES:],
    )
