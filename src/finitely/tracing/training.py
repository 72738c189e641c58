"""The events of a training loop: backward passes and optimizer steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from finitely.tracing.framework import Tensor
from finitely.tracing.inquest import Inquest
from finitely.tracing.rules.stalls import Attempt, StallRule
from finitely.tracing.rules.state import StateRule
from finitely.tracing.rules.steps import Fault, StepRule


class Training:
    def __init__(
        self, inquest: Inquest, state: StateRule, steps: StepRule, stalls: StallRule
    ) -> None:
        self.inquest, self.state, self.steps, self.stalls = inquest, state, steps, stalls
        self.framework, self.tracer, self.clock = inquest.framework, inquest.tracer, inquest.clock
        self.in_backward = self.in_step = False
        self._passes = 0
        self._accidents_before = 0
        self._loss_fault: Fault | None = None
        self._loss: float | None = None
        self._step_fault: Fault | None = None
        self._is_damaged = self._is_skipped = False

    def backward_begins(self, losses: Sequence[Tensor]) -> None:
        """`losses` are the scalars among the roots of the pass, before any loss scale."""
        if self.steps.marks:
            self.steps.forget_cleared()
        self._loss_fault = self._loss = None
        for part in self.framework.parts(losses):
            if (stain := self.tracer.look(part, "backward", "The loss")) and (
                trail := stain.culprit()
            ):
                self._loss_fault = Fault(trail, stain.kinds, "loss")
            elif part.ndim == 0:
                self._loss = float(part.item().real)
        self._accidents_before = self.tracer.accidents

    def backward_ended(
        self, leaves: Callable[[], list[Tensor]], results: Sequence[Tensor] | None
    ) -> None:
        """`results` are the gradients if the pass returned them, and None if it accumulated."""
        self._passes += 1
        fault, reached = self._loss_fault, []
        if fault or self.tracer.accidents != self._accidents_before:
            reached = leaves() if results is None else []
            fault = fault or self.steps.bad_gradient(
                results or self._gradients(reached), "backward"
            )
        if fault is None:
            self.stalls.good_attempt()
            if self._loss is not None:
                self.inquest.divergence.observe(self.progress(), self._loss, self._peaks)
            return
        at = self.tracer.situation("backward")
        self.steps.mark(reached, fault)
        if reached:
            self.clock.gradients_went_bad()
        self.stalls.bad_attempt(Attempt(fault.trail, at, fault.subject))

    def progress(self) -> int:
        """The step, or in a loop that updates its weights by hand, the backward pass."""
        return self.clock.moment.step if self.clock.counts_steps else self._passes - 1

    def update_begins(self, optimizer: Any, op: str, can_stop: bool, skips: bool) -> None:
        """The gradients are final. `can_stop` if the optimizer is sure to use them as they are."""
        if optimizer not in self.inquest.inventory.optimizers:
            self.inquest.inventory.optimizers.add(optimizer)
            self.state.adopt(optimizer, op)
        self._step_fault, self._is_skipped = None, skips
        if skips:
            return
        parameters = self.framework.parameters_of(optimizer)
        fault = self.steps.bad_loss(parameters)
        fault = fault or self.steps.bad_gradient(self._gradients(parameters), op)
        if fault and can_stop and self.inquest.settings.on_harm == "raise":
            self.steps.convict(fault, self.tracer.situation(op), applied=False)
        self._step_fault = fault if fault and (can_stop or fault.subject == "loss") else None

    def update_ended(self, op: str) -> bool:
        """Whether the step was clean."""
        fault, self._step_fault = self._step_fault, None
        spoiled = self.state.sweep(op, "after")
        if fault and not spoiled:
            self.steps.convict(fault, self.tracer.situation(op), applied=True)
        self._is_damaged |= spoiled
        return not (fault or self._is_damaged or self._is_skipped)

    def _gradients(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        return [g for g in map(self.framework.gradient, parameters) if g is not None]

    def _peaks(self) -> tuple[float, float]:
        parameters = [item.tensor for item in self.inquest.inventory.parameters()]
        gradient = self.framework.peak(self._gradients(parameters))
        return self.framework.peak(parameters), gradient / (self.stalls.loss_scale() or 1)
