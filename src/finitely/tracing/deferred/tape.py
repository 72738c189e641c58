"""What has happened since the log was last read, to be played back once its scans are known."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from finitely.kernels.formats import NAN, NEG_INF, POS_INF
from finitely.tracing.framework import Tensor
from finitely.tracing.ledger import Shadow
from finitely.tracing.tracer import Tracer
from finitely.tracing.trails import Exchange, Situation, Trail

KINDS = (NAN, POS_INF, NEG_INF)
# A program that never steps or reads is made to, this often, so that the tape stays bounded.
MOST_EVENTS = 20_000

Trails = dict[int, Trail]  # by kind


@dataclass(eq=False)
class Cell:
    """Stands for a storage on the tape, and outlives it. It has one trail for each kind."""

    key: int
    storage: weakref.ref[Any]
    itemsize: int
    is_float: bool
    trails: Trails = field(default_factory=dict)  # as of the event being played back
    tested: bool = False
    awaited: Exchange | None = None
    is_exact: bool = False  # as of now: one scanned op wrote all of it


class Slot(NamedTuple):
    """A place in the log. Its page is filled when the log is next read."""

    page: list[int]
    number: int

    def value(self) -> int:
        return self.page[self.number]


class Probe(NamedTuple):
    """A tensor as it was at one point of the tape."""

    cell: Cell
    slot: Slot | None  # of its own scan, if the cell cannot speak for it
    whole: bool

    def kinds(self) -> int:
        return 0 if self.slot is None else self.slot.value()


class Tape:
    def __init__(self, tracer: Tracer, everything: bool) -> None:
        self.tracer, self.framework = tracer, tracer.framework
        self.log = tracer.framework.new_log()
        self.after_playback: Callable[[], object] = lambda: None
        self._everything = everything
        self._cells: dict[int, Cell] = {}
        self._events: deque[Callable[[], object]] = deque()
        self._page: list[int] = []
        self._is_playing = False

    def defers(self, tensor: Tensor) -> bool:
        return self._everything or not self.framework.is_on_host(tensor)

    def later(self, event: Callable[[], object]) -> None:
        self._events.append(event)

    def make_room(self) -> None:
        if len(self._events) > MOST_EVENTS or self.log.is_nearly_full():
            self.settle()

    def settle(self) -> None:
        """Read the log, once, and play the tape."""
        if not self._events or self._is_playing or not self.log.can_read():
            return
        self._page += self.log.read()
        self._page, self._is_playing = [], True
        harm: BaseException | None = None
        try:
            while self._events:
                try:
                    self._events.popleft()()
                except BaseException as error:  # the rest is played, or its origins would be lost
                    harm = harm or error
                    self.tracer.is_muted = True
        finally:
            self._is_playing = self.tracer.is_muted = False
        if harm is not None:
            raise harm
        self.after_playback()

    def probe(
        self, tensors: Sequence[Tensor], written: bool = False, always: bool = False
    ) -> list[Probe]:
        """Scan, in one launch, those of the tensors that their cells cannot speak for."""
        found = [self._cell(tensor) for tensor in tensors]
        needed = [
            n
            for n, (cell, whole) in enumerate(found)
            if cell.is_float and (written or always or not (whole and cell.is_exact))
        ]
        numbers = self.log.scan([tensors[n] for n in needed])
        slots = {n: Slot(self._page, number) for n, number in zip(needed, numbers, strict=True)}
        for cell, whole in found if written else ():
            cell.is_exact = whole
        return [Probe(cell, slots.get(n), whole) for n, (cell, whole) in enumerate(found)]

    def awaits(self, tensor: Tensor, exchange: Exchange) -> None:
        """Another rank is filling this tensor."""
        cell, _ = self._cell(tensor)
        cell.is_exact = False

        def play() -> None:
            cell.trails, cell.awaited = {}, exchange
            if (storage := cell.storage()) is not None:
                self.tracer.ledger.awaits(cell.key, storage, exchange)

        self.later(play)

    def distrust(self) -> None:
        """Ops have run unseen, so no cell can speak for its storage."""
        for cell in list(self._cells.values()):
            cell.is_exact = False

    def note(self, scalar: Tensor) -> Slot:
        return Slot(self._page, self.log.note(scalar))

    def trails(self, probe: Probe, at: Situation, name: str = "") -> Trails:
        """During playback, the trails of a tensor. A kind with none is first seen `at`."""
        cell = probe.cell
        if probe.slot is None:
            return cell.trails
        if not (kinds := probe.kinds()):
            return {}
        if unknown := [kind for kind in KINDS if kinds & kind and kind not in cell.trails]:
            nature = "written" if kinds == NEG_INF else "unseen"
            if cell.awaited:
                trail = self.tracer.received(*cell.awaited, kinds)
            else:
                trail = self.tracer.arrival(nature, "", at, kinds, name=name)
            self.write(probe, dict.fromkeys(unknown, trail), whole=False)
        return {kind: trail for kind, trail in cell.trails.items() if kinds & kind}

    def write(self, probe: Probe, trails: Trails, whole: bool) -> None:
        """During playback, give a storage these trails. The ledger follows, if it still lives."""
        cell = probe.cell
        if not trails and not (whole and cell.trails):
            return
        merged = {} if whole else dict(cell.trails)
        for kind, trail in trails.items():
            merged[kind] = max(trail, merged.get(kind, trail), key=lambda one: one.weight)
        cell.trails = merged
        self.tracer.accidents += not all(trail.deliberate for trail in trails.values())
        if (storage := cell.storage()) is None:
            return
        if (worst := culprit(merged)) is None:
            return self.tracer.ledger.forget(cell.key)
        shadow = Shadow([worst], sum(merged) * cell.is_float, cell.itemsize, tested=cell.tested)
        self.tracer.ledger.keep(cell.key, storage, shadow)

    def _cell(self, tensor: Tensor) -> tuple[Cell, bool]:
        region = self.framework.region(tensor)
        key, is_float = region.key, self.framework.is_float(tensor)
        cell = self._cells.get(key)
        if cell is None or cell.is_float != is_float:
            storage = weakref.ref(region.storage, lambda _: self._cells.pop(key, None))
            cell = Cell(key, storage, region.itemsize, is_float)
            if shadow := self.tracer.ledger.shadows.get(key):
                heaviest = max(shadow.trails, key=lambda trail: trail.weight)
                cell.trails = {kind: heaviest for kind in KINDS if (shadow.kinds or NAN) & kind}
                cell.tested = shadow.tested
            if self.defers(tensor):  # the host's own tensors change without the tape's knowing
                self._cells[key] = cell
        return cell, region.whole


def culprit(trails: Trails) -> Trail | None:
    """A NaN's trail before an Inf's, then the heaviest."""
    ranked = (
        (trail.birth.chosen, kind == NAN, trail.weight, trail) for kind, trail in trails.items()
    )
    return max(ranked, key=lambda entry: entry[:3], default=(None,) * 4)[3]
