"""The slow path of the dispatch mode: ops that are not plainly clean."""

from __future__ import annotations

import dis
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from finitely.torch import private
from finitely.torch.guard import families
from finitely.torch.guard.calls import Evidence, describe
from finitely.torch.guard.framework import is_float, parts, values
from finitely.torch.guard.plans import Kind, Plan
from finitely.torch.guard.threads import here
from finitely.torch.scans import any_bad, kinds
from finitely.tracing.session import Session
from finitely.tracing.sites import PLUMBING, frames_from, roles

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# `x[index] = number` makes a tensor of the number first.
_ASSIGNMENTS = ("STORE_SUBSCR", "STORE_SLICE")


def _written(plan: Plan, args: Args, kwargs: Kwargs) -> Iterator[tuple[str, Tensor]]:
    for position, name in plan.written:
        for part in parts(args[position] if position < len(args) else kwargs.get(name)):
            yield name, part


def gather_evidence(session: Session, plan: Plan, args: Args, kwargs: Kwargs) -> Evidence:
    """Before an in-place op, keep what it would destroy and tracing will need."""
    tracer, evidence = session.tracer, {}
    read = {part.data_ptr() for part in parts(args[plan.is_blind :])}
    for _, tensor in _written(plan, args, kwargs):
        before = stain = None
        if tensor.data_ptr() in read:
            if tracer.shadow(tensor) or not session.training.in_step:
                stain = (found := tracer.look(tensor, plan.name)) and found.frozen()
            if stain or plan.loses_evidence:
                before = stain.values if stain else values(tensor).copy()
        evidence[tensor.data_ptr()] = before, stain
    return evidence


def op_returned(
    session: Session, plan: Plan, args: Args, kwargs: Kwargs, result: Any, evidence: Evidence | None
) -> None:
    if plan.kind is Kind.READS:
        return session.read(
            args[0], "bool" if here.testing or plan.family == "is_nonzero" else "item"
        )
    if plan.kind is Kind.ARRIVES:
        return _arrived(session, plan, result)
    if plan.is_nan_aware:
        session.nan_expected(plan.name, parts(args))
    written = [tensor for _, tensor in _written(plan, args, kwargs)]
    if plan.family in ("zero", "fill"):
        session.training.zeroed(set(map(private.storage_key, written)))
    if plan.is_foreach and not any_bad([*written, *parts(result)]):
        return _forget_overwritten(session, written)
    if evidence is None:
        evidence = {tensor.data_ptr(): (None, None) for tensor in written}
    for n, bound in enumerate(plan.items(args, kwargs)):
        _trace(session, plan, bound, plan.result_of(result, n), evidence)


def outputs_of(plan: Plan, bound: Kwargs, result: Any) -> list[Tensor]:
    """What an op has made, then what it has written to. A view of an operand is neither."""
    operands = set(map(private.storage_key, parts(bound)))
    fresh = [part for part in parts(result) if private.storage_key(part) not in operands]
    return fresh + parts([bound[name] for _, name in plan.written])


def _trace(session: Session, plan: Plan, bound: Kwargs, result: Any, evidence: Evidence) -> None:
    if isinstance(result, bool):  # as from torch.equal
        return session.op_tested(plan.name, parts(bound), ())
    outputs = outputs_of(plan, bound, result)
    floats = [output for output in outputs if is_float(output)]
    if not any_bad(floats):
        _forget_overwritten(session, floats)
        if len(floats) == len(outputs):
            return None
        inputs = parts(bound)
        if not any(session.tracer.shadow(tensor) or kinds(tensor) for tensor in inputs):
            return None
        if plan.family == "copy" and _copies_a_storage(session, bound["self"], bound["src"]):
            return None
        if not floats:
            makes_booleans = outputs[0].dtype == torch.bool
            tested = [t for t in inputs if makes_booleans or _is_tested(session, t)]
            session.op_tested(plan.name, tested, outputs)
    if numbers := [output for output in outputs if output.dtype != torch.bool]:
        call = describe(plan, bound, evidence, numbers[0])
        traced = [output if output.dtype != torch.bool else None for output in outputs]
        session.op_ran(call, traced, in_place=bool(plan.written), grad=torch.is_grad_enabled())


def _is_tested(session: Session, tensor: Tensor) -> bool:
    shadow = session.tracer.shadow(tensor)
    return shadow is not None and shadow.tested


def _copies_a_storage(session: Session, target: Tensor, source: Tensor) -> bool:
    """`deepcopy` and shared memory move a storage as bytes."""
    shadow = session.tracer.shadow(source) if source.dtype == target.dtype == torch.uint8 else None
    if shadow is None or shadow.itemsize == 1:
        return False
    region = session.framework.region(target)
    if region.whole and session.framework.region(source).whole:
        session.tracer.ledger.keep(region.key, region.storage, shadow.copy())
    return True


def _forget_overwritten(session: Session, written: list[Tensor]) -> None:
    for tensor in written:
        if is_float(tensor) and (shadow := session.tracer.shadow(tensor)):
            shadow.untouched = None
            region = session.framework.region(tensor)
            if region.whole:
                session.tracer.ledger.forget(region.key)


def _arrived(session: Session, plan: Plan, result: Any) -> None:
    for tensor in parts(result):
        if (found := kinds(tensor)) and not session.tracer.shadow(tensor):
            op, nature, way = arrival_of(plan, tensor)
            at = session.tracer.situation(op)
            trail = session.tracer.arrive(tensor, found, at, nature, way)
            if nature != "uninitialised":
                session.strict(at, trail, found)


def arrival_of(plan: Plan, tensor: Tensor) -> tuple[str, str, str]:
    """The user's name for the op, the nature of its values, and how they may have left torch."""
    if plan.family in families.UNINITIALISED:
        return plan.name, "uninitialised", ""
    if plan.family == "set":
        return plan.name, "input", "load"
    if not tensor.untyped_storage().resizable():
        return "from_numpy", "input", "numpy"
    frames = frames_from(sys._getframe(1))
    caller = next((f for f in frames if roles[f.f_code.co_filename] != PLUMBING), None)
    if caller is not None and dis.opname[caller.f_code.co_code[caller.f_lasti]] in _ASSIGNMENTS:
        return "setitem", "written", ""
    return "tensor", "input", "tolist" if tensor.ndim else "item"


def op_raised(session: Session, plan: Plan, args: Args, kwargs: Kwargs, error: Exception) -> bool:
    def is_the_cause() -> bool:
        """An op that fails in the same way on good values has some other complaint."""
        if not plan.is_builtin or "linalg" in plan.name:
            return True
        tame_args, tame_kwargs = private.tree_map(
            lambda value: _tamed(session, value), (args, kwargs)
        )
        devices = list({part.device for part in parts(args) if not part.is_cpu})
        try:
            with (
                torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cpu"),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")
                plan.run(*tame_args, **tame_kwargs)
        except Exception as again:
            return str(again) != str(error)
        return True

    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(
        error
    ):
        return False
    return session.op_raised(plan.name, parts([args, kwargs]), error, is_the_cause)


def _tamed(session: Session, value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.clone_state()
    if not isinstance(value, Tensor):
        return value
    copy = value.detach().clone()
    if (
        value.layout == torch.strided
        and not value.is_nested
        and (stain := session.tracer.look(value, ""))
    ):
        copy[torch.from_numpy(stain.bad.copy())] = 0.5 if stain.kinds else 0
    return copy
