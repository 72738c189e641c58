"""The events of a collective, or of a send or a receive."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from finitely.kernels.formats import NAN
from finitely.tracing.deferred.tape import culprit
from finitely.tracing.framework import Tensor
from finitely.tracing.propagation import is_mask
from finitely.tracing.trails import Delivery, Exchange, Trail

if TYPE_CHECKING:
    from finitely.tracing.session import Session


def sending(session: Session, op: str, delivery: Delivery, tensors: Sequence[Tensor]) -> None:
    floats = list(filter(session.framework.is_float, tensors))

    def post(trail: Trail | None, kinds: int) -> None:
        if trail and trail.birth.nature != "uninitialised" and (mail := session.inquest.mail):
            mail.send(delivery, trail, kinds, is_mask(trail) and not kinds & NAN)

    if tape := session.tape_for(floats):
        probes, at = tape.probe(floats), session.tracer.situation(op)

        def play() -> None:
            for trails in (tape.trails(probe, at) for probe in probes):
                post(culprit(trails), sum(trails))

        tape.later(play)
    elif session.framework.any_bad(floats):
        for stain in filter(None, (session.tracer.look(tensor, op) for tensor in floats)):
            post(stain.culprit(), stain.kinds)


def receiving(session: Session, op: str, delivery: Delivery, tensors: Sequence[Tensor]) -> None:
    """The tensors are being filled and cannot be read yet. Bad values found there later came so."""
    exchange = Exchange(delivery, replace(session.tracer.situation(op), op=op))
    for tensor in filter(session.framework.is_float, tensors):
        if tape := session.tape_for(tensor):
            tape.awaits(tensor, exchange)
        else:
            region = session.framework.region(tensor)
            session.tracer.ledger.awaits(region.key, region.storage, exchange)
