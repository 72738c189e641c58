"""Origins by tensor, not by element: the values are gone by the time their scans are read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from finitely.kernels.formats import NAN
from finitely.report import words
from finitely.tracing.calls import Call, Flow
from finitely.tracing.causes.blind import explain_blind
from finitely.tracing.deferred.tape import KINDS, Probe, Tape, Trails, culprit
from finitely.tracing.framework import Tensor
from finitely.tracing.propagation import carried, is_mask
from finitely.tracing.rules.results import is_accidental
from finitely.tracing.trails import Situation, Trail

if TYPE_CHECKING:
    from finitely.tracing.session import Session


class Taped(NamedTuple):
    """One op. `call` has only its non-finite numbers for operands."""

    call: Call
    at: Situation
    inputs: Sequence[Probe]
    outputs: Sequence[Probe]
    dtypes: Sequence[str]  # of the outputs
    is_result: bool  # a loss, with gradients off


def play_op(session: Session, tape: Tape, op: Taped) -> None:
    if any(
        out.cell.awaited and out.cell.awaited.is_completed_by(op.call.family) for out in op.outputs
    ):
        return
    sources = [(probe.cell, tape.trails(probe, op.at)) for probe in op.inputs]
    met = [pair for cell, trails in sources if cell.is_float for pair in trails.items()]
    for operand in op.call.operands:
        if stain := session.tracer.number(operand, op.at):
            met.append((stain.kinds, stain.trails[0]))
    for probe, dtype in zip(op.outputs, op.dtypes, strict=True):
        if not probe.cell.is_float:
            values = [trail for kind, trail in met if kind == NAN or not is_mask(trail)]
            others = [
                (cell, trail)
                for cell, trails in sources
                if not cell.is_float
                for trail in trails.values()
            ]
            numbers = values + [trail for cell, trail in others if not cell.tested]
            probe.cell.tested = dtype == "bool" or not numbers
            trail = _heaviest(values + [trail for _, trail in others])
            tape.write(probe, {NAN: trail} if trail else {}, probe.whole)
            continue
        trails = _follow(session, op, met, probe.kinds(), dtype)
        if op.is_result:
            trails = _as_results(trails, words.familiar(op.call.op), op.at)
        tape.write(probe, trails, probe.whole)
        if trails and (trail := culprit(trails)):
            session.strict(op.at, trail, sum(trails))


def tape_results(tape: Tape, tensors: Sequence[Tensor], name: str) -> None:
    """With gradients off, a model has returned these."""
    probes, at = tape.probe(tensors), tape.tracer.situation(name)

    def play() -> None:
        for probe in probes:
            if probe.cell.is_float:
                trails = tape.trails(probe, at, "The result")
                tape.write(probe, _as_results(trails, name, at), whole=False)

    tape.later(play)


def _as_results(trails: Trails, name: str, at: Situation) -> Trails:
    return {
        kind: replace(trail.after("result", at, f"returned {words.kinds(kind)}"), returned_by=name)
        if is_accidental(trail, kind == NAN) and not trail.returned_by
        else trail
        for kind, trail in trails.items()
    }


def _follow(
    session: Session, op: Taped, met: list[tuple[int, Trail]], kinds: int, dtype: str
) -> Trails:
    if not kinds:
        return {}
    nan = _heaviest([trail for kind, trail in met if kind == NAN])
    infinity = _heaviest([trail for kind, trail in met if kind != NAN])
    trails, born = {}, None
    for kind in (kind for kind in KINDS if kinds & kind):
        source = (nan or infinity) if kind == NAN else infinity
        if kind == NAN and op.call.flow is Flow.MOVE:
            source = nan
        trail = source and carried(
            source, op.call, op.at, was_nan=source is nan and kind == NAN, is_nan=kind == NAN
        )
        if trail is None:
            explanation = explain_blind(op.call, op.at, kinds, dtype, from_mask=source is not None)
            born = born or session.tracer.begin(
                "computed", op.at, kinds, explanation, [source.birth] if source else []
            )
        trails[kind] = trail or born
    return {kind: trail for kind, trail in trails.items() if trail}


def _heaviest(trails: Sequence[Trail]) -> Trail | None:
    return max(trails, key=lambda trail: trail.weight, default=None)
