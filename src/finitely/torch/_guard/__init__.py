"""The guard's `FrontEnd` for torch: a dispatch mode for ops, and hooks for all else."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from finitely._core.patching import shared
from finitely._guard.events import GuardedThread
from finitely._guard.settings import Settings
from finitely.torch import _internals
from finitely.torch._guard import (
    collectives,
    files,
    forwards,
    loaders,
    memory,
    modules,
    readouts,
    streams,
    subclasses,
    torchscript,
    training,
    triton_launches,
    workers,
)
from finitely.torch._guard.compiled import hooks as compiler
from finitely.torch._guard.framework import Torch
from finitely.torch._guard.headroom import HeadroomMode
from finitely.torch._guard.inputs import InputMode
from finitely.torch._guard.mode import GuardMode
from finitely.torch._guard.threads import thread_state

FRAMEWORK = Torch()


def load(settings: Settings) -> None:
    if settings.record:
        importlib.import_module(f"{__name__}.recording")
    if settings.precision:
        importlib.import_module(f"{__name__}.precision.literals")
        importlib.import_module(f"{__name__}.precision.mode")


@shared
@contextmanager
def hooks() -> Iterator[None]:
    with ExitStack() as stack:
        for part in (collectives, memory, modules, readouts, streams, training, workers):
            part.install(stack)
        for part in (files, loaders, subclasses, torchscript, triton_launches):
            part.install(stack)
        compiler.install(stack)  # it must see the hook on modules
        yield


@contextmanager
def observing(thread: GuardedThread) -> Iterator[None]:
    with ExitStack() as stack:
        kinds: list[Any] = []
        if thread.settings.record:
            from finitely.torch._guard.recording import RecordMode

            kinds.append(RecordMode)
        if thread.settings.precision:
            from finitely.torch._guard.precision import literals, mode

            stack.enter_context(literals.hooks())
            kinds.append(mode.PrecisionMode)
        kinds.append(HeadroomMode if thread.settings.headroom else GuardMode)
        modes: list[_internals.TorchDispatchMode] = [_combined(tuple(kinds))(thread)]
        if thread.settings.check_inputs:
            modes.append(InputMode(thread))
        for one in modes:
            _internals.push_mode(one)
            stack.callback(_internals.remove_mode, one)
        stack.callback(forwards.tag_all)
        yield


@functools.cache
def _combined(kinds: tuple[Any, ...]) -> type[GuardMode]:
    """Each kind passes an op on to the next."""
    return kinds[0] if len(kinds) == 1 else type(kinds[0].__name__, kinds, {})


def is_data_worker(process: Any) -> bool:
    return _internals.WORKER_LOOP in vars(process).values()


@contextmanager
def self_test(guarded: AbstractContextManager[None]) -> Iterator[Callable[[], None]]:
    """It calls the node itself. Starting autograd's engine would fix which devices are visible, and
    would forbid a forked child to run a backward pass."""

    def run_node(roots: Any, gradients: Any, *_: Any, **__: Any) -> None:
        roots[0].grad_fn(gradients[0])

    with _internals.plain_autograd(), guarded:
        x = torch.ones(2, dtype=torch.float32, device="cpu", requires_grad=True)
        y = torch.ops.aten.div.Scalar(x, 0)
        thread_state.engine = run_node
        try:
            yield lambda: y.backward(torch.ones_like(y))
        finally:
            thread_state.engine = None
