"""The guard's hold on torch: a dispatch mode for ops, and hooks for all that is not an op."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from finitely.patching import shared
from finitely.torch import private
from finitely.torch.guard import collectives, compiler, modules, readouts, training, workers
from finitely.torch.guard.framework import Torch
from finitely.torch.guard.headroom import HeadroomMode
from finitely.torch.guard.inputs import checking_inputs
from finitely.torch.guard.mode import GuardMode
from finitely.torch.guard.threads import here
from finitely.tracing.session import Session
from finitely.tracing.trails import Moment

if TYPE_CHECKING:
    from finitely.guarding import Guard


@shared
@contextmanager
def _hooks() -> Iterator[None]:
    with ExitStack() as stack:
        for part in (collectives, compiler, modules, readouts, training, workers):
            part.install(stack)
        yield


class Attachment:
    def __init__(self, guard: Guard) -> None:
        self.session = Session(Torch(), guard.settings, guard.deliver)

    def hooks(self) -> AbstractContextManager[None]:
        return _hooks()

    @contextmanager
    def this_thread(self) -> Iterator[None]:
        kind = HeadroomMode if self.session.settings.headroom else GuardMode
        mode, outer = kind(self.session), here.session
        here.session = self.session
        private.push_mode(mode)
        try:
            with checking_inputs(self.session):
                yield
        finally:
            private.remove_mode(mode)
            here.session = outer

    def moved_to(self, process: Any) -> None:
        if private.WORKER_LOOP in vars(process).values():
            session = self.session
            session.clock.moment = Moment(session.clock.moment.step, pending=True)
            session.settings = dataclasses.replace(session.settings, steps=None)
            session.refresh()
