"""The events of a training loop, with one read of the log for each step."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence

from finitely.tracing.deferred.tape import Probe, Tape, culprit
from finitely.tracing.framework import Tensor
from finitely.tracing.rules.steps import Fault
from finitely.tracing.trails import Situation
from finitely.tracing.training import Training


class DeferredTraining(Training):
    def __init__(self, immediate: Training, tape: Tape) -> None:
        vars(self).update(vars(immediate))
        self.tape = tape
        self._last_update: Situation | None = None
        self._is_unread = False  # a backward pass is on the tape
        tape.after_playback = self._sweep

    def backward_ended(
        self,
        losses: Sequence[Tensor],
        leaves: Callable[[], list[Tensor]],
        results: Sequence[Tensor] | None,
    ) -> None:
        parts = self.framework.parts(losses)
        scalars = self.tape.probe(parts)
        slot = self.tape.note(parts[0]) if parts and not parts[0].ndim else None
        self._passes += 1
        self._is_unread = True
        reached = leaves() if results is None else []
        gradients = self.tape.probe(self.framework.parts(results or self._gradients(reached)))
        marks, at = self.steps.gradients_of(reached), self.tracer.situation("backward")
        progress = self.progress()

        def judge() -> None:
            self._is_unread = False
            if fault := self._fault(scalars, at, "loss") or self._fault(gradients, at, "gradient"):
                return self._bad_attempt(fault, marks, at)
            self.stalls.good_attempt()
            if slot is not None:
                (loss,) = struct.unpack("f", struct.pack("i", slot.value()))
                self.inquest.divergence.observe(progress, loss, lambda: (math.nan, math.nan))

        self.tape.later(judge)

    def zeroed(self, keys: set[int]) -> None:
        self.tape.later(lambda: self.steps.zeroed(keys))

    def scaler_updated(self) -> None:
        super().scaler_updated()
        if self._is_unread:  # the step was skipped, and the log with it
            self.tape.settle()

    def is_quiet(self) -> bool:
        return False

    def update_ended(self, op: str) -> bool:
        at, before = self.tracer.situation(op), self.tracer.accidents

        def note_accident() -> None:
            if self.tracer.accidents != before and not self._is_skipped:
                self._last_update = at
                self.clock.last_clean_step = previous

        previous = self.clock.last_clean_step
        self.tape.later(note_accident)
        return super().update_ended(op)

    def _fault_before_update(self, parameters: Sequence[Tensor], op: str) -> Fault | None:
        # Scanned afresh, because an all-reduce or a kernel may have written them unseen.
        gradients = self.tape.probe(self.framework.parts(self._gradients(parameters)), always=True)
        at, found = self.tracer.situation(op), []
        self.tape.later(lambda: found.append(self._fault(gradients, at, "gradient")))
        self.tape.settle()
        return self.steps.bad_loss(parameters) or next(iter(found), None)

    def _fault(self, probes: Sequence[Probe], at: Situation, subject: str) -> Fault | None:
        found = (self.tape.trails(probe, at, f"The {subject}") for probe in probes)
        faults = [
            Fault(trail, sum(trails), subject) for trails in found if (trail := culprit(trails))
        ]
        return max(faults, key=lambda fault: fault.trail.weight, default=None)

    def _sweep(self) -> None:
        update, self._last_update = self._last_update, None
        self._is_damaged |= self.state.sweep(update or "(log read)", "after" if update else "by")
