"""State is spoiled, second part: an optimizer step is applied after a bad loss or gradient."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

from finitely.report import words
from finitely.tracing.framework import Tensor
from finitely.tracing.inquest import Inquest
from finitely.tracing.trails import Situation, Trail


class Fault(NamedTuple):
    trail: Trail
    kinds: int
    subject: str  # "loss" or "gradient"


class _Mark(NamedTuple):
    leaf: weakref.ref[Tensor]
    gradient: weakref.ref[Tensor]
    storages: frozenset[int]
    fault: Fault


class StepRule:
    def __init__(self, inquest: Inquest) -> None:
        self.inquest, self.tracer, self.framework = inquest, inquest.tracer, inquest.framework
        self.marks: dict[int, _Mark] = {}  # the gradients that came of a bad backward pass

    def mark(self, leaves: Sequence[Tensor], fault: Fault) -> None:
        for leaf in leaves:
            known = self.marks.get(id(leaf))
            gradient = self.framework.gradient(leaf)
            if gradient is not None and (known is None or known.fault.subject != "loss"):
                storages = frozenset(map(self.framework.key, self.framework.parts(gradient)))
                self.marks[id(leaf)] = _Mark(
                    weakref.ref(leaf), weakref.ref(gradient), storages, fault
                )

    def zeroed(self, tensors: Sequence[Tensor]) -> None:
        keys = set(map(self.framework.key, tensors))
        self._keep({n: mark for n, mark in self.marks.items() if keys.isdisjoint(mark.storages)})

    def forget_cleared(self) -> None:
        def stands(mark: _Mark) -> bool:
            leaf, gradient = mark.leaf(), mark.gradient()
            return (
                leaf is not None
                and gradient is not None
                and self.framework.gradient(leaf) is gradient
            )

        self._keep({n: mark for n, mark in self.marks.items() if stands(mark)})

    def _keep(self, marks: dict[int, _Mark]) -> None:
        if self.marks and not marks:
            self.inquest.clock.bad_gradients_cleared()
        self.marks = marks

    def bad_loss(self, parameters: Sequence[Tensor]) -> Fault | None:
        """The bad loss that these parameters' gradients came of, if they were not cleared since."""
        self.forget_cleared()
        faults = (
            [mark.fault for p in parameters if (mark := self.marks.get(id(p)))]
            if self.marks
            else []
        )
        return next((fault for fault in faults if fault.subject == "loss"), None)

    def bad_gradient(self, gradients: Sequence[Tensor], op: str) -> Fault | None:
        if not self.framework.any_bad(gradients):
            return None
        faults = [
            Fault(trail, stain.kinds, "gradient")
            for part in self.framework.parts(gradients)
            if (stain := self.tracer.look(part, op)) and (trail := stain.culprit())
        ]
        return max(faults, key=lambda fault: fault.trail.weight, default=None)

    def convict(
        self, fault: Fault, at: Situation, applied: bool, spoiled: Sequence[str] = ()
    ) -> None:
        what = f"{words.kinds(fault.kinds)} {fault.subject}"
        self.inquest.convict(
            "state",
            fault.trail,
            at,
            f"{what} {'reached' if applied else 'was about to reach'} the optimizer{self.inquest.when(at)}",
            "the update was applied" if applied else "stopped before the update",
            spoiled=spoiled,
            loss_was_finite=fault.subject == "gradient" and bool(self.marks),
        )
