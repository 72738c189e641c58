"""One guard's state for one framework. It owns the lock, and handles faults and forks."""

from __future__ import annotations

import dataclasses
import os
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Protocol, TypeVar

import numpy as np

from finitely._core.errors import NonFiniteError
from finitely._guard.checker import Checker
from finitely._guard.context import Step
from finitely._guard.entries.base import Entry
from finitely._guard.framework import Framework
from finitely._guard.listeners import Listener
from finitely._guard.phases import ThreadPhase
from finitely._guard.settings import Settings
from finitely._guard.window import MAX_ENTRIES, Window
from finitely._report.checked import Checked
from finitely._report.finding import Finding

Result = TypeVar("Result")
DEVICE_FAILED = "The device failed, so its last ops could not be checked."


class Owner(Protocol):
    """Receives a session's findings and faults."""

    def deliver(self, *findings: Finding) -> None: ...

    def failed(self, traceback: str) -> None:
        """finitely has failed inside itself."""


class Session:
    def __init__(self, framework: Framework, settings: Settings, owner: Owner) -> None:
        self.framework, self.settings, self.owner = framework, settings, owner
        self.checked = Checked()
        self.checker = Checker(framework, settings, self._deliver)
        self._tracer, self._values = self.checker.tracer, self.checker.values
        max_entries = 1 if settings.deferred is False or settings.pdb else MAX_ENTRIES
        self.window = Window(self._tracer, self.checked, self.trace, max_entries)
        self.threads: weakref.WeakSet[ThreadPhase] = weakref.WeakSet()
        self.listeners: dict[type, Listener] = {}
        self.lock = threading.RLock()
        self.live = self._enabled = self._in_hook = False
        self._step_counted = 0
        self._pending: dict[ThreadPhase, Finding] = {}  # found while another thread flushed
        _sessions.add(self)

    def enable(self, enabled: bool) -> None:
        self._enabled = enabled
        self.follow_step()

    def follow_step(self) -> None:
        """Count the finished steps, and turn checking on or off for the current step."""
        steps, step = self.settings.steps, self.checker.counter.step.number
        if step > self._step_counted:
            self.checked.steps += (step - self._step_counted) * self.live
            self._step_counted = step
        live = self._enabled and (steps is None or step in steps)
        if live == self.live:
            return
        try:
            self.flush()  # unchecked ops could overwrite the tensors in the window
        finally:
            with self.lock:
                self.live = live
                self.checker.stalls.forget()
                self._tracer.writers.clear()
                for listener in self.listeners.values():
                    listener.paused()
                for thread in self.threads:
                    thread.follow(live)

    def run_hook(
        self, thread: ThreadPhase | None, hook: Callable[..., Result], *arguments: Any
    ) -> Result | None:
        """`run_locked` for a hook that reads values. Its own ops are hidden from all hooks.

        If `thread` is None, the calling thread is used.
        """
        thread = thread or self.framework.thread()
        with self.lock, self.framework.unobserved():
            is_nested, self._in_hook = self._in_hook, True
            try:
                with nullcontext() if is_nested else np.errstate(all="ignore"):  # it is slow
                    return self.run_locked(thread or self._tracer.thread, hook, *arguments)
            finally:
                self._in_hook = is_nested
                self._values.forget()

    def run_locked(
        self, thread: ThreadPhase, hook: Callable[..., Result], *arguments: Any
    ) -> Result | None:
        """Run the guard's own code. A fault in it is recorded, and does not reach the script.

        It does not run at all while the device cannot be read.
        """
        with self.lock:
            outer, self._tracer.thread = self._tracer.thread, thread
            try:
                if self._pending and thread in self._pending:
                    self._deliver(self._pending.pop(thread))
                if self._values.is_lost or self.framework.is_capturing():
                    return None
                return hook(*arguments)
            except Exception as error:
                self.caught(error)
                return None
            finally:
                self._tracer.thread = outer

    def after_flush(
        self, thread: ThreadPhase | None, hook: Callable[..., Result], *arguments: Any
    ) -> Result | None:
        """`run_hook`, for a hook that needs every earlier op to have been traced."""

        def flush_and_run() -> Result:
            self.window.flush()
            return hook(*arguments)

        return self.run_hook(thread, flush_and_run)

    def flush(self) -> None:
        if self.window.entries or self._pending:
            self.run_hook(None, self.window.flush)

    def trace(self, entry: Entry) -> None:
        """Trace one entry: at once, or when the window is flushed."""
        outer, self._tracer.context = self._tracer.context, entry.context
        try:
            if not self._values.is_lost:
                entry.trace(self.checker)
        except Exception as error:
            self.caught(error)
        finally:
            self._tracer.context = outer

    def caught(self, error: Exception) -> None:
        """Raise `error` again if it is a finding. Otherwise record it as our own fault."""
        # A warning is a finding too, in a program that turns warnings into errors.
        if isinstance(error, NonFiniteError | Warning):
            raise error
        if self.has_lost_device():
            return
        self.checked.missed("finitely failed inside itself.", complete=False)
        if not self.checked.faults:
            self.checked.faults.append("".join(traceback.format_exception(error)))
            self.owner.failed(self.checked.faults[0])

    def has_lost_device(self) -> bool:
        """Whether the device has failed. After a device assertion, every use of it raises."""
        if not self._values.is_lost and self.window.stream and not self.framework.is_capturing():
            try:
                with self.framework.unobserved():
                    self.window.stream.wait()
            except Exception:
                self._values.is_lost = True
                self.window.clear()
                self.checked.missed(DEVICE_FAILED, complete=False)
        return self._values.is_lost

    def finish(self, error: BaseException | None) -> None:
        """The guarded code has returned, or has raised `error`."""
        if isinstance(error, SystemExit) and not error.code:
            error = None
        if self.live:
            self.after_flush(None, self._finish, error)
        if self.live and self._values.is_lost and error is not None:
            self.checker.crashes.crashed(error)  # this does not use the device
        for listener in self.listeners.values():  # even if the chosen steps are over
            self.run_hook(None, listener.finish, error)

    def become_data_worker(self) -> None:
        """A worker cannot know which step will use its batch."""
        counter = self.checker.counter
        counter.step = Step(counter.step.number, pending=True)
        self.settings = dataclasses.replace(self.settings, steps=None)
        self.follow_step()

    def _finish(self, error: BaseException | None) -> None:
        while self._pending:
            self.owner.deliver(self._pending.popitem()[1])
        if error is None:
            self.checker.ended_normally()
        elif not self.has_lost_device():
            self.checker.crashes.crashed(error)

    def _deliver(self, finding: Finding) -> None:
        """Harm is raised in the thread that did it, and not in autograd's threads."""
        thread, context = self._tracer.thread, self._tracer.context
        stops = self.settings.on_harm == "raise"
        if stops and context and context.thread is not thread:
            self._pending.setdefault(context.thread, finding)
            return
        if not (stops and thread and thread.backward and thread.backward.is_on_autograd_thread()):
            return self.owner.deliver(finding)
        thread.backward.finding = thread.backward.finding or finding  # raised when the pass returns
        if thread.update is not None:  # an optimizer steps within the pass, so stop it now
            raise NonFiniteError(str(finding), finding)

    def _forked(self) -> None:
        """A forked child cannot use its parent's device or connections."""
        checker = self.checker
        self.lock = threading.RLock()  # another thread may have held it
        self._in_hook = False
        vars(self.checked).update(vars(Checked()))
        checker.stalls.forget()
        checker.reporter.origin_exchange = None
        self._pending.clear()
        _inherited.append((self.window.entries, dict(self._values.copies)))
        self.window.clear()
        for listener in self.listeners.values():
            listener.forked()
        if self.window.stream is not None:
            self.window.stream = None
            checker.reporter.inventory.clear()
            checker.steps.marks, checker.stalls.loss_scale = {}, lambda: None
            _inherited.extend(listener.abandon() for listener in self.listeners.values())


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
_inherited: list[object] = []  # the parent's tensors, kept alive: freeing one may call the device


def _after_fork() -> None:
    for session in _sessions:
        session._forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
