"""The slow path: ops that are not plainly clean."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from finitely.paddle import buffers
from finitely.paddle.guard import nodes
from finitely.paddle.guard.calls import Evidence, Invocation, describe
from finitely.paddle.guard.framework import is_float, key, parts, region
from finitely.paddle.scans import kinds_in_place as kinds
from finitely.tracing.session import Session


def targets_of(made: Invocation) -> list[Tensor]:
    """The tensors that an op may write to."""
    if made.kwargs.get("out") is not None:
        return parts(made.kwargs["out"])
    if made.plan.writes_several:
        return parts(made.args)
    return parts(made.args[:1]) if made.plan.writes else []


def gather_evidence(session: Session, made: Invocation) -> Evidence:
    """Before an in-place op, keep what it would destroy and tracing will need."""
    plan, tracer, evidence = made.plan, session.tracer, {}
    read = {id(part) for part in parts(made.args[plan.is_blind :])}
    for tensor in targets_of(made):
        if id(tensor) in read and (tracer.shadow(tensor) or not plan.writes_several):
            stain = (found := tracer.look(tensor, plan.name)) and found.frozen()
            before = stain.values if stain else None
            if before is None and plan.loses_evidence:
                before = buffers.as_array(tensor).copy()
            evidence[id(tensor)] = before, stain
    return evidence


def op_returned(session: Session, made: Invocation, result: Any, evidence: Evidence) -> None:
    plan, tracer = made.plan, session.tracer
    inputs = parts([made.args, made.kwargs])
    if plan.is_nan_aware:
        session.nan_expected(plan.name, inputs)
    outputs, in_place = _outputs(session, made, result, inputs)
    if plan.is_uninitialised:
        for tensor in filter(kinds, outputs):
            tracer.arrive(tensor, kinds(tensor), tracer.situation(plan.name), "uninitialised", "")
        return
    if plan.is_blind and plan.base in ("fill", "full"):
        session.training.zeroed(set(map(key, outputs)))
        session.refresh()
    floats = list(filter(is_float, outputs))
    if not any(map(kinds, floats)):
        _forget_overwritten(session, floats)
        if len(floats) == len(outputs) or not any(map(tracer.shadow, inputs)):
            return
        if not floats:
            makes_booleans = outputs[0].dtype == paddle.bool
            tested = [t for t in inputs if makes_booleans or getattr(tracer.shadow(t), "tested", 0)]
            session.op_tested(plan.name, tested, outputs)
    if numbers := [output for output in outputs if output.dtype != paddle.bool]:
        made = made._replace(args=tuple(_as_tensor(session, made, arg) for arg in made.args))
        call = describe(made, evidence, numbers)
        traced = [output if output.dtype != paddle.bool else None for output in outputs]
        session.op_ran(call, traced, in_place, grad=paddle.is_grad_enabled())
        nodes.keep_bad_values(session, plan, [*inputs, *floats], floats)


def _outputs(
    session: Session, made: Invocation, result: Any, inputs: Sequence[Tensor]
) -> tuple[list[Tensor], bool]:
    """What an op has made or written, and whether it wrote. A view of an operand is neither."""
    plan, shared = made.plan, set(map(key, inputs))
    results = parts(result[: plan.results] if isinstance(result, tuple | list) else result)
    in_place = plan.writes or made.kwargs.get("out") is not None
    fresh = [tensor for tensor in results if key(tensor) not in shared]
    for tensor in fresh:  # its address may be that of a dead tensor
        session.tracer.ledger.forget(key(tensor))
    if not in_place:
        return fresh, False
    return results or targets_of(made), True


def _forget_overwritten(session: Session, written: Sequence[Tensor]) -> None:
    for tensor in written:
        if shadow := session.tracer.shadow(tensor):
            shadow.untouched = None
            if region(tensor).whole:
                session.tracer.ledger.forget(key(tensor))


def _as_tensor(session: Session, made: Invocation, value: Any) -> Any:
    """Some ops take a NumPy array for an operand."""
    if not (isinstance(value, np.ndarray) and value.dtype.kind == "f"):
        return value
    tensor, tracer = paddle.to_tensor(value), session.tracer
    if found := kinds(tensor):
        tracer.ledger.forget(key(tensor))
        tracer.arrive(tensor, found, tracer.situation(made.plan.name), "input", "numpy")
    return tensor


def op_raised(session: Session, made: Invocation, error: Exception) -> bool:
    def is_the_cause() -> bool:
        """An op that fails in the same way on good values has some other complaint."""
        state = paddle.get_rng_state()
        try:
            made.function(*_tamed(session, made.args), **_tamed(session, made.kwargs))
        except Exception as again:
            return str(again) != str(error)
        finally:
            paddle.set_rng_state(state)
        return True

    if isinstance(error, MemoryError):
        return False
    return session.op_raised(made.plan.name, parts([made.args, made.kwargs]), error, is_the_cause)


def _tamed(session: Session, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_tamed(session, item) for item in value)
    if isinstance(value, dict):
        return {name: _tamed(session, item) for name, item in value.items()}
    if not (isinstance(value, Tensor) and value.is_dense() and parts(value)):
        return value
    if (stain := session.tracer.look(value, "")) is None:
        return value.detach().clone()
    values = np.where(stain.bad, 0.5 if stain.kinds else 0, stain.values)
    return paddle.to_tensor(values, place=value.place).astype(value.dtype)
