"""Shadows the ops that update weights and an optimizer's state.

The model always runs on the real weights, or chaos would look like error. So only a sample of each
tensor needs a shadow here, and that is kept on the CPU, in float64, from step to step.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from finitely._guard.context import OpContext
from finitely._guard.provenance.calls import Flow
from finitely._precision import integers
from finitely._precision.blame import with_range_loss
from finitely._precision.differences import compare
from finitely._precision.drifts import Drift
from finitely._precision.errors import Error, Output
from finitely._precision.judge import Judge
from finitely._precision.updates import History
from finitely.torch._guard import families
from finitely.torch._guard.bound import Call
from finitely.torch._guard.precision.shadows import DTYPE_NAMES, ByStorage, spaced, view_key
from finitely.torch._guard.precision.wider import is_random, run_wider
from finitely.torch._internals import as_numpy

_SAMPLED = 1 << 11
_MAX_VIEWS = 1 << 12


@dataclass(eq=False)
class _Tracked:
    real: Tensor  # as it was after the last write that was seen
    ideal: Tensor
    error: Error = field(default_factory=Error)
    history: History | None = None


class UpdateShadows:
    def __init__(self, judge: Judge, is_weight: Callable[[Tensor], object]) -> None:
        self._judge, self._is_weight = judge, is_weight
        self.tracked: ByStorage[dict[object, _Tracked]] = ByStorage()

    def prepare(self, call: Call) -> dict[int, Tensor] | None:
        """The real sample of each tensor, by its id. None unless the op is elementwise."""
        plan, tensors = call.plan, [*call.operands(), *call.targets()]
        if not (plan.flow is Flow.POINTWISE or plan.family in families.COPIES) or not tensors:
            return None
        shape = max(tensors, key=Tensor.numel).shape
        if any(one.is_complex() or not one.numel() for one in tensors):
            return None
        if any(one.numel() > 1 and one.shape != shape for one in tensors):
            try:
                shape = torch.broadcast_shapes(*(one.shape for one in tensors))
            except RuntimeError:
                return None
        return {id(one): _sample(one if one.numel() == 1 else one.expand(shape)) for one in tensors}

    def ran(
        self, call: Call, before: dict[int, Tensor] | None, context: Callable[[], OpContext]
    ) -> None:
        outputs = call.outputs()
        floats = {
            n: one
            for n, one in enumerate(outputs)
            if one is not None and one.dtype in DTYPE_NAMES and one.numel()
        }
        is_decision = call.plan.family in integers.STEPPING
        if not floats or is_random(call) or is_decision:
            return
        if before is None:
            if call.plan.flow is not Flow.MOVE:
                self._judge.unshadowed(call.plan.name)
            return
        found = {id(one): self._find(one, before[id(one)]) for one in call.operands()}
        ideals = {key: one.ideal for key, one in found.items() if one is not None}
        wide = _run(call, before | ideals)
        if wide is None:
            return self._judge.unshadowed(call.plan.name)
        errors = [one.error for one in found.values() if one is not None]
        replaced = call.args[0] if self.may_replace_a_weight(call) else None
        alone = (
            _run(call, before) if ideals and (call.plan.written or replaced is not None) else wide
        )
        for position, tensor in floats.items():
            real, ideal = _sample(tensor), wide[position] if position < len(wide) else None
            if ideal is None or ideal.shape != real.shape:
                continue
            values, true, dtype = _array(real), _array(ideal), DTYPE_NAMES[tensor.dtype]
            output = Output(call.plan.family, dtype, compare(values, true), errors, context)
            output = with_range_loss(output, values, true)
            new = _Tracked(real, ideal, self._judge.blame.error_of(output))
            source = tensor if replaced is None else replaced
            if (old := before.get(id(source))) is not None and alone is not None:
                new.history = _history_after(dtype, old, self._find(source, old))
                others = [one.error for key, one in found.items() if one and key != id(source)]
                exact = _array(alone[position])
                new.history.wrote(values, true, compare(values, exact).error, others, context)
                if call.plan.family == "mul" and self._is_weight(tensor):
                    name = functools.partial(self._judge.name_of, tensor)
                    self._judge.updates.multiplied(
                        new.history, _array(old), values, exact, context, name
                    )
            views = self.tracked.get(tensor) or self.tracked.set(tensor, {})
            if len(views) < _MAX_VIEWS:
                views[view_key(tensor)] = new

    def may_replace_a_weight(self, call: Call) -> bool:
        """As in `weight.data = weight.data - step`."""
        weight, result = call.args[0] if call.args else None, call.result
        if call.plan.written or call.plan.family not in ("add", "sub", "addcdiv", "addcmul"):
            return False
        if not (isinstance(weight, Tensor) and isinstance(result, Tensor)):
            return False
        return view_key(weight) == view_key(result) and bool(self._is_weight(weight))

    def history(self, tensor: Tensor) -> History | None:
        tracked = (self.tracked.get(tensor) or {}).get(view_key(tensor))
        return tracked.history if tracked else None

    def _find(self, tensor: Tensor, real: Tensor) -> _Tracked | None:
        """None if something else has written to it since."""
        tracked = (self.tracked.get(tensor) or {}).get(view_key(tensor))
        return tracked if tracked is not None and torch.equal(tracked.real, real) else None


def _history_after(dtype: str, old: Tensor, earlier: _Tracked | None) -> History:
    if earlier is None or earlier.history is None:
        return History(Drift(dtype, _array(old), _array(earlier.ideal if earlier else old)))
    return replace(earlier.history, drift=copy.copy(earlier.history.drift))  # the old may live on


def _run(call: Call, samples: dict[int, Tensor]) -> Any:
    def sampled(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        is_count = name in ("state_steps", "found_inf", "grad_scale")
        return value.cpu() if is_count else samples.get(id(value), value)

    return run_wider(call.mapped(sampled), torch.float64, lambda _: None)


def _sample(tensor: Tensor) -> Tensor:
    some = spaced(tensor, _SAMPLED).cpu()
    some = some.to(torch.float64 if some.dtype in DTYPE_NAMES else some.dtype, copy=True)
    return some.reshape(()) if tensor.numel() == 1 else some


def _array(sample: Tensor) -> Any:
    return as_numpy(sample.reshape(-1))
