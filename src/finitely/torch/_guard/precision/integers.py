"""Gives the rules for integers their samples: of conversions to floats, and of decisions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from finitely._core.limits import LIMITS
from finitely._guard.context import OpContext
from finitely._guard.families import names
from finitely._guard.provenance.calls import Flow
from finitely._precision import integers
from finitely._precision.differences import Sample
from finitely._precision.errors import Output
from finitely.torch._guard import families
from finitely.torch._guard.bound import Call
from finitely.torch._guard.precision.shadows import DTYPE_NAMES, WIDER, Shadows, sample
from finitely.torch._guard.precision.wider import run_wider

JOINING = names("cat concat concatenate stack hstack vstack")
_DECIDING = {"to"} | integers.STEPPING | integers.RANKING | integers.COMPARING
_NEIGHBOURS = 1 << 16  # values that are compared as they enter a float type


@functools.cache
def holds(dtype: torch.dtype, source: torch.dtype) -> bool:
    """Whether `dtype` has every value of `source`."""
    if dtype == source or source == torch.bool or dtype not in DTYPE_NAMES:
        return True
    ours, theirs = LIMITS[DTYPE_NAMES[dtype]], LIMITS.get(DTYPE_NAMES.get(source, ""))
    if theirs is None:
        return 8 * source.itemsize <= ours.bits
    return ours.bits >= theirs.bits and ours.largest >= theirs.largest


class Integers:
    def __init__(self, rule: integers.IntegerRule, shadows: Shadows) -> None:
        self._rule, self._shadows = rule, shadows

    def entering(self, call: Call, result: Tensor) -> Iterator[Tensor]:
        """What the op has converted to the type of its result. Most ops never ask for it."""
        plan, operands = call.plan, call.operands()
        if plan.family in families.COPIES:
            yield from map(self._shadows.view_or_real, operands[:1])
        elif plan.family in ("arange", "linspace", "cumsum"):
            yield self._shadows.view_or_real(result)
        elif plan.flow is Flow.POINTWISE or plan.family in JOINING:
            yield from (one for one in operands if one.dtype not in DTYPE_NAMES)

    def with_merging(self, output: Output, sources: Iterable[Tensor], dtype: torch.dtype) -> Output:
        """Sets `own`, if values of `sources` have merged as they were converted to `dtype`."""
        is_only_rounded = 0 < output.difference.relative < 2 * LIMITS[output.dtype].unit
        for source in sources if output.own is None and is_only_rounded else ():
            if source.is_complex() or dtype.is_complex or holds(dtype, source.dtype):
                continue
            last = source.reshape(-1)[-_NEIGHBOURS:]
            if integers.may_be_labels(sample(last[-64:])):
                real, exact = (sample(one, _NEIGHBOURS) for one in (last.to(dtype), last))
                if self._rule.entered(real, exact, output):
                    return output._replace(own=("merging", output.difference.error))
        return output

    def decided(
        self, call: Call, outputs: dict[int, Tensor], context: Callable[[], OpContext]
    ) -> None:
        """For an op with an operand that has a shadow."""
        family, shadows = call.plan.family, self._shadows
        if family not in _DECIDING or call.plan.written or not outputs:
            return
        decision = outputs[position := max(outputs)]  # indices come after their values
        if decision.dtype in DTYPE_NAMES and family not in integers.STEPPING:
            return
        operands = call.operands()

        def samples() -> tuple[Sample, Sample] | None:
            if shadows.cut_stale(operands):
                return None
            types = (WIDER[one.dtype] for one in operands if one.dtype in WIDER)
            wide = run_wider(call, max(types, key=lambda one: one.itemsize), shadows.view)
            true = wide[position] if wide else None
            return None if true is None else (sample(decision), sample(true))

        errors = (shadow.error for shadow in map(shadows.find, operands) if shadow)
        view = shadows.view(operands[0]) if family == "to" else None
        self._rule.decided(
            family,
            max(errors, key=lambda error: error.relative),
            decision.dtype in (torch.int32, torch.int64),
            view is not None and integers.are_integers(sample(view)),
            samples,
            context,
        )
