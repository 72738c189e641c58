"""Hooks on the ways out of Paddle."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any

import paddle

from finitely._core.patching import Function, patched
from finitely.paddle._guard.threads import Unobserved, live_thread, report, thread_state

_WAYS = {
    "numpy": "numpy",
    "tolist": "tolist",
    **dict.fromkeys(("item", "__float__", "__int__"), "item"),
    **dict.fromkeys(("__str__", "__repr__"), "print"),
    "__bool__": "bool",
}


def install(stack: ExitStack) -> None:
    for method, way in _WAYS.items():
        stack.enter_context(patched(paddle.Tensor, method, functools.partial(_reading, way)))
    stack.enter_context(patched(paddle, "save", _saving))


def _reading(way: str, method: Function) -> Function:
    def read(tensor: paddle.Tensor, *args: Any, **kwargs: Any) -> Any:
        if (thread := live_thread()) is None:
            return method(tensor, *args, **kwargs)
        # First, because `int` of a NaN raises.
        report(thread.read, tensor, way)
        if way in ("item", "bool") and thread_state.recorder is not None:
            thread.run_hook(thread_state.recorder.read, tensor, way)
        with Unobserved():  # most of these go through `numpy`
            return method(tensor, *args, **kwargs)

    return read


def _saving(save: Function) -> Function:
    def check_and_save(obj: object, *args: Any, **kwargs: Any) -> Any:
        if thread := live_thread():
            thread.saving(lambda: obj)
        with Unobserved():
            return save(obj, *args, **kwargs)

    return check_and_save
