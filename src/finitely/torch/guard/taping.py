"""Puts ops on the tape, in deferred mode."""

from __future__ import annotations

import cmath
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finitely.torch import private
from finitely.torch.guard import families
from finitely.torch.guard.calls import operands_of
from finitely.torch.guard.framework import parts
from finitely.torch.guard.inspection import arrival_of, outputs_of
from finitely.torch.guard.plans import Kind, Plan
from finitely.torch.scans import kinds
from finitely.tracing.calls import Call, Operand
from finitely.tracing.deferred.playback import Taped, play_op
from finitely.tracing.deferred.tape import KINDS, Probe, Tape
from finitely.tracing.session import Session


class Started(NamedTuple):
    """One op, or one item of a foreach op, before it runs."""

    bound: dict[str, Any]
    inputs: Sequence[Probe]
    numbers: list[Operand]


def start(tape: Tape, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Started]:
    """Operands are probed first, because the op may overwrite them."""
    tape.make_room()
    if plan.kind is Kind.ARRIVES:
        return []
    items = plan.items(args, kwargs)
    operands = [[(name, value) for name, _, value in operands_of(plan, item)] for item in items]
    tensors = [
        parts([value for _, value in found if isinstance(value, Tensor)]) for found in operands
    ]
    probes = iter(tape.probe([tensor for group in tensors for tensor in group]))
    is_fill = plan.family in families.FILLS
    return [
        Started(
            item,
            [next(probes) for _ in group],
            [
                Operand(name, number=value, is_fill=is_fill)
                for name, value in found
                if isinstance(value, float | complex) and not cmath.isfinite(value)
            ],
        )
        for item, found, group in zip(items, operands, tensors, strict=True)
    ]


def finish(
    session: Session, tape: Tape, plan: Plan, started: Sequence[Started], result: Any
) -> None:
    if plan.kind is Kind.ARRIVES:
        return _arrived(session, tape, plan, result)
    if isinstance(result, bool):  # as from torch.equal, which has waited for the device itself
        tape.settle()
        return session.op_tested(plan.name, parts(started[0].bound), ())
    outputs = [
        outputs_of(plan, item.bound, plan.result_of(result, n)) for n, item in enumerate(started)
    ]
    tensors = [tensor for group in outputs for tensor in group]
    probes, at = iter(tape.probe(tensors, written=True)), session.tracer.situation(plan.name)
    is_result = plan.is_loss and not torch.is_grad_enabled() and not session.training.in_backward
    for item, group in zip(started, outputs, strict=True):
        call = Call(plan.name, plan.family, plan.flow, item.numbers, is_loss=plan.is_loss)
        dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in group]
        op = Taped(call, at, item.inputs, [next(probes) for _ in group], dtypes, is_result)
        tape.later(functools.partial(play_op, session, tape, op))
    if plan.is_nan_aware:
        tape.later(functools.partial(_expect_nan, tape, op))
    if plan.family in ("zero", "fill"):
        session.training.zeroed(set(map(private.storage_key, tensors)))
    # The host's tensors are traced at once from here on, so they must have their origins now.
    if any(not tape.defers(t) and (kinds(t) or not t.is_floating_point()) for t in tensors):
        tape.settle()


def _expect_nan(tape: Tape, op: Taped) -> None:
    for probe in op.inputs:
        for trail in tape.trails(probe, op.at).values():
            trail.birth.expected = True


def _arrived(session: Session, tape: Tape, plan: Plan, result: Any) -> None:
    for tensor in parts(result):
        op, nature, way = arrival_of(plan, tensor)
        at = session.tracer.situation(op)
        (probe,) = tape.probe([tensor], always=True)

        def play(probe: Probe = probe, nature: str = nature, way: str = way, at: Any = at) -> None:
            if (found := probe.kinds()) and not probe.cell.trails:
                trail = session.tracer.arrival(nature, way, at, found)
                tape.write(probe, {kind: trail for kind in KINDS if found & kind}, whole=False)
                if nature != "uninitialised":
                    session.strict(at, trail, found)

        tape.later(play)
