"""One guard: it has a session for each framework, and covers threads and child processes.

This module loads no NumPy, so that a script under `finitely run` can set its environment first.
"""

from __future__ import annotations

import functools
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from traceback import format_exception
from types import FrameType, TracebackType
from typing import TYPE_CHECKING

from finitely._core import frameworks
from finitely._core.errors import CannotCheck, NonFiniteError
from finitely._core.patching import Function, once_imported, shared
from finitely._guard.context import Step
from finitely._guard.numpy import errstate
from finitely._guard.numpy.rules import NumpyRules
from finitely._guard.processes import inheritance
from finitely._guard.processes.children import Children, Status
from finitely._guard.settings import Settings
from finitely._guard.sites import hide_own_frames
from finitely._report.checked import Checked, total
from finitely._report.finding import Finding
from finitely._report.merging import find, merge

if TYPE_CHECKING:
    from finitely._guard.front_end import Attachment
    from finitely._guard.processes.ranks import Peers
    from finitely._guard.session import Session


class _Active(threading.local):
    run: GuardedRun | None = None


_active = _Active()
_entered: weakref.WeakSet[GuardedRun] = weakref.WeakSet()


def active_run() -> GuardedRun | None:
    """The innermost guard of this thread."""
    run = _active.run
    if run is None and _entered:
        run = next((one for one in list(_entered) if one._is_on_autograd_thread()), None)
    # A pool's thread can outlive the guard that it started under.
    return run if run is not None and run._entries else None


def _numpy_listener() -> errstate.Listener | None:
    run = active_run()
    return None if run is None else run.numpy_erred


def _listen_to_numpy() -> None:
    errstate.install(_numpy_listener)
    errstate.refresh()


_inheriting = shared(functools.partial(inheritance.hooks, active_run))


def fault_message(traceback: str) -> str:
    return (
        "finitely failed inside itself, so the check is incomplete. The run goes on, but an origin "
        f"may be missed. Please report this:\n{traceback.rstrip()}"
    )


