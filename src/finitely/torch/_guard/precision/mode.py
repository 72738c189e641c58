"""The dispatch mode of `--precision`. The guard's own mode runs the op."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from finitely._guard.events import GuardedThread
from finitely.torch import _internals
from finitely.torch._guard.bound import Call
from finitely.torch._guard.framework import parts
from finitely.torch._guard.mode import GuardMode
from finitely.torch._guard.plans import PLANS, Kind, Plan, plan_for
from finitely.torch._guard.precision.listener import ShadowRun
from finitely.torch._guard.precision.wider import is_foreign
from finitely.torch._guard.threads import OwnMode, thread_state

_SHADOWED = Kind.FRESH, Kind.WRITES, Kind.BRANCHES, Kind.READS


class PrecisionMode(GuardMode):
    def __init__(self, thread: GuardedThread) -> None:
        super().__init__(thread)
        self._run = thread.listener(ShadowRun, thread)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        thread = self.guarded_thread
        run_op = functools.partial(super().__torch_dispatch__, func, types, args, kwargs)
        plan = PLANS.get(id(func)) or thread.run_hook(plan_for, func)
        if plan is None or any(map(_internals.is_wrapper, types)):
            return run_op()
        return _shadowed(thread, self._run, Call(plan, args, kwargs or {}), run_op)


class _InnerMode(OwnMode):
    """Shadows the ops within a custom op. To the rules for NaN and Inf, that stays one op."""

    def __init__(self, thread: GuardedThread, run: ShadowRun) -> None:
        super().__init__()
        self._thread, self._run = thread, run
        self.made: set[int] = set()  # the storages that its ops have written

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        plan = PLANS.get(id(func)) or plan_for(func)
        if plan.kind is not Kind.BRANCHES and any(map(_internals.is_wrapper, types)):
            return NotImplemented
        call = Call(plan, plan.with_tensors(args) or args, kwargs or {})
        run_op = functools.partial(plan.run, *call.args, **call.kwargs)
        if plan.kind not in (Kind.FRESH, Kind.WRITES):
            return run_op()
        result = _shadowed(self._thread, self._run, call, run_op)
        outputs = self._thread.run_hook(parts, call._replace(result=result).outputs())
        self.made.update(map(_internals.storage_key, outputs or ()))
        return result


def _shadowed(thread: GuardedThread, run: ShadowRun, call: Call, run_op: Callable[[], Any]) -> Any:
    plan, in_step, prepared = call.plan, thread.in_step, None
    if not thread.live or plan.kind not in _SHADOWED or run.has_given_up:
        return run_op()
    if plan.kind is not Kind.BRANCHES and is_foreign(plan):
        inner = _InnerMode(thread, run)
        thread_state.inner_mode = inner if thread.run_hook(_hook_kernels, plan) else None
        try:
            result = run_op()
        finally:
            thread_state.inner_mode = None
        thread.run_hook(run.foreign_op_ran, call._replace(result=result), inner.made)
        return result
    if plan.kind is Kind.WRITES or (in_step and plan.kind is Kind.FRESH):
        prepared = thread.run_hook(run.op_begins, call, in_step)
    result = run_op()
    if plan.kind is not Kind.READS:
        call = call._replace(result=result)
        thread.run_hook(run.op_ran, call, prepared, in_step, torch.is_grad_enabled())
    elif not (in_step or thread_state.testing or plan.name == "is_nonzero"):
        thread.run_hook(run.read, call.args[0], "item")
    return result


def _hook_kernels(plan: Plan) -> bool:
    """Returns whether the op has kernels in Python. Outside a guard, the hook only calls them."""
    kernels = _internals.python_kernels(plan.op)
    for device, kernel in kernels.items():
        if getattr(kernel, "func", None) is not _run_kernel:
            kernels[device] = functools.partial(_run_kernel, kernel)
    return bool(kernels)


def _run_kernel(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mode, thread_state.inner_mode = thread_state.inner_mode, None
    if mode is None:
        return kernel(*args, **kwargs)
    _internals.push_mode(mode)
    try:
        return kernel(*args, **kwargs)
    finally:
        _internals.remove_mode(mode)
