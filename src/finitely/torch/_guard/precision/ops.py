"""Shadows the ops of the forward and the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from finitely._guard.context import OpContext
from finitely._guard.provenance.calls import Flow
from finitely._precision import integers
from finitely._precision.blame import has_jumped, with_range_loss
from finitely._precision.differences import MASK, UNBOUNDED, Difference, Sample, compare
from finitely._precision.drifts import Drift
from finitely._precision.errors import SUBTRACTING, Error, Output
from finitely._precision.judge import Judge
from finitely.torch import _internals
from finitely.torch._guard import families
from finitely.torch._guard.bound import Call
from finitely.torch._guard.precision import kernels
from finitely.torch._guard.precision.integers import JOINING, Integers, holds
from finitely.torch._guard.precision.shadows import (
    DTYPE_NAMES,
    SAMPLED,
    WIDER,
    Shadow,
    Shadows,
    fills_storage,
    overlaps,
    sample,
    view_key,
)
from finitely.torch._guard.precision.wider import is_random, run_wider
from finitely.torch._internals import storage_key

Context = Callable[[], OpContext]

_MAX_KEPT = 1 << 22  # elements of a target, to repeat an op that sums into it
_MAX_VIEWS = 256  # of a storage, that are followed over updates
_DRIFTING = 512  # elements of each such view
_ZEROING = {"zero", "zeros", "ones"}


class OpShadows:
    def __init__(self, judge: Judge, shadows: Shadows) -> None:
        self._judge, self._shadows = judge, shadows
        self._integers = Integers(judge.integers, shadows)

    def prepare(self, call: Call) -> dict[int, Tensor]:
        """Before an op overwrites its own operand. Returns old values, by the target's id."""
        read, old = set(map(storage_key, call.operands())), {}
        is_sum = call.plan.flow in (Flow.LINEAR, Flow.ALL) or call.named().get("accumulate")
        for target in call.targets():
            if target.dtype in DTYPE_NAMES and target.numel() and storage_key(target) in read:
                self._shadows.cut_stale([target])  # after the write, that can no longer be told
                is_needed = not _moves(call) or any(map(self._shadows.find, call.operands()))
                if is_needed and not self._shadows.is_too_small_a_part(target):
                    self._shadows.make(target)
                if is_sum and target.numel() <= _MAX_KEPT:
                    old[id(target)] = target.clone()
        return old

    def ran(self, call: Call, old: dict[int, Tensor], context: Context) -> None:
        shadows, family, operands = self._shadows, call.plan.family, call.operands()
        given = set(map(storage_key, operands))
        targets = call.targets()
        outputs = {
            position: output
            for position, output in enumerate(call.outputs())
            if output is not None and output.numel()
            if storage_key(output) not in given or any(output is one for one in targets)
        }
        floats = {n: output for n, output in outputs.items() if output.dtype in DTYPE_NAMES}
        found = [shadow for shadow in map(shadows.find, operands) if shadow]
        has_error = any(shadow.values is not None for shadow in found)
        if has_error:
            self._integers.decided(call, outputs, context)
        for output in outputs.values():
            if output.dtype not in DTYPE_NAMES and shadows.entries.get(output):
                shadows.cut(output)  # its bits were written as integers
        # Random numbers and branches are the real run's.
        is_exact = not has_error and (is_random(call) or _moves(call))
        if is_exact or family in integers.STEPPING or family in _ZEROING:
            self._take_real(floats, found)
        elif any(map(shadows.is_too_small_a_part, targets)):
            self._judge.unshadowed(call.plan.name)
            for output in floats.values():
                shadows.cut(output)
        elif floats:
            self._shadow(call, floats, old, context)

    def measured(self, tensor: Tensor, context: Context, most: int) -> Error | None:
        """The error of a tensor as it is now. None if it has no shadow."""
        self._shadows.cut_stale([tensor])
        if (shadow := self._shadows.find(tensor)) is None or shadow.values is None:
            return None
        difference = compare(*self._shadows.samples(tensor, most))
        output = Output("read", shadow.dtype, difference, [shadow.error], context, rounds=False)
        return self._judge.blame.error_of(output)

    def entered(self, tensor: Tensor, exact: Tensor, context: Context) -> None:
        """`tensor` was made from Python's numbers, which `exact` holds as they were."""
        shadow = self._shadows.put(tensor, exact.to(WIDER[tensor.dtype]), may_keep=False)
        difference = compare(*self._shadows.samples(tensor))
        output = Output("tensor", shadow.dtype, difference, [], context)
        self._keep(
            tensor,
            shadow,
            self._integers.with_merging(output, [exact], tensor.dtype),
            has_error=False,
        )

    def foreign_op_ran(self, call: Call, made: Collection[int], context: Context) -> None:
        """It is not run again, as it may have effects. Its own ops have `made` these storages."""
        floats = [one for one in call.outputs() if one is not None and one.dtype in DTYPE_NAMES]
        self._shadows.cut_stale(floats)
        if unseen := [one for one in floats if storage_key(one) not in made]:
            self._judge.unshadowed(call.plan.name)
        for tensor in unseen:
            self._shadows.cut(tensor)
        if kernels.has_reference(call.plan) and isinstance(call.result, Tensor) and floats:
            peak = np.abs(np.nan_to_num(sample(call.result), neginf=0)).max(initial=0)
            kernels.check_if_due(self._judge.kernels, call, peak, context)

    def _shadow(
        self, call: Call, floats: dict[int, Tensor], old: dict[int, Tensor], context: Context
    ) -> None:
        shadows, operands, first = self._shadows, call.operands(), next(iter(floats.values()))
        found = [shadow for shadow in map(shadows.find, operands) if shadow]
        in_use = {storage_key(shadow.values) for shadow in found if shadow.values is not None}
        has_error, in_use = bool(in_use), in_use | set(map(storage_key, operands))
        if not has_error and DTYPE_NAMES[first.dtype] == "float64":
            if first.numel() > 1:  # one value is like a Python float
                self._judge.unshadowed(call.plan.name)
            return self._take_real(floats, found)
        if (wide := run_wider(call, WIDER[first.dtype], shadows.view)) is None:
            self._judge.unshadowed(call.plan.name)
        subtracts = has_error and call.plan.family in SUBTRACTING
        given = Output(
            call.plan.family,
            "",
            Difference(),
            list(filter(None, (shadows.error_of(one, subtracts) for one in operands))),
            context,
            _internals.is_in_autocast(),
            rounds=not _moves(call),
        )
        for position, tensor in floats.items():
            values = wide[position] if wide and position < len(wide) else None
            if values is None or values.shape != tensor.shape or overlaps(tensor):
                shadows.cut(tensor)
                continue
            shadow = shadows.put(tensor, values, may_keep=storage_key(values) not in in_use)
            in_use.add(storage_key(values))
            real, true = shadows.samples(tensor)
            output = given._replace(dtype=shadow.dtype, difference=compare(real, true))
            others = (one for one in operands if storage_key(one) != storage_key(tensor))
            if has_jumped(output) and shadows.cut_stale(others):
                shadows.cut(tensor)
                continue
            output = with_range_loss(output, real, true)
            if output.own is None and has_jumped(output, far=True):
                output = self._with_own_error(call, position, old, output, has_error)
            elif tensor is call.result and (not tensor.is_cpu or kernels.has_reference(call.plan)):
                # A fault that the kernel has in every dtype is in the shadow too.
                kernels.check_if_due(self._judge.kernels, call, output.difference.peak, context)
            if output.difference.has_masks:
                self._take_masks(tensor)
            entering = self._integers.entering(call, tensor)
            output = self._integers.with_merging(output, entering, tensor.dtype)
            self._keep(tensor, shadow, output, has_error)
            if any(tensor is target for target in call.targets()):
                self._follow_drift(tensor, shadow, real, true, context)

    def _take_real(self, floats: dict[int, Tensor], operands: Sequence[Shadow]) -> None:
        for tensor in floats.values():
            self._shadows.take_real(tensor, max((one.error.cut for one in operands), default=0))

    def _keep(self, tensor: Tensor, shadow: Shadow, output: Output, has_error: bool) -> None:
        error, difference = self._judge.blame.error_of(output), output.difference
        if not fills_storage(tensor):
            if error.loss is not None and 2 * error.relative >= shadow.error.relative:
                shadow.error = error
            self._shadows.sign(tensor)
        elif not difference.error and (tensor.numel() <= SAMPLED or not has_error):
            self._shadows.take_real(tensor, error.cut)
        else:
            shadow.error, shadow.signature = error, difference.error
            if difference.has_masks:
                self._shadows.sign(tensor)

    def _with_own_error(
        self, call: Call, position: int, old: dict[int, Tensor], output: Output, has_error: bool
    ) -> Output:
        """Tell an op that loses digits from one that amplifies their loss."""
        tensor, own = call.outputs()[position], output.difference.error
        assert tensor is not None
        if has_error:
            if not all(id(target) in old for target in call.targets()):
                return output
            alone = run_wider(call, WIDER[tensor.dtype], lambda one: old.get(id(one)))
            if not alone or (values := alone[position]) is None:
                return output
            own = compare(sample(tensor), sample(values)).error
        if 2 * own < output.difference.error:
            return output
        kernels.check(self._judge.kernels, call, position, output.context)
        return output._replace(own=("inner", own))

    def _take_masks(self, tensor: Tensor) -> None:
        """A mask is meant to leave nothing of the score that it is added to."""
        view = self._shadows.view(tensor)
        if view is not None and not view.is_complex():
            is_value = (view > MASK) & (view < UNBOUNDED)
            view.copy_(torch.where(is_value, view, tensor.to(view.dtype)))

    def _follow_drift(
        self, tensor: Tensor, shadow: Shadow, real: Sample, true: Sample, context: Context
    ) -> None:
        key, step = view_key(tensor), real.size // _DRIFTING | 1
        real, true = real[::step].copy(), true[::step].copy()
        if (drift := shadow.drifts.get(key)) is not None:
            drift.wrote(real, true)
            self._judge.written(drift, tensor, context)
        elif key in shadow.drifts:
            shadow.drifts[key] = Drift(shadow.dtype, real, true)
        elif len(shadow.drifts) < _MAX_VIEWS:
            shadow.drifts[key] = None


def _moves(call: Call) -> bool:
    """Whether it only moves values, and rounds none."""
    plan = call.plan
    if plan.family in families.COPIES or plan.family in JOINING:
        made = next(filter(torch.is_tensor, call.outputs()), None)
        return made is None or all(holds(made.dtype, one.dtype) for one in call.operands())
    is_sum = plan.family.startswith(("index_put", "put")) and call.named().get("accumulate")
    return plan.flow is Flow.MOVE and not (plan.family in families.CONSTANTS or is_sum)
