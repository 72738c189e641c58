"""Threads and processes that guarded code starts run under the same guard."""

from __future__ import annotations

import os
import pickle
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finitely.guarding import Guard, active_guard
from finitely.patching import Function, patched, shared
from finitely.tracing.settings import Settings

if TYPE_CHECKING:
    from finitely.report.finding import Finding


class Children:
    """A child process leaves its findings in a private folder, where its parent collects them."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.is_child = False
        self._folder: Path | None = None
        self._temporary: tempfile.TemporaryDirectory[str] | None = None

    def folder(self) -> Path:
        if self._folder is None:
            self._temporary = tempfile.TemporaryDirectory(prefix="finitely-")
            self._folder = Path(self._temporary.name)
        return self._folder

    def become_child(self, folder: Path, process: BaseProcess) -> None:
        self.is_child, self._folder = True, folder
        self.guard.findings.clear()
        for attachment in self.guard.attachments.values():
            attachment.session.lock = threading.RLock()  # another thread may have held it
            attachment.session.stalls.forget()
            attachment.moved_to(process)

    def send_up(self, finding: Finding) -> None:
        if self.is_child:
            partial = self.folder() / f"{os.getpid()}-{len(self.guard.findings)}"
            partial.write_bytes(pickle.dumps(finding))
            partial.rename(partial.with_suffix(".finding"))

    def collect(self) -> None:
        if self._folder is None or self.is_child:
            return
        paths = sorted(self._folder.glob("*.finding"), key=lambda path: path.stat().st_mtime_ns)
        findings = [pickle.loads(path.read_bytes()) for path in paths]
        for path in paths:
            path.unlink()
        for finding in findings:
            self.guard.deliver(finding)


class _Inheritance:
    """Rides on a process object. A spawned child starts its guard by unpickling it."""

    def __init__(self, guard: Guard, folder: Path) -> None:
        self.guard, self.folder = guard, folder

    def __reduce__(self) -> tuple[Function, tuple[object, ...]]:
        return _start_in_child, (self.guard.settings, self.guard.enabled, self.folder)


def _start_in_child(settings: Settings, enabled: bool, folder: Path) -> _Inheritance:
    return _Inheritance(Guard(settings, enabled).__enter__(), folder)


@shared
@contextmanager
def inheriting() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patched(threading.Thread, "start", _start_thread))
        stack.enter_context(patched(BaseProcess, "start", _start_process))
        stack.enter_context(patched(BaseProcess, "_bootstrap", _run_process))
        yield


def _start_thread(start: Function) -> Function:
    def start_guarded(thread: threading.Thread) -> None:
        if (guard := active_guard()) is not None:
            run = thread.run

            def run_guarded() -> None:
                del thread.run
                with guard.in_thread():
                    run()

            thread.run = run_guarded  # type: ignore[method-assign]
        start(thread)

    return start_guarded


def _start_process(start: Function) -> Function:
    def start_guarded(process: BaseProcess) -> None:
        if (guard := active_guard()) is not None:
            # First, so that the guard is up before the tensors among the arguments arrive.
            inheritance = _Inheritance(guard, guard.children.folder())
            process.__dict__ = {"_finitely": inheritance, **vars(process)}
        try:
            start(process)
        finally:
            vars(process).pop("_finitely", None)

    return start_guarded


def _run_process(bootstrap: Function) -> Function:
    def run_guarded(process: BaseProcess, *args: Any, **kwargs: Any) -> Any:
        if inheritance := vars(process).pop("_finitely", None):
            guard, run = inheritance.guard, process.run
            guard.children.become_child(inheritance.folder, process)

            def run_and_finish() -> None:
                try:
                    run()
                except BaseException as error:
                    guard.finish(error)
                    raise
                guard.finish(None)

            process.run = run_and_finish  # type: ignore[method-assign]
        return bootstrap(process, *args, **kwargs)

    return run_guarded
