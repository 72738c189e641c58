"""Hooks on backward passes, optimizer steps and gradient scalers."""

from __future__ import annotations

import functools
import inspect
import sys
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from finitely.patching import Function, patched
from finitely.torch import private
from finitely.torch.guard import graphs
from finitely.torch.guard.situations import PHASES
from finitely.torch.guard.threads import here, live_session
from finitely.tracing.session import Session
from finitely.tracing.sites import frames_from


def install(stack: ExitStack) -> None:
    stack.enter_context(patched(*private.RUN_BACKWARD, _following_backward))
    stack.enter_context(patched(torch.amp.GradScaler, "scale", _following_scale))
    stack.enter_context(register_optimizer_step_pre_hook(_step_begins))
    stack.enter_context(register_optimizer_step_post_hook(_step_ends))


def _following_backward(run: Function) -> Function:
    def run_backward(roots: Any, *args: Any, accumulate_grad: bool, **kwargs: Any) -> Any:
        session, outer = here.session, here.roots
        if session is not None and accumulate_grad and not outer:
            session.clock.backward_ran()
        if session is None or not session.live:
            return run(roots, *args, accumulate_grad=accumulate_grad, **kwargs)
        if not outer:  # a reentrant checkpoint runs a pass within the pass
            unscaled, here.unscaled_loss = here.unscaled_loss, None
            session.training.backward_begins()
            if session.steps.marks:
                session.attend(session.steps.forget_cleared)
                session.refresh()
        here.roots, session.training.in_backward = (*outer, *roots), True
        try:
            results = run(roots, *args, accumulate_grad=accumulate_grad, **kwargs)
        finally:
            here.roots, session.training.in_backward = outer, bool(outer)
        if not outer:
            returned = None if accumulate_grad else [r for r in results if r is not None]
            session.attend(_backward_ended, session, roots, unscaled, returned)
        return results

    PHASES[run_backward.__code__] = "backward"
    return run_backward


def _backward_ended(session: Session, roots: Any, unscaled: Any, returned: Any) -> None:
    scalars = [root for root in roots if isinstance(root, torch.Tensor) and root.numel() == 1]
    losses = scalars if unscaled is None else [unscaled]
    session.deaths.moved_on()
    session.training.backward_ended(losses, lambda: _leaves(session, roots), returned)


def _leaves(session: Session, roots: Any) -> list[torch.Tensor]:
    leaves = graphs.leaves(roots)
    if any("Checkpoint" in node.name() for node in graphs.nodes(roots)):  # it hides its own leaves
        leaves += [item.tensor for item in session.inquest.inventory.parameters()]
    return leaves


def _following_scale(scale: Function) -> Function:
    def scale_loss(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        if scaler.is_enabled() and (session := live_session()):
            session.stalls.loss_scale = scaler.get_scale
            if isinstance(outputs, torch.Tensor) and outputs.numel() == 1:
                here.unscaled_loss = outputs.detach()
        return scale(scaler, outputs)

    return scale_loss


def _step_begins(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    session, caller = here.session, sys._getframe(1)
    if session is None or (here.step is not None and _is_within(here.step[1], caller)):
        return None
    here.step = optimizer, id(caller)
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        _update_begins(session, optimizer)
        return None
    is_first = True

    def run_closure() -> Any:
        nonlocal is_first
        session.training.in_step = False
        loss = closure()
        if is_first:  # later calls are a line search, which may overshoot and recover
            is_first = False
            _update_begins(session, optimizer)
        session.training.in_step = True
        return loss

    PHASES[run_closure.__code__] = "forward"
    if "closure" in kwargs:
        return args, {**kwargs, "closure": run_closure}
    return (args[0], run_closure, *args[2:]), kwargs


def _is_within(step: int, caller: FrameType) -> bool:
    """One optimizer may wrap another. But a step that raised never ended, and is not running."""
    return any(id(f) == step and f.f_code is caller.f_code for f in frames_from(caller.f_back))


def _update_begins(session: Session, optimizer: Any) -> None:
    session.clock.step_begins(optimizer)
    session.refresh()
    if session.live:
        session.attend(_check_gradients, session, optimizer)
    session.training.in_step = True


def _check_gradients(session: Session, optimizer: Any) -> None:
    found_inf = getattr(optimizer, "found_inf", None)  # a scaler tells a fused step to do nothing

    def skips() -> bool:
        return isinstance(found_inf, torch.Tensor) and bool(found_inf.item())

    session.training.update_begins(
        optimizer, _name(optimizer), _is_torchs(type(optimizer).step), skips
    )


@functools.lru_cache(maxsize=32)
def _is_torchs(step: Function) -> bool:
    """Someone else's optimizer may clean or skip bad gradients itself."""
    return inspect.unwrap(step).__module__.startswith("torch.optim.")  # type: ignore[no-any-return]


def _step_ends(optimizer: Any, args: object, kwargs: object) -> None:
    session = here.session
    if session is None or here.step is None or here.step[1] != id(sys._getframe(1)):
        return
    here.step, session.training.in_step, clean = None, False, False
    try:
        if session.live:
            training = session.training
            clean = training.is_quiet() or bool(
                session.attend(training.update_ended, _name(optimizer))
            )
    finally:
        session.clock.step_ends(optimizer, clean)
        session.refresh()


def _name(optimizer: Any) -> str:
    return f"{type(optimizer).__name__}.step"
