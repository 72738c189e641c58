"""Runs an op on the CPU in float64, from its real operands, to see whether its kernel is right."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finitely import reference
from finitely._core.limits import LIMITS
from finitely._guard.context import OpContext
from finitely._guard.provenance.calls import Flow
from finitely._precision.differences import Sample
from finitely._precision.kernels import KernelRule
from finitely.torch import _internals
from finitely.torch._guard.bound import Call
from finitely.torch._guard.plans import Plan
from finitely.torch._guard.precision.shadows import DTYPE_NAMES, sample
from finitely.torch._guard.precision.wider import rounds_float32, run_wider

_MAX_ROWS, _MAX_WHOLE = 1 << 18, 1 << 22  # elements
_UNIT_OF_PRODUCTS = 2.0**-8  # where float32 is multiplied in TF32 or bfloat16


def has_reference(plan: Plan) -> bool:
    return _reference_of(plan) is not None


def check_if_due(
    rule: KernelRule, call: Call, peak: float, context: Callable[[], OpContext]
) -> None:
    output = call.result
    if rule.is_due((call.plan, output.dtype, output.shape, output.device), peak):
        check(rule, call, 0, context)


def check(rule: KernelRule, call: Call, position: int, context: Callable[[], OpContext]) -> None:
    # Sums that are kept in a narrow type are judged by what they reach. Attention may mask a row.
    if (
        call.plan.written
        or call.plan.flow in (Flow.LINEAR, Flow.MOVE)
        or "scaled_dot_product" in call.plan.name
    ):
        return
    call = _with_fewer_rows(call)
    output = call.outputs()[position]
    assert output is not None
    if sum(one.numel() for one in (output, *call.operands())) > _MAX_WHOLE:
        return
    dtype, formula = DTYPE_NAMES[output.dtype], _reference_of(call.plan)
    operand_types = filter(None, (DTYPE_NAMES.get(one.dtype) for one in call.operands()))
    unit = max(LIMITS[one].unit for one in (dtype, *operand_types))
    if rounds_float32(call.plan, output):
        unit = max(unit, _UNIT_OF_PRODUCTS)

    random = np.random.default_rng(0)

    def exact(moved_by: float) -> Sample | None:
        on_host = call.mapped(functools.partial(_on_host, moved_by, random))
        if formula is not None:
            values = _internals.as_numpy(on_host.args[0])
            axis = on_host.plan.bind(on_host.args, on_host.kwargs).get("dim", -1)
            outputs: Any = [torch.as_tensor(formula(values, axis))]
        else:
            outputs = run_wider(on_host, torch.float64, lambda _: None) or []
        wide = outputs[position] if position < len(outputs) else None
        return None if wide is None or wide.shape != output.shape else sample(wide, _MAX_WHOLE)

    judge = "finitely.reference" if formula else "the CPU, in float64,"
    operands = (sample(one) for one in call.operands() if one.dtype in DTYPE_NAMES)
    rule.check(sample(output, _MAX_WHOLE), exact, operands, dtype, unit, judge, context)


@functools.cache
def _reference_of(plan: Plan) -> Callable[..., Any] | None:
    """For an op with the name and the arguments of a softmax, whoever has written it."""
    arguments = [one.name for one in plan.arguments[1:]]
    if not plan.arguments or set(arguments) - {"dim", "half_to_float", "dtype"}:
        return None
    if plan.family.endswith("log_softmax"):
        return reference.log_softmax
    return reference.softmax if plan.name.strip("_") == "softmax" else None


def _on_host(moved_by: float, random: np.random.Generator, name: str, value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, Tensor):
        return value
    if value.dtype not in DTYPE_NAMES:
        return value.cpu()
    wide = value.cpu().to(torch.complex128 if value.is_complex() else torch.float64)
    if not moved_by:
        return wide
    return wide * torch.as_tensor(1 + random.uniform(-moved_by, moved_by, wide.shape), device="cpu")


def _with_fewer_rows(call: Call) -> Call:
    """Some of a large call, if its rows or its elements do not depend on each other."""
    plan, output = call.plan, call.result
    is_softmax = "softmax" in plan.family and (plan.is_builtin or _reference_of(plan))
    is_large = isinstance(output, Tensor) and output.numel() > _MAX_ROWS
    if not (is_large and (plan.flow is Flow.POINTWISE or is_softmax)):
        return call
    axis = plan.bind(call.args, call.kwargs).get("dim", -1) if is_softmax else None
    excess, index = output.numel() // _MAX_ROWS, []
    for dim, length in enumerate(output.shape):
        step = 1 if axis in (dim, dim - output.ndim) else max(min(excess, length), 1)
        index.append(slice(None, None, step))
        excess //= step

    def some(_: str, value: Any) -> Any:
        is_tensor = isinstance(value, Tensor) and value.ndim
        return value.expand(output.shape)[tuple(index)] if is_tensor else value

    return call.mapped(some)._replace(result=some("", output))