class GuardedRun:
    """A subclass may override `react`, `failed`, `refused`, `attached` and `joined`."""

    def __init__(self, settings: Settings, enabled: bool = True) -> None:
        self.settings = settings
        self.findings: list[Finding] = []
        self.attachments: dict[str, Attachment] = {}
        self.children = Children(self)
        self.numpy = NumpyRules(lambda: self.settings, self._step_and_rank)
        self.numpy.last_tensor_shown = lambda: max(
            (session.checker.reporter.shown.last_time for session in self.sessions()), default=0
        )
        self._enabled = enabled
        self._entries: list[tuple[threading.Thread, ExitStack]] = []
        self._threads = 0  # running threads that guarded code has started
        self.own_checks = Checked(processes=1)  # gaps in the check that belong to no session
        self._raised_in_thread: Finding | None = None

    @property
    def enabled(self) -> bool:
        return self._enabled

    @enabled.setter
    def enabled(self, value: bool) -> None:
        self._enabled = bool(value)
        self._refresh()

    @property
    def notes(self) -> list[str]:
        notes = [note for session in self.sessions() for note in session.checker.reporter.notes()]
        reported = [*self.findings, *self.shown]
        notes += self.numpy.notes(lambda key: find(reported, key) is not None)
        return list(dict.fromkeys(notes + self.children.notes))

    @property
    def shown(self) -> list[Finding]:
        """Without the origins that went on to do harm."""
        own = [*(session.checker.reporter.shown for session in self.sessions()), self.numpy.shown]
        entries = list(self.findings)
        for entry in [*(e for one in own for e in one.entries.values()), *self.children.shown]:
            merge(entries, entry)
        return entries[len(self.findings) :]

    @property
    def checked(self) -> Checked:
        own = [self.own_checks, *(session.checked for session in self.sessions())]
        return total([*own, self.children.checked])

    def sessions(self) -> list[Session]:
        return [attachment.session for attachment in self.attachments.values()]

    def __enter__(self) -> GuardedRun:
        thread, stack = threading.current_thread(), ExitStack()
        self._entries.append(entry := (thread, stack))
        _entered.add(self)
        try:
            if active_run() is not self:
                stack.callback(errstate.refresh)
                stack.enter_context(self._as_active())
                stack.enter_context(_inheriting())
                stack.enter_context(once_imported("numpy", self._attach_to_numpy))
                for name in frameworks.that_do("guard"):
                    attach = functools.partial(self._attach, name, thread, stack)
                    stack.enter_context(once_imported(name, attach))
            self._refresh()
        except BaseException:
            self._leave(entry)
            raise
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        hide_own_frames(error)
        # A generator or an asyncio task can leave the block in a different thread.
        entry = (self._own_entries() or self._entries)[-1]
        try:
            if len(self._entries) == 1:
                self.finish(error)
            elif error is None:
                self.flush()
        finally:
            self._leave(entry)

    def _leave(self, entry: tuple[threading.Thread, ExitStack]) -> None:
        self._entries.remove(entry)
        if not self._entries:
            _entered.discard(self)
            self._drop_windows()
            self._stop_listeners()
            self.numpy.stop()
        entry[1].close()
        self._refresh()

    def stop_checking(self) -> None:
        self._drop_windows()
        self._stop_listeners()
        self.enabled = False

    def _drop_windows(self) -> None:
        """The windows are already empty, unless harm or Ctrl-C has stopped the code."""
        for session in self.sessions():
            with session.lock:
                session.window.clear()

    def _stop_listeners(self) -> None:
        for session in self.sessions():
            for listener in session.listeners.values():
                session.run_hook(None, listener.stopped)

    def _is_on_autograd_thread(self) -> bool:
        """Whether this is autograd's thread, running a backward pass for this guard."""
        return any(session.framework.thread() in session.threads for session in self.sessions())

    def flush(self) -> None:
        for session in self.sessions():
            session.flush()

    def _own_entries(self) -> list[tuple[threading.Thread, ExitStack]]:
        return [entry for entry in self._entries if entry[0] is threading.current_thread()]

    def finish(self, error: BaseException | None) -> None:
        """The guarded code has ended: apply the last rules, and raise any harm not yet raised."""
        missed, self._raised_in_thread = self._raised_in_thread, None
        if isinstance(error, KeyboardInterrupt) or (
            isinstance(error, NonFiniteError) and error.finding
        ):
            return
        # A library may catch our error and quote it in one of its own, as load_state_dict does.
        if isinstance(error, Exception) and self.settings.on_harm == "raise":
            missed = next((f for f in self.findings if f.harm.summary in str(error)), missed)
        if missed is not None:
            self.react(missed)
        self.children.collect()
        for session in self.sessions():
            session.finish(error)
        if not self.findings and (death := self.numpy.death(error)):
            self.deliver(death)
        if not self.attachments:
            self.numpy.ended_without_tensors()

    def deliver(self, *findings: Finding) -> None:
        """Take findings from a session or from child processes."""
        news = []
        for finding in findings:
            if is_new := merge(self.findings, finding) is None:
                self.children.send_up(finding)
            if is_new or self.settings.on_harm == "raise":
                news.append(finding)
        for finding in news:
            self.react(finding)

    def failed(self, traceback: str) -> None:
        """finitely has failed inside itself, here or in a child."""
        if self.children.is_child:
            return self.children.send_up(Status(self.checked))
        try:
            warnings.warn(fault_message(traceback), RuntimeWarning, stacklevel=2)
        except RuntimeWarning:
            print(fault_message(traceback), file=sys.stderr)

    def refused(self, error: CannotCheck) -> None:
        """A framework cannot be guarded."""
        raise error

    def attached(self) -> None:
        """A framework is now guarded."""

    def joined(self, peers: Peers) -> None:
        """This process has become one rank of a job."""

    def react(self, finding: Finding) -> None:
        if self.settings.on_harm == "warn":
            if not self.children.is_child:
                warnings.warn(str(finding), RuntimeWarning, stacklevel=2)
            return
        if self.children.is_child and self.children.is_supervised:
            raise SystemExit(3)  # the parent prints the report
        if not self._own_entries():
            self._raised_in_thread = finding
        raise NonFiniteError(str(finding), finding)

    @contextmanager
    def in_thread(self) -> Iterator[None]:
        """Guard a thread that guarded code has started. It is entered in that thread."""
        _active.run = self
        self._threads += 1
        errstate.refresh()
        with ExitStack() as stack:
            stack.callback(self._thread_ended)
            for attachment in list(self.attachments.values()):
                stack.enter_context(attachment.this_thread())
            yield
            self.flush()  # this thread's findings must be raised before it ends

    def _thread_ended(self) -> None:
        self._threads -= 1

    def for_spawned_child(self) -> tuple[Function, tuple[object, ...]]:
        return _start_in_child, (self.settings, self.enabled, self.children.is_supervised)

    @contextmanager
    def in_process(self, process: BaseProcess, folder: Path) -> Iterator[None]:
        """Guard a process that guarded code has started. It is entered in that process."""
        self.children.become_child(folder)
        self.findings.clear()
        for attachment in self.attachments.values():
            if attachment.front_end.is_data_worker(process):
                attachment.session.become_data_worker()
        try:
            yield
        except BaseException as error:
            self.finish(error)
            raise
        else:
            self.finish(None)
        finally:
            self.children.send_up(Status(self.checked, self.shown))

    def check_failed(self, nest: object, message: str) -> None:
        for session in self.sessions():
            if session.live:
                session.after_flush(None, session.checker.check_failed, nest, message)

    @contextmanager
    def _as_active(self) -> Iterator[None]:
        outer, _active.run = _active.run, self
        try:
            yield
        finally:
            _active.run = outer

    def numpy_erred(self, kind: str, ufunc: str, warns: bool, frame: FrameType) -> None:
        try:
            self.numpy.occurred(kind, ufunc, warns, frame)
        except Exception as error:
            self.own_checks.missed("finitely failed inside itself.", complete=False)
            if not self.own_checks.faults:
                self.own_checks.faults.append("".join(format_exception(error)))
                self.failed(self.own_checks.faults[0])

    def _step_and_rank(self) -> tuple[Step, int] | None:
        """None while the guard is off."""
        if not self.attachments:
            return (Step(), 0) if self._enabled and self._entries else None
        live = (session for session in self.sessions() if session.live)
        return next(((one.checker.counter.step, one.framework.rank()) for one in live), None)

    def _attach_to_numpy(self) -> None:
        try:
            _listen_to_numpy()
        except (LookupError, AttributeError, TypeError):  # its private API has changed
            self.own_checks.missed("This version of NumPy cannot be followed.")

    def _attach(self, name: str, thread: threading.Thread, stack: ExitStack) -> None:
        from finitely._guard.front_end import Attachment, run_self_test

        try:
            front_end = frameworks.load(name, "guard")
            front_end.load(self.settings)
            attachment = self.attachments.get(name) or Attachment(front_end, self.settings, self)
            attachment.session.checker.tracer.numpy = self.numpy.births
            stack.enter_context(front_end.hooks())
            run_self_test(front_end)
        except Exception as error:  # most likely this release has changed its private API
            version = getattr(sys.modules.get(name), "__version__", "")
            refusal = CannotCheck(
                f"finitely cannot guard {name} {version} ({type(error).__name__}: {error}). "
                f"It works with {name} {frameworks.FRAMEWORKS[name].versions}."
            )
            refusal.__cause__ = error
            self.own_checks.missed(str(refusal), complete=False)
            return self.refused(refusal)
        if self._threads and name not in self.attachments:
            self.own_checks.missed(f"Threads that began before {name} was imported were not seen.")
        self.attachments[name] = attachment
        self.attached()
        if threading.current_thread() is thread:
            stack.enter_context(attachment.this_thread())
        else:
            remark = f"{name} was first imported by another thread, so it was not guarded."
            self.own_checks.missed(remark, complete=False)
        self._refresh()

    def _refresh(self) -> None:
        for session in self.sessions():
            session.enable(self._enabled and bool(self._entries))


def _start_in_child(settings: Settings, enabled: bool, is_supervised: bool) -> GuardedRun:
    run = GuardedRun(settings, enabled)
    run.children.is_supervised = is_supervised
    return run.__enter__()
