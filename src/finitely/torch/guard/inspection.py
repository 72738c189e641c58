"""The slow path of the dispatch mode: ops that are not plainly clean."""

from __future__ import annotations

import dis
import inspect
import warnings
from collections.abc import Callable, Iterator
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
    if plan.family in ("zero", "fill") and session.steps.marks:
        session.steps.zeroed(written)
    if evidence is None:
        evidence = {tensor.data_ptr(): (None, None) for tensor in written}
    if not plan.is_foreach:
        return _trace(session, plan, plan.bind(args, kwargs), result, written, evidence)
    if not any_bad([*written, *parts(result)]):
        return _forget_overwritten(session, written)
    bound = plan.bind(args, kwargs)
    for n in range(len(args[0])):
        one = {name: v[n] if isinstance(v, list | tuple) and v else v for name, v in bound.items()}
        targets = parts([one[name] for _, name in plan.written if name != "found_inf"])
        _trace(session, plan, one, None if plan.written else result[n], targets, evidence)


def _trace(
    session: Session,
    plan: Plan,
    bound: Kwargs,
    result: Any,
    written: list[Tensor],
    evidence: Evidence,
) -> None:
    inputs = parts(list(bound.values()))
    if isinstance(result, bool):  # as from torch.equal
        return session.op_tested(plan.name, inputs, ())
    outputs = parts(result[0] if plan.first_output_only and isinstance(result, tuple) else result)
    keys = set(map(private.storage_key, inputs))
    fresh = [output for output in outputs if private.storage_key(output) not in keys]
    outputs = [*fresh, *written]
    floats = [output for output in outputs if is_float(output)]
    if any_bad(floats):
        numbers = outputs
    else:
        _forget_overwritten(session, written)
        stained = (
            any(session.tracer.shadow(t) or kinds(t) for t in inputs)
            if len(floats) < len(outputs)
            else False
        )
        if not stained:
            return None
        if plan.family == "copy" and _copies_a_storage(session, bound["self"], bound["src"]):
            return None
        if not floats:
            session.op_tested(
                plan.name, [t for t in inputs if _is_tested(session, t, outputs)], fresh
            )
        numbers = [output for output in outputs if output.dtype != torch.bool]
    if numbers:
        call = describe(plan, bound, evidence, numbers[0])
        traced = [output if output.dtype != torch.bool else None for output in outputs]
        session.op_ran(call, traced, in_place=bool(written), grad=torch.is_grad_enabled())


def _is_tested(session: Session, operand: Tensor, outputs: list[Tensor]) -> bool:
    shadow = session.tracer.shadow(operand)
    return outputs[0].dtype == torch.bool or (shadow is not None and shadow.tested)


def _copies_a_storage(session: Session, target: Tensor, source: Tensor) -> bool:
    """`deepcopy` and shared memory move a storage as bytes."""
    shadow = session.tracer.shadow(source) if source.dtype == target.dtype == torch.uint8 else None
    if shadow is None or shadow.itemsize == 1:
        return False
    region = session.framework.region(target)
    if region.whole and session.framework.region(source).whole:
        session.tracer.ledger.keep(region, shadow.copy())
    return True


def _forget_overwritten(session: Session, written: list[Tensor]) -> None:
    for tensor in written:
        if is_float(tensor) and session.tracer.shadow(tensor):
            region = session.framework.region(tensor)
            if region.whole:
                session.tracer.ledger.forget(region.key)


def _arrived(session: Session, plan: Plan, result: Any) -> None:
    for tensor in parts(result):
        if not kinds(tensor) or session.tracer.shadow(tensor):
            continue
        if plan.family in families.UNINITIALISED:
            session.tracer.arrive(tensor, plan.name, "uninitialised")
            continue
        if plan.family == "set":
            stain = session.tracer.arrive(tensor, plan.name, "input")
        elif not tensor.untyped_storage().resizable():
            stain = session.tracer.arrive(tensor, "from_numpy", "input", "numpy")
        elif _is_assigned():
            stain = session.tracer.arrive(tensor, "setitem", "written")
        else:
            stain = session.tracer.arrive(
                tensor, "tensor", "input", "tolist" if tensor.ndim else "item"
            )
        session.any_output(plan.name, stain)


def _is_assigned() -> bool:
    """Whether the caller is running `x[index] = number`, which makes a tensor of the number."""
    frames = frames_from(inspect.currentframe())
    caller = next((f for f in frames if roles[f.f_code.co_filename] != PLUMBING), None)
    return caller is not None and dis.opname[caller.f_code.co_code[caller.f_lasti]] in (
        "STORE_SUBSCR",
        "STORE_SLICE",
    )


def op_raised(session: Session, plan: Plan, args: Args, kwargs: Kwargs, error: Exception) -> bool:
    def is_the_cause() -> bool:
        """An op that fails in the same way on good values has some other complaint."""
        if not plan.is_builtin or isinstance(error, torch.linalg.LinAlgError):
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


def with_guarded_branches(mode: Any, args: Args) -> Args:
    """The functions that `torch.cond` and its kin call would otherwise run outside the mode."""

    def guarded(branch: Callable[..., Any]) -> Callable[..., Any]:
        def run(*operands: Any, **options: Any) -> Any:
            private.push_mode(mode)
            try:
                return branch(*operands, **options)
            finally:
                private.remove_mode(mode)

        return run

    return tuple(guarded(arg) if inspect.isfunction(arg) else arg for arg in args)
