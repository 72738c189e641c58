"""Scans the loss, the gradients and the buffers: all at once, and one by one if any is bad."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from finitely._core.formats import NAN, NEG_INF
from finitely._guard.framework import Tensor
from finitely._guard.tracer import kind_of
from finitely._watch.adapter import Adapter, SavedBuffers, Tensors


class Loss(NamedTuple):
    tensors: list[Tensor]
    number: float = 0.0  # a loss that is a Python number

    @property
    def kinds(self) -> int:
        return kind_of(self.number)


def loss_in(result: Any, tensors: Tensors) -> Loss:
    """The result itself, its `loss`, or its first item. The rest may be NaN by design."""
    if tensors.is_tensor(result):
        return Loss([result])
    if isinstance(result, float | np.floating):
        return Loss([], float(result))
    if isinstance(result, Mapping):
        return loss_in(result.get("loss"), tensors)
    if hasattr(result, "loss"):
        return loss_in(result.loss, tensors)
    return loss_in(result[0], tensors) if isinstance(result, tuple | list) and result else Loss([])


class BadValues(NamedTuple):
    """The kinds of bad value in the loss, and in each gradient and buffer that has any."""

    loss: int
    gradients: dict[str, int]
    buffers: dict[str, int]

    def __bool__(self) -> bool:
        return bool(self.loss or self.gradients or self.buffers)

    def first(self) -> tuple[int, str]:
        """The kinds in the first bad tensor, and the words for it in a report."""
        if self.loss:
            return self.loss, "loss"
        name, kinds = next(iter((self.gradients or self.buffers).items()))
        return kinds, "gradient" if self.gradients else f"in {name}"


class Checker:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self.tensors = adapter, adapter.tensors
        self._accepted: dict[str, int] = {}  # the kinds that a buffer holds by design

    def any_bad(self, loss: Loss) -> bool:
        """The same answer on every rank."""
        scanned, known = self.beside_gradients(loss)
        return self.adapter.ranks.any_bad([*scanned, *self.adapter.gradients().values()], known)

    def beside_gradients(self, loss: Loss) -> tuple[list[Tensor], bool]:
        """The other tensors to scan, and whether the call is known to be bad without that."""
        plain, with_infinities = [], []
        for name, buffer in self.adapter.buffers().items():
            if name not in self._accepted:
                plain.append(buffer)
            elif not self._accepted[name] & NAN:
                with_infinities.append(buffer)
        known = loss.kinds or (with_infinities and self.tensors.kinds(with_infinities) & NAN)
        return [*loss.tensors, *plain], bool(known)

    def bad_values(self, loss: Loss, before: SavedBuffers) -> BadValues:
        spoiled = {}
        for name, kinds in self.kinds_by_name(self.adapter.buffers()).items():
            old_kinds = self.tensors.kinds([before.copies[name]]) if name in before.copies else 0
            if kinds & ~old_kinds & ~NEG_INF:
                spoiled[name] = kinds
            else:
                self._accepted[name] = kinds
        gradients = self.kinds_by_name(self.adapter.gradients())
        return BadValues(loss.kinds | self.tensors.kinds(loss.tensors), gradients, spoiled)

    def accept(self, buffers: Mapping[str, int]) -> None:
        """From now on, these kinds in these buffers do not make a step bad."""
        self._accepted.update(buffers)

    def kinds_by_name(self, named: Mapping[str, Tensor]) -> dict[str, int]:
        if not self.tensors.kinds(list(named.values())):
            return {}
        return {name: kinds for name, t in named.items() if (kinds := self.tensors.kinds([t]))}
