"""One guard over one framework. The framework reports events here, and the rules judge them."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from finitely.errors import NonFiniteError
from finitely.kernels.formats import NAN
from finitely.report import words
from finitely.report.finding import Finding
from finitely.tracing.calls import Call
from finitely.tracing.deferred.playback import tape_results
from finitely.tracing.deferred.tape import Tape
from finitely.tracing.deferred.training import DeferredTraining
from finitely.tracing.framework import Framework, Tensor
from finitely.tracing.headroom.recorder import Recorder
from finitely.tracing.inquest import Inquest
from finitely.tracing.ledger import Stain
from finitely.tracing.propagation import is_mask
from finitely.tracing.rules.deaths import Culprit, DeathRule
from finitely.tracing.rules.results import ResultRule
from finitely.tracing.rules.stalls import Attempt, StallRule
from finitely.tracing.rules.state import StateRule
from finitely.tracing.rules.steps import StepRule
from finitely.tracing.settings import Settings
from finitely.tracing.trails import Situation, Trail
from finitely.tracing.training import Training

Result = TypeVar("Result")


class Session:
    def __init__(
        self, framework: Framework, settings: Settings, on_finding: Callable[[Finding], None]
    ) -> None:
        self.framework, self.settings = framework, settings
        self.inquest = inquest = Inquest(framework, settings, on_finding)
        self.tracer, self.clock = inquest.tracer, inquest.clock
        self.state, self.steps = StateRule(inquest), StepRule(inquest)
        self.stalls, self.results = StallRule(inquest), ResultRule(inquest)
        self.deaths = DeathRule(inquest)
        self.training = Training(inquest, self.state, self.steps, self.stalls)
        self.tape: Tape | None = None
        self.tape_for(())
        self.lock = threading.RLock()
        self.live = False  # read on every op, so it is kept rather than worked out
        self.enabled = False
        self.own_fault = ""
        self.magnitudes: Recorder | None = None  # under `--headroom`

    def tape_for(self, nest: object) -> Tape | None:
        """The tape, if any of these tensors is not to be waited for. The first such starts it."""
        if self.settings.deferred is False:
            return None
        parts = self.framework.parts(nest) if not self.settings.deferred else ()
        if not self.settings.deferred and all(map(self.framework.is_on_host, parts)):
            return None
        if self.tape is None:
            self.tape = Tape(self.tracer, everything=bool(self.settings.deferred))
            self.training = DeferredTraining(self.training, self.tape)
        return self.tape

    def settle(self) -> None:
        if self.tape is not None:
            self.tape.settle()

    def refresh(self) -> None:
        """Call when `enabled` or the step has changed."""
        steps = self.settings.steps
        live = self.enabled and (steps is None or self.clock.moment.step in steps)
        if self.live and not live:
            self.stalls.forget()
        if live and not self.live and self.tape is not None:
            self.tape.distrust()
        self.live = live

    def attend(self, event: Callable[..., Result], *arguments: Any) -> Result | None:
        """Run `event` unseen by the framework's hooks. A fault in it does not reach the script."""
        try:
            with self.lock, self.framework.unobserved(), np.errstate(all="ignore"):
                return event(*arguments)
        except NonFiniteError:
            raise
        except Exception as error:
            if isinstance(error, Warning):  # a finding, in a program that turns warnings to errors
                raise
            self.fault(error)
            return None

    def fault(self, error: Exception) -> None:
        if self.own_fault:
            return
        self.own_fault = message = (
            f"finitely failed inside itself ({type(error).__name__}: {error}). The run goes on, "
            "but an origin may be missed. Please report this."
        )
        try:
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        except RuntimeWarning:
            print(message, file=sys.stderr)

    def op_ran(
        self, call: Call, outputs: Sequence[Tensor | None], in_place: bool, grad: bool
    ) -> None:
        """`call` met or made bad values. `grad` is whether gradients are being recorded."""
        for tensor, stain in zip(outputs, self.tracer.trace(call, outputs), strict=True):
            if stain is None or not stain.kinds:
                continue
            if self.settings.strict and (trail := stain.culprit()):
                self.strict(self.tracer.situation(call.op), trail, stain.kinds)
            if call.is_loss and not grad and not self.training.in_backward:
                self.results.returned(tensor, stain, words.familiar(call.op), call.op)
            elif (
                in_place
                and not self.training.in_step
                and not all(t.deliberate for t in stain.trails)
            ):
                self.state.tensor_written(tensor, call.op)

    def strict(self, at: Situation, trail: Trail, kinds: int) -> None:
        """Under `strict`, every non-finite output is harm."""
        if self.settings.strict and self.settings.chooses(at):
            trail.birth.chosen = True
            summary = f"{words.kinds(kinds)} from {words.familiar(at.op)}{self.inquest.when(at)}"
            self.inquest.convict("strict", trail, at, summary, "strict mode allows none")

    def op_tested(self, op: str, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """An op has made booleans or counts of `operands`. With no outputs, Python has them."""
        if trail := self._tested_trail(op, operands):
            for output in outputs:
                self.tracer.record_test(output, trail)
            if not outputs:
                self.deaths.tested(trail, self.tracer.situation(op), sys._getframe(1))

    def op_raised(
        self,
        op: str,
        operands: Sequence[Tensor],
        error: Exception,
        is_the_cause: Callable[[], bool],
    ) -> bool:
        self.settle()
        stains = [stain for operand in operands if (stain := self.tracer.look(operand, op))]
        trail = _heaviest([stain.culprit() for stain in stains])
        if "assert" in op:
            trail = self._tested_trail(op, operands)
        elif trail is not None and not is_the_cause():
            return False
        if trail is not None:
            at = self.tracer.situation(op)
            Culprit(trail, at, "refused the value").pin_to(error)
            self.stalls.bad_attempt(Attempt(trail, at, "operand"))
        return trail is not None

    def nan_expected(self, op: str, operands: Sequence[Tensor]) -> None:
        """A NaN-aware reduction has used these."""
        for operand in operands:
            if stain := self.tracer.look(operand, op):
                for trail in stain.present(stain.nan):
                    trail.birth.expected = True

    def read(self, tensor: object, way: str) -> None:
        """The script reads a tensor, by `item`, `tolist`, `numpy`, `print` or `bool`."""
        parts = self.framework.parts(tensor)
        if self.tape_for(parts):
            self.settle()
        if way != "print":
            self.op_tested(way, parts, ())
        for part in parts if way != "bool" else ():
            if stain := self.tracer.look(part, way):
                self.results.read(stain, way)
                self.tracer.depart(stain, way)

    def model_called(self, name: str, inputs: object) -> None:
        """An outermost module is called. This is where a bad sample can be told by its number."""
        self.deaths.moved_on()
        self.state.sweep(name)
        for part in self._on_host(self.framework.parts(inputs)):
            stain = (
                self.tracer.look(part, name, "An argument")
                if self.framework.is_float(part)
                else None
            )
            if stain and stain.values.ndim and not all(map(is_mask, stain.trails)):
                self.tracer.record(part, self._entered(stain, name))

    def model_returned(self, name: str, outputs: object, grad: bool) -> None:
        self.state.sweep(name)
        if grad:
            return
        parts = self.framework.parts(outputs)
        if self.tape is not None:
            tape_results(self.tape, list(filter(self.tape.defers, parts)), name)
        for part in self._on_host(parts):
            if stain := self.tracer.look(part, name, "The result"):
                self.results.returned(part, stain, name, name)

    def check_failed(self, nest: object, message: str) -> None:
        self.settle()
        stains = [self.tracer.look(part, "check") for part in self.framework.parts(nest)]
        if trail := _heaviest([stain.culprit() for stain in stains if stain and stain.kinds]):
            self.inquest.convict("check", trail, self.tracer.situation("check"), message, "failed")

    def finish(self, error: BaseException | None) -> None:
        """The guarded code has ended, by `error` if by one."""
        self.settle()
        if not self.live:
            return
        failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
        if error is not None and failed:
            self.deaths.died(error)
        else:
            self.state.sweep("exit")
            self.stalls.ending()

    def _on_host(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Those of the tensors that can be looked at without waiting."""
        if self.tape is None and all(map(self.framework.is_on_host, tensors)):
            return tensors
        tape = self.tape_for(tensors)
        return tensors if tape is None else [t for t in tensors if not tape.defers(t)]

    def _entered(self, stain: Stain, name: str) -> Stain:
        at = self.tracer.situation(name)
        trails = []
        for label, trail in enumerate(stain.trails, 1):
            mask = stain.bad if stain.labels is None else stain.bad & (stain.labels == label)
            is_first = all(hop.event != "entered" or hop.op == name for hop in trail.hops)
            if is_first and mask.any() and not is_mask(trail) and mask.ndim > 1:
                samples = [
                    str(n) for n in np.flatnonzero(mask.any(axis=tuple(range(1, mask.ndim))))
                ]
                noun = "sample" if len(samples) == 1 else "samples"
                trail = trail.after("entered", at, f"{noun} {words.listed(samples)} of the batch")
            trails.append(trail)
        return replace(stain, trails=trails)

    def _tested_trail(self, op: str, operands: Sequence[Tensor]) -> Trail | None:
        trails: list[Trail | None] = []
        for operand in operands:
            shadow = self.tracer.shadow(operand)
            if shadow is not None and shadow.tested:
                trails += shadow.trails
            elif shadow is not None and all(map(is_mask, shadow.trails)) and not shadow.kinds & NAN:
                continue
            elif stain := self.tracer.look(operand, op):
                trails.append(stain.culprit(lambda trail, is_nan: is_nan or not is_mask(trail)))
        return _heaviest(trails)


def _heaviest(trails: Sequence[Trail | None]) -> Trail | None:
    return max(filter(None, trails), key=lambda trail: trail.weight, default=None)
