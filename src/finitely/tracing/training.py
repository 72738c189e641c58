"""The events of a training loop: backward passes and optimizer steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from finitely.tracing.framework import Tensor
from finitely.tracing.inquest import Inquest
from finitely.tracing.rules.stalls import Attempt, StallRule
from finitely.tracing.rules.state import StateRule
from finitely.tracing.rules.steps import Fault, Gradient, StepRule
from finitely.tracing.trails import Situation


class Training:
    def __init__(
        self, inquest: Inquest, state: StateRule, steps: StepRule, stalls: StallRule
    ) -> None:
        self.inquest, self.state, self.steps, self.stalls = inquest, state, steps, stalls
        self.framework, self.tracer, self.clock = inquest.framework, inquest.tracer, inquest.clock
        self.in_backward = self.in_step = False
        self._passes = 0
        self._accidents_before = 0
        self._step_fault: Fault | None = None
        self._is_damaged = self._is_skipped = False

    def backward_begins(self) -> None:
        self.in_step = False  # a step that raised never ended
        self._accidents_before = self.tracer.accidents

    def backward_ended(
        self,
        losses: Sequence[Tensor],
        leaves: Callable[[], list[Tensor]],
        results: Sequence[Tensor] | None,
    ) -> None:
        """`losses` are the scalars among the roots of the pass, before any loss scale.

        `results` are the gradients if the pass returned them, and None if it accumulated them.
        """
        self._passes += 1
        fault, loss, reached = None, None, []
        for part in self.framework.parts(losses):
            stain = self.tracer.look(part, "backward", "The loss")
            if stain and (trail := stain.culprit()):
                fault = Fault(trail, stain.kinds, "loss")
            elif part.ndim == 0:
                loss = float(part.item().real)
        if fault or self.tracer.accidents != self._accidents_before:
            reached = leaves() if results is None else []
            fault = fault or self.steps.bad_gradient(
                results or self._gradients(reached), "backward"
            )
        if fault is None:
            self.stalls.good_attempt()
            if loss is not None:
                self.inquest.divergence.observe(self.progress(), loss, self._peaks)
            return
        self._bad_attempt(
            fault, self.steps.gradients_of(reached), self.tracer.situation("backward")
        )

    def zeroed(self, keys: set[int]) -> None:
        """An op has filled these storages, as `zero_grad(set_to_none=False)` does."""
        if self.steps.marks:
            self.steps.zeroed(keys)

    def scaler_updated(self) -> None:
        self.clock.scaler_updated()

    def progress(self) -> int:
        """The step, or in a loop that updates its weights by hand, the backward pass."""
        return self.clock.moment.step if self.clock.counts_steps else self._passes - 1

    def update_begins(
        self, optimizer: Any, op: str, can_stop: bool, skips: Callable[[], bool]
    ) -> None:
        """The gradients are final. `can_stop` if the optimizer is sure to use them as they are."""
        self._step_fault = None
        if optimizer not in self.inquest.inventory.optimizers:
            self.inquest.inventory.optimizers.add(optimizer)
            self.state.adopt(optimizer, op)
        fault = self._fault_before_update(self.framework.parameters_of(optimizer), op)
        self._is_skipped = fault is not None and skips()
        if self._is_skipped:
            return
        if fault and can_stop and self.inquest.settings.on_harm == "raise":
            self.steps.convict(fault, self.tracer.situation(op), applied=False)
        self._step_fault = fault if fault and (can_stop or fault.subject == "loss") else None

    def is_quiet(self) -> bool:
        """Whether the step that has just ended is clean, with no need to look."""
        return not (
            self._step_fault or self._is_damaged or self._is_skipped or self.state.has_news()
        )

    def update_ended(self, op: str) -> bool:
        """Whether the step was clean."""
        fault, self._step_fault = self._step_fault, None
        spoiled = self.state.sweep(op, "after")
        if fault and not spoiled:
            self.steps.convict(fault, self.tracer.situation(op), applied=True)
        self._is_damaged |= spoiled
        return not (fault or self._is_damaged or self._is_skipped)

    def _bad_attempt(self, fault: Fault, gradients: dict[int, Gradient], at: Situation) -> None:
        self.steps.mark(gradients, fault)
        if gradients and at.moment is self.clock.moment:
            self.clock.gradients_went_bad()
        self.stalls.bad_attempt(Attempt(fault.trail, at, fault.subject))

    def _fault_before_update(self, parameters: Sequence[Tensor], op: str) -> Fault | None:
        fault = self.steps.bad_loss(parameters)
        return fault or self.steps.bad_gradient(self._gradients(parameters), op)

    def _gradients(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        return [g for g in map(self.framework.gradient, parameters) if g is not None]

    def _peaks(self) -> tuple[float, float]:
        parameters = [item.tensor for item in self.inquest.inventory.parameters()]
        gradient = self.framework.peak(self._gradients(parameters))
        return self.framework.peak(parameters), gradient / (self.stalls.loss_scale() or 1)
