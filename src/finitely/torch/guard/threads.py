"""What each thread is in the middle of."""

from __future__ import annotations

import threading
from typing import Any

from finitely.tracing.session import Session
from finitely.tracing.trails import Scope


class Here(threading.local):
    session: Session | None = None
    scope: Scope | None = None
    roots: tuple[Any, ...] = ()  # of the running backward pass
    step: tuple[Any, int] | None = None  # the running optimizer, and the id of its frame
    unscaled_loss: Any = None
    testing = False  # in `bool(tensor)`
    sequence_number = -1  # of the next autograd node, as of the last op


here = Here()


def live_session() -> Session | None:
    session = here.session
    return session if session is not None and session.live else None
