"""Hooks on the ways into Paddle: NumPy, Python and files."""

from __future__ import annotations

import functools
import os
import sys
from contextlib import ExitStack
from typing import Any

import numpy as np
import paddle

from finitely._core.patching import Function, patched
from finitely._guard.entries.arrivals import Arrival
from finitely._guard.events import GuardedThread
from finitely._guard.provenance.writers import Outside
from finitely.paddle import _internals
from finitely.paddle._guard.framework import parts
from finitely.paddle._guard.threads import Unobserved, live_thread, report


def install(stack: ExitStack) -> None:
    stack.enter_context(patched(*_internals.TO_TENSOR, _converting))
    stack.enter_context(patched(paddle.Tensor, "__init__", _constructing))
    stack.enter_context(patched(paddle, "load", functools.partial(_bringing, "load", "load")))


def _converting(convert: Function) -> Function:
    def to_tensor(data: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(data, paddle.Tensor):  # a copy, by ops
            return convert(data, *args, **kwargs)
        is_array = isinstance(data, np.ndarray) or (
            isinstance(data, list | tuple) and any(isinstance(d, paddle.Tensor) for d in data)
        )
        way = "numpy" if is_array else "item" if np.isscalar(data) else "tolist"
        return _bringing("to_tensor", way, convert)(data, *args, **kwargs)

    return to_tensor


def _bringing(op: str, way: str, function: Function) -> Function:
    def bring(*args: Any, **kwargs: Any) -> Any:
        if (thread := live_thread()) is None:
            return function(*args, **kwargs)
        with Unobserved():
            result = function(*args, **kwargs)
        is_file = op == "load" and args and isinstance(args[0], str | os.PathLike)
        arrived(thread, result, op, way, os.fsdecode(args[0]) if is_file else "")
        return result

    return bring


def _constructing(initialise: Function) -> Function:
    def construct(tensor: paddle.Tensor, *args: Any, **kwargs: Any) -> None:
        initialise(tensor, *args, **kwargs)
        data = args[0] if args else kwargs.get("value")
        if isinstance(data, np.ndarray) and (thread := live_thread()):
            arrived(thread, tensor, "Tensor", "numpy")

    return construct


def arrived(thread: GuardedThread, nest: Any, op: str, way: str, file: str = "") -> None:
    if tensors := thread.run_hook(parts, nest):
        with Unobserved():
            thread.log.came_from(Outside(op, file), sys._getframe(1), tensors)
            report(thread.happened, Arrival(tensors, op, "input", way))
        thread.arrived(op, tensors)
