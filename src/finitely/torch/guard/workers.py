"""A tensor or an exception that goes to another process takes its origins along."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from finitely.guarding import active_guard
from finitely.patching import Function, patched
from finitely.torch import private
from finitely.torch.guard.framework import parts
from finitely.torch.guard.threads import here, live_session
from finitely.tracing.ledger import Shadow
from finitely.tracing.session import Session
from finitely.tracing.sites import USER, roles


def install(stack: ExitStack) -> None:
    reducers = private.tensor_reducers()
    for kind in (torch.Tensor, torch.nn.Parameter):
        stack.callback(reducers.__setitem__, kind, reducers[kind])
        reducers[kind] = _sending(reducers[kind])
    stack.enter_context(patched(private.WORKER_ERROR, "__init__", _wrapping_error))
    stack.enter_context(patched(private.WORKER_ERROR, "reraise", _raising_error))


def _sending(reduce: Function) -> Function:
    def reduce_with_origins(tensor: torch.Tensor) -> Any:
        session = live_session()
        shadows = session and session.attend(_shadows, session, tensor)
        reduced = reduce(tensor)
        return (_receive, (reduced, shadows)) if shadows and any(shadows) else reduced

    return reduce_with_origins


def _shadows(session: Session, tensor: torch.Tensor) -> list[Shadow | None]:
    if session.tape_for(tensor):
        session.settle()
    return [session.tracer.shadow(part) for part in parts(tensor)]


def _receive(reduced: tuple[Function, tuple[Any, ...]], shadows: list[Shadow | None]) -> Any:
    rebuild, arguments = reduced
    session = here.session
    with private.Unobserved():
        tensor = rebuild(*arguments)
    if session is not None:
        session.attend(_keep, session, tensor, shadows)
    return tensor


def _keep(session: Session, tensor: torch.Tensor, shadows: list[Shadow | None]) -> None:
    for part, shadow in zip(parts(tensor), shadows, strict=True):
        if shadow is None:
            continue
        session.tracer.ledger.keep(private.storage_key(part), part.untyped_storage(), shadow)
        for birth in (trail.birth for trail in shadow.trails):
            origin = birth.details
            # A spawned worker that only collates has no frame of the user's.
            if roles[origin.file] != USER and (spot := session.tracer.situation("").site.user):
                place = spot.place()
                birth.details = replace(
                    origin, file=place.file, line=place.line, source=place.source
                )


def _wrapping_error(initialise: Function) -> Function:
    def wrap(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        initialise(wrapper, *args, **kwargs)
        if (session := live_session()) and (error := sys.exception()):
            wrapper.finitely_culprit = session.attend(session.deaths.culprit, error)

    return wrap


def _raising_error(reraise: Function) -> Function:
    def raise_again(wrapper: Any) -> None:
        if guard := active_guard():
            guard.children.collect()
        try:
            reraise(wrapper)
        except Exception as error:
            if culprit := getattr(wrapper, "finitely_culprit", None):
                culprit.pin_to(error)
            raise

    return raise_again
