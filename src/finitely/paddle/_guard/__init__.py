"""The guard's `FrontEnd` for Paddle's dynamic graph: wrappers for ops, and hooks on nodes."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import paddle

from finitely._core.patching import shared
from finitely._guard.events import GuardedThread
from finitely._guard.settings import Settings
from finitely.paddle import _internals
from finitely.paddle._guard import (
    arrivals,
    backward,
    collectives,
    layers,
    loaders,
    readouts,
    training,
    wrappers,
)
from finitely.paddle._guard.framework import Paddle
from finitely.paddle._guard.threads import thread_state

# The settings that only the guard on torch has.
_LACKING = {
    "headroom": "Headroom is not measured on Paddle.",
    "check_inputs": "On Paddle, ops are not checked for writing to their inputs.",
}


FRAMEWORK = Paddle()


@shared
@contextmanager
def hooks() -> Iterator[None]:
    parts = wrappers, arrivals, backward, collectives, layers, loaders, readouts, training
    with ExitStack() as stack:
        for part in parts:
            part.install(stack)
        yield


def load(settings: Settings) -> None:
    if settings.record:
        importlib.import_module(f"{__name__}.recording")


@contextmanager
def observing(thread: GuardedThread) -> Iterator[None]:
    for setting, remark in _LACKING.items():
        if getattr(thread.settings, setting):
            thread.remark(remark)
    if thread.settings.precision:
        thread.checked.missed("Precision is not checked on Paddle.", complete=False)
    outer, recorder = (thread_state.thread, thread_state.recorder), None
    if thread.settings.record:
        from finitely.paddle._guard.recording import PaddleRecorder

        recorder = thread.listener(PaddleRecorder)
    thread_state.thread, thread_state.recorder = thread, recorder
    try:
        yield
    finally:
        thread_state.thread, thread_state.recorder = outer


def is_data_worker(process: Any) -> bool:
    return _internals.WORKER_LOOP in vars(process).values()


@contextmanager
def self_test(guarded: AbstractContextManager[None]) -> Iterator[Callable[[], None]]:
    with _internals.plain_autograd(), guarded:
        x = paddle.to_tensor([0.0, 0.0], "float32", paddle.CPUPlace(), stop_gradient=False)
        yield x.log().backward
