"""Hooks on optimizer steps, gradient scalers and the clearing of gradients."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any

import paddle
from paddle import Tensor
from paddle.optimizer import Optimizer

from finitely.paddle import private
from finitely.paddle.guard.framework import key, parts, unpin_gradient
from finitely.paddle.guard.threads import here, live_session
from finitely.patching import Function, overridden, patched
from finitely.tracing.session import Session


def install(stack: ExitStack) -> None:
    def follow(kind: type) -> None:
        for method in {"step", "minimize"} & vars(kind).keys():
            stack.enter_context(patched(kind, method, functools.partial(_stepping, method)))

    def subclass(kind: type, /, **options: Any) -> None:
        super(Optimizer, kind).__init_subclass__(**options)
        follow(kind)

    for kind in _with_subclasses(Optimizer):
        follow(kind)
    stack.enter_context(overridden(Optimizer, "__init_subclass__", subclass))
    stack.enter_context(patched(paddle.amp.AmpScaler, "scale", _following_scale))
    stack.enter_context(patched(Tensor, "clear_gradient", _following_clear))


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))


def _stepping(method: str, step: Function) -> Function:
    def take_step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        session = here.session
        # One optimizer may wrap another.
        if session is None or here.optimizer is not None or not paddle.in_dynamic_mode():
            return step(optimizer, *args, **kwargs)
        op, training = f"{type(optimizer).__name__}.{method}", session.training
        closure = kwargs.pop("closure", None)
        if method == "step" and args and callable(args[0]):
            closure, args = args[0], args[1:]
        try:
            if closure is None:
                _update_begins(session, optimizer, op)
            else:
                args = (_following_closure(session, optimizer, op, closure), *args)
            here.optimizer = optimizer
            result = step(optimizer, *args, **kwargs)
        finally:
            here.optimizer, training.in_step = None, False
        clean = False
        try:
            if session.live:
                clean = training.is_quiet() or bool(session.attend(training.update_ended, op))
        finally:
            session.clock.step_ends(optimizer, clean)
            session.refresh()
        return result

    return take_step


def _following_closure(session: Session, optimizer: Any, op: str, closure: Function) -> Function:
    is_first = True

    def run_closure() -> Any:
        nonlocal is_first
        here.optimizer, session.training.in_step = None, False
        loss = closure()
        if is_first:  # later calls are a line search, which may overshoot and recover
            is_first = False
            _update_begins(session, optimizer, op)
        here.optimizer, session.training.in_step = optimizer, True
        return loss

    return run_closure


def _update_begins(session: Session, optimizer: Any, op: str) -> None:
    session.clock.step_begins(optimizer)
    session.refresh()
    if session.live:
        skips = functools.partial(private.is_told_to_skip, optimizer)
        session.attend(session.training.update_begins, optimizer, op, _is_plain(optimizer), skips)
    session.training.in_step = True


def _is_plain(optimizer: Any) -> bool:
    """Someone else's optimizer may clean bad gradients itself, and so does clipping by value."""
    return type(optimizer).step.__module__.startswith("paddle.optimizer.") and not isinstance(
        private.gradient_clip(optimizer), paddle.nn.ClipGradByValue
    )


def _following_scale(scale: Function) -> Function:
    def scale_loss(scaler: Any, var: Any) -> Any:
        scaled = scale(scaler, var)
        if scaled is not var and isinstance(var, Tensor) and (session := live_session()):
            session.stalls.loss_scale = functools.partial(private.loss_scale, scaler)
            if all(length == 1 for length in var.shape):
                here.unscaled_loss = var.detach()
        return scaled

    return scale_loss


def _following_clear(clear: Function) -> Function:
    def clear_gradient(leaf: Tensor, *args: Any, **kwargs: Any) -> Any:
        session = here.session
        if session is not None and (session.steps.marks or session.tracer.accidents):
            session.attend(_clearing, session, leaf)
        return clear(leaf, *args, **kwargs)

    return clear_gradient


def _clearing(session: Session, leaf: Tensor) -> None:
    keys = set(map(key, parts(private.gradient(leaf))))
    session.training.zeroed(keys)
    for address in keys:
        session.tracer.ledger.forget(address)
    unpin_gradient(leaf)
    session.refresh()
