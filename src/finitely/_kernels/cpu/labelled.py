"""What the kernels of rows with a target share: the objective, the labels, and ignored rows."""

from typing import Any, NamedTuple

import numpy as np

from finitely._kernels.backends import Array, Objective
from finitely._kernels.cpu.control import Variable, when
from finitely._kernels.cpu.lanes import Lanes
from finitely._kernels.cpu.memory import Memory, advance, read, write
from finitely._kernels.cpu.tiles.tile import Operand, PerClass, PerRow, Tile
from finitely._kernels.labels import target_error

_BAD_TARGET = 1


class KernelObjective(NamedTuple):
    """An objective as a kernel sees it. What is None is left out of the compiled code."""

    labels: Any
    soft_target: Any
    weight: Any
    keep: Any  # 1 - label_smoothing
    spread: Any  # label_smoothing / class_count
    softcap: Any
    ignore_index: Any
    class_start: Any
    class_count: Any

    @staticmethod
    def of(objective: Objective) -> tuple[Any, ...]:
        count, target, soft, weight, ignored, smoothing, softcap, start = objective
        labels, soft_target = (None, target) if soft else (target, None)
        spread = smoothing / count if smoothing or soft else None
        cap = None if softcap is None else float(softcap)
        return labels, soft_target, weight, 1.0 - smoothing, spread, cap, ignored, start, count

    @property
    def operands(self) -> tuple[Operand, Operand]:
        """What `dense_mass` needs: the soft target and the weights."""
        if self.weight is None or self.spread is None:
            return self.soft_target, None
        return self.soft_target, PerClass(advance(self.weight, self.class_start))

    def dense_mass(self, like: Lanes, share: Lanes | None, weight: Lanes | None) -> Lanes:
        """The mass of a class, apart from what it gets for being the label."""
        mass = like.like(self.spread) if share is None else share.fma(self.keep, self.spread)
        return mass if weight is None else mass * weight


class Labels(NamedTuple):
    """For each row: 1 unless it is ignored, and its label's logit and weight, if in this tile."""

    counted: PerRow | None = None
    logit: PerRow | None = None
    weight: PerRow | None = None
    any_counted: Lanes | bool = True


def _label(
    tile: Tile, objective: KernelObjective, row: Lanes, start: Lanes, stop: Lanes
) -> tuple[Lanes, Lanes]:
    """The label of a row, and whether it lies in the given columns."""
    label = read(objective.labels, tile.first_row + row)
    column = label - objective.class_start
    return label, (label != objective.ignore_index) & (column >= start) & (column < stop)


def look_up(
    tile: Tile, logits: Memory, objective: KernelObjective, start: Lanes, stop: Lanes
) -> Labels:
    if objective.labels is None:
        return Labels()
    counted, logit, weight = tile.compute(lambda: [0.0] * 3)
    any_counted = Variable(tile.rows < 0)
    with tile.each_row() as row:
        label, is_here = _label(tile, objective, row, start, stop)
        counts = label != objective.ignore_index
        tile.report(_BAD_TARGET, counts & ((label < 0) | (label >= objective.class_count)))
        any_counted.set(any_counted.get() | counts)
        write(counted.memory, row, counts)
        with when(is_here):
            write(logit.memory, row, read(logits, tile.index(row, label - objective.class_start)))
            write(
                weight.memory,
                row,
                counts if objective.weight is None else read(objective.weight, label),
            )
    return Labels(counted, logit, weight, any_counted.get())


def weighted(mass: Lanes, gap: Lanes) -> Lanes:
    """A class without mass adds nothing, even at -Inf."""
    return (mass == 0.0).where(0.0, mass * gap)


def zero_if_ignored(counted: Lanes | None, value: Lanes) -> Lanes:
    return value if counted is None else (counted == 0.0).where(0.0, value)


def finish_gradient(
    tile: Tile, objective: KernelObjective, labels: Labels, at_label: PerRow, out: Memory
) -> None:
    """Write each label's own gradient, or zeros if no row of the tile counts."""
    assert isinstance(labels.any_counted, Lanes)
    with when(~labels.any_counted):
        clear(tile, out)
    with tile.each_row() as row:
        label, is_here = _label(tile, objective, row, tile.start, tile.stop)
        with when(is_here):
            write(out, tile.index(row, label - objective.class_start), read(at_label.memory, row))


def clear(tile: Tile, out: Memory) -> None:
    tile.map(out, lambda _: tile.zero, None)


def check(flags: int, objective: Objective, op: str) -> None:
    """Raise if a launch has reported a label that is out of range."""
    if flags & _BAD_TARGET:
        target: Array = objective.target
        classes, ignored = objective.class_count, objective.ignore_index
        labels = target if isinstance(target, np.ndarray) else np.from_dlpack(target)
        position = np.argwhere((labels != ignored) & ((labels < 0) | (labels >= classes)))[0]
        raise target_error(int(labels[tuple(position)]), position.tolist(), classes, ignored, op)
