"""Paddle's collectives write in C++, where the guard cannot follow them."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from finitely._core.patching import Function, patched
from finitely.paddle import _internals
from finitely.paddle._guard.threads import live_thread, report

NOT_FOLLOWED = "Values were not followed from one of Paddle's ranks to another."
_EXCHANGES = ("all", "broadcast", "gather", "recv", "reduce", "scatter")


def install(stack: ExitStack) -> None:
    for name in list(vars(_internals.ProcessGroup)):
        if name.startswith(_EXCHANGES):
            stack.enter_context(patched(_internals.ProcessGroup, name, _exchanging))


def _exchanging(exchange: Function) -> Function:
    def exchange_unseen(*args: Any, **kwargs: Any) -> Any:
        if thread := live_thread():
            report(thread.exchanged_unseen, NOT_FOLLOWED, exchange.__name__, (args, kwargs))
        return exchange(*args, **kwargs)

    return exchange_unseen
