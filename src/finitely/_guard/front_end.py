"""What a framework must provide to be guarded, and the test that its hooks really see ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

from finitely._guard.events import GuardedThread
from finitely._guard.framework import Framework
from finitely._guard.session import Owner, Session
from finitely._guard.settings import Settings
from finitely._report.finding import Finding

Block = AbstractContextManager[None]


class FrontEnd(Protocol):
    """A module with these names. `finitely._core.frameworks` says where it is."""

    FRAMEWORK: Framework

    def load(self, settings: Settings) -> None:
        """Import what `observing` will need.

        This may run within the framework's own import. Another thread that began to import one of
        our modules then would deadlock with this one.
        """

    def hooks(self) -> Block:
        """Install the process-wide hooks. It may be entered while it is already active."""

    def observing(self, thread: GuardedThread) -> Block:
        """Within this, the calling thread's ops are reported to `thread`."""

    def is_data_worker(self, process: Any) -> bool: ...

    def self_test(self, guarded: Block) -> AbstractContextManager[Callable[[], None]]:
        """Within `guarded`, run an op that makes an Inf.

        Yields a function that runs a backward pass, which makes another Inf.
        """


class Attachment:
    """A session, and the front end that reports to it."""

    def __init__(self, front_end: FrontEnd, settings: Settings, owner: Owner) -> None:
        self.front_end, self.session = front_end, Session(front_end.FRAMEWORK, settings, owner)

    @contextmanager
    def this_thread(self) -> Iterator[None]:
        with ExitStack() as stack:
            if outer := self.session.framework.thread():
                stack.enter_context(outer.paused())
            stack.enter_context(self.front_end.observing(GuardedThread(self.session)))
            yield


class _Results:
    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.faults: list[str] = []

    def deliver(self, *findings: Finding) -> None:
        self.findings += findings

    def failed(self, traceback: str) -> None:
        self.faults.append(traceback)


@functools.cache
def run_self_test(front_end: FrontEnd) -> None:
    """Raise unless the hooks see a forward and a backward op.

    Hooks can install without an error and still see nothing. Then every run would pass.
    """
    attachment = Attachment(front_end, Settings(strict=True, deferred=False), results := _Results())
    attachment.session.enable(True)
    with front_end.self_test(attachment.this_thread()) as run_backward:
        forward = len(results.findings)
        run_backward()
    if results.faults:
        raise RuntimeError(results.faults[0].strip().splitlines()[-1])
    if not 0 < forward < len(results.findings):
        raise RuntimeError(f"a {'backward' if forward else 'forward'} op went unseen")
