"""What each thread is in the middle of."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from finitely._guard.events import GuardedThread
from finitely._guard.module_calls import ModuleStack

Result = TypeVar("Result")


class ThreadState(ModuleStack):
    thread: GuardedThread | None = None
    graph: Any = None  # of the running backward pass
    node: Any = None  # the node whose gradient is being reported, or the running `PyLayer`'s
    applying: Any = None  # the record of the `PyLayer` that is about to get its context
    recorder: Any = None  # under `--record`
    is_recording = False  # the recorder has called an op's wrapper
    last_node: Any = None  # that an op has made, until the recorder takes it
    context: Callable[[], Any] | None = None  # a weak reference to our own op's `PyLayer` context


thread_state = ThreadState()


def live_thread() -> GuardedThread | None:
    thread = thread_state.thread
    return thread if thread is not None and thread.live else None


class Unobserved:
    """Within this, the guard's hooks only pass calls on."""

    __slots__ = ("_thread",)

    def __enter__(self) -> None:
        self._thread, thread_state.thread = thread_state.thread, None

    def __exit__(self, *_: object) -> None:
        if thread_state.graph is None or not thread_state.graph.interruption:
            thread_state.thread = self._thread


def report(event: Callable[..., Result], *arguments: Any) -> Result | None:
    """Paddle turns an error in a backward pass into OSError, so raise it when the pass ends."""
    try:
        return event(*arguments)
    except BaseException as error:
        if thread_state.graph is None:
            raise
        thread_state.graph.interrupt(error)
        return None
