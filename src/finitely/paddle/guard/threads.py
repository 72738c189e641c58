"""What each thread is in the middle of."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from finitely.tracing.session import Session
from finitely.tracing.trails import Scope

Result = TypeVar("Result")


class Here(threading.local):
    session: Session | None = None
    scope: Scope | None = None
    backward: Any = None  # the running pass
    node: Any = None  # the node whose gradient is being traced, or the running `PyLayer`'s
    applying: Any = None  # the record of the `PyLayer` that is about to get its context
    context: Callable[[], Any] | None = None  # a weak reference to that of one of our own ops
    optimizer: Any = None  # the one that is stepping
    unscaled_loss: Any = None
    refusing: Any = None  # the op that last raised on a bad operand


here = Here()


def live_session() -> Session | None:
    session = here.session
    return session if session is not None and session.live else None


class Unobserved:
    """Within this, the guard's hooks only pass calls on."""

    __slots__ = ("_session",)

    def __enter__(self) -> None:
        self._session, here.session = here.session, None

    def __exit__(self, *_: object) -> None:
        here.session = self._session


def attend(session: Session, event: Callable[..., Result], *arguments: Any) -> Result | None:
    """Paddle turns whatever is raised in a backward pass into OSError, so it waits for the end."""
    try:
        return session.attend(event, *arguments)
    except BaseException as error:
        if here.backward is None:
            raise
        here.backward.interrupt(error)
        return None
