"""The guard's hold on Paddle's dynamic graph: wrappers round its ops, and hooks on its nodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from finitely.paddle.guard import (
    arrivals,
    backward,
    fixes,
    layers,
    loaders,
    ops,
    readouts,
    training,
)
from finitely.paddle.guard.framework import Paddle
from finitely.paddle.guard.threads import here
from finitely.patching import shared
from finitely.report.finding import Finding
from finitely.tracing.session import Session

if TYPE_CHECKING:
    from finitely.guarding import Guard

# The settings that only the guard on torch has.
_LACKING = {
    "deferred": "On Paddle the guard is never deferred: it reads the scan of each op at once.",
    "headroom": "Headroom is not measured on Paddle.",
    "check_inputs": "On Paddle, ops are not checked for writing to their inputs.",
}


@shared
@contextmanager
def _hooks() -> Iterator[None]:
    with ExitStack() as stack:
        for part in (ops, arrivals, backward, layers, loaders, readouts, training):
            part.install(stack)
        yield


class Attachment:
    def __init__(self, guard: Guard) -> None:
        def deliver(finding: Finding) -> None:
            finding.fix = finding.fix and fixes.in_paddles_words(finding.fix)
            guard.deliver(finding)

        settings = guard.settings
        self.session = Session(Paddle(), dataclasses.replace(settings, deferred=False), deliver)
        for setting, remark in _LACKING.items():
            if getattr(settings, setting):
                self.session.inquest.remarks[remark] = None

    def hooks(self) -> AbstractContextManager[None]:
        return _hooks()

    @contextmanager
    def this_thread(self) -> Iterator[None]:
        outer, here.session = here.session, self.session
        try:
            yield
        finally:
            here.session = outer

    def moved_to(self, process: Any) -> None:
        loaders.in_new_process(self.session, process)
