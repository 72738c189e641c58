"""A batch that a data loader's thread or worker has made takes its origins along."""

from __future__ import annotations

import dataclasses
from contextlib import ExitStack
from typing import Any

from finitely.paddle import private
from finitely.paddle.guard.arrivals import arrived
from finitely.paddle.guard.framework import key, parts, region
from finitely.paddle.guard.threads import live_session
from finitely.patching import Function, patched
from finitely.tracing.ledger import Shadow
from finitely.tracing.session import Session
from finitely.tracing.trails import Moment


# The structure of a batch travels beside its tensors. These carry the origins on it, and do no
# harm if the guard has gone by the time that they arrive.
class _List(list[Any]): ...


class _Dict(dict[Any, Any]): ...


class _Text(str): ...


_CARRIERS: dict[type, type] = {list: _List, dict: _Dict, str: _Text}


def install(stack: ExitStack) -> None:
    for place in private.FLATTEN_BATCH:
        stack.enter_context(patched(*place, _sending))
    stack.enter_context(patched(*private.RESTORE_BATCH, _receiving))


def in_new_process(session: Session, process: Any) -> None:
    """A worker cannot know which step will use its batch."""
    if private.WORKER_LOOP in vars(process).values():
        session.clock.moment = Moment(session.clock.moment.step, pending=True)
        session.settings = dataclasses.replace(session.settings, steps=None)
        session.refresh()


def _sending(flatten: Function) -> Function:
    def flatten_with_origins(batch: Any) -> Any:
        fields, structure = flatten(batch)
        session = live_session()
        shadows = session and session.attend(_shadows, session, fields)
        if shadows and type(structure) in _CARRIERS:
            structure = _CARRIERS[type(structure)](structure)
            structure.shadows = shadows
        return fields, structure

    return flatten_with_origins


def _shadows(session: Session, fields: list[Any]) -> dict[int, Shadow]:
    found = {}
    for position, field in enumerate(fields):
        for part in parts(field):
            if session.tracer.shadow(part) and (stain := session.tracer.look(part, "DataLoader")):
                labels = None if stain.labels is None else stain.labels.flatten()
                found[position] = Shadow(stain.trails, stain.kinds, part.element_size(), labels)
    return found


def _receiving(restore: Function) -> Function:
    def restore_with_origins(fields: list[Any], structure: Any) -> Any:
        if session := live_session():
            session.attend(_keep, session, fields, getattr(structure, "shadows", {}))
        if type(structure) in _CARRIERS.values():
            structure = type(structure).__mro__[1](structure)
        return restore(fields, structure)

    return restore_with_origins


def _keep(session: Session, fields: list[Any], shadows: dict[int, Shadow]) -> None:
    for position, field in enumerate(fields):
        if position in shadows:
            session.tracer.ledger.keep(key(field), region(field).storage, shadows[position])
        else:
            arrived(session, field, "DataLoader", "numpy")
