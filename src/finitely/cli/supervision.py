"""Sees a guarded script to its end, and reports."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
from pathlib import Path

from finitely.cli.exits import FINDING, WRONG_CALL, complain, say
from finitely.cli.script import Script
from finitely.errors import NonFiniteError
from finitely.guarding import Guard
from finitely.report import stored, words
from finitely.report.finding import Finding
from finitely.tracing.settings import Settings
from finitely.tracing.sites import hide_own_frames


class _Stop(BaseException):
    """Ends the script, past its `except Exception`."""


class _Supervisor(Guard):
    def __init__(self, settings: Settings, report: Path | None) -> None:
        super().__init__(settings)
        self.report = report
        self.is_stopping = False

    def react(self, finding: Finding) -> None:
        if self.children.is_child:
            return super().react(finding)
        if self.settings.on_harm == "warn":
            return say(f"\n{finding}\n")
        if self.is_stopping and threading.current_thread() is threading.main_thread():
            if not any(isinstance(error, _Stop) for error in _handled()):
                self.abort()  # a bare `except` has swallowed the first
            return None
        self.is_stopping = True
        if threading.current_thread() is not threading.main_thread():
            # The main thread may be waiting on this one, and only a signal will wake it.
            signal.raise_signal(signal.SIGINT) if os.name == "nt" else os.kill(
                os.getpid(), signal.SIGINT
            )
            raise SystemExit
        raise _Stop

    def conclude(self) -> int | None:
        """Print and store the report. Returns the exit code, if it is not the script's."""
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        notes = self.notes
        if not self.attachments:
            notes.append("The script did not import torch, so nothing was checked.")
        if self.settings.on_harm == "raise" and self.findings:
            del self.findings[1:]
            say(f"\n{self.findings[0]}")
        else:
            for note in notes:
                say(words.printable(f"finitely: note: {note}"))
            if self.findings:
                say(f"finitely: {words.counted(len(self.findings), 'finding')}")
        notes += [session.own_fault for session in self.sessions() if session.own_fault]
        try:
            if self.report is not None:
                stored.write(self.report, self.findings, notes)
        except OSError as error:
            complain(f"cannot write {self.report}: {error.strerror}")
            return FINDING if self.findings else WRONG_CALL
        return FINDING if self.findings else None

    def abort(self) -> None:
        self.conclude()
        _exit_now()


def _handled() -> list[BaseException]:
    errors, error = [], sys.exception()
    while error is not None and error not in errors:
        errors.append(error)
        error = error.__context__
    return errors


def _exit_now() -> None:
    atexit._run_exitfuncs()
    os._exit(FINDING)


def _other_threads() -> list[threading.Thread]:
    return [t for t in threading.enumerate() if not t.daemon and t is not threading.main_thread()]


def supervise(script: Script, settings: Settings, report: Path | None) -> object:
    """Returns what to exit with."""
    supervisor, process = _Supervisor(settings, report), os.getpid()
    ending: BaseException | None = None
    with contextlib.suppress(_Stop, KeyboardInterrupt), supervisor:
        try:
            script.run()
        except BaseException as error:
            ending = error
        if not supervisor.is_stopping:
            _show(ending, supervisor)
            if not isinstance(ending, KeyboardInterrupt):
                threading._shutdown()  # type: ignore[attr-defined]  # waits for the script's threads
            supervisor.finish(ending)
        supervisor.enabled = False
    code = supervisor.conclude() if os.getpid() == process else None
    if supervisor.is_stopping and _other_threads():
        _exit_now()
    if code is not None:
        return code
    if isinstance(ending, KeyboardInterrupt):
        sys.excepthook = lambda *_: None  # shown already; Python still has to die of the signal
        raise ending
    return ending.code if isinstance(ending, SystemExit) else int(ending is not None)


def _show(error: BaseException | None, supervisor: _Supervisor) -> None:
    if isinstance(error, NonFiniteError) and error.finding is not None:
        supervisor.deliver(error.finding)  # from a guard of the script's own
    elif isinstance(error, SystemExit):
        if not isinstance(error.code, int | None):
            print(error.code, file=sys.stderr)
            error.code = 1
    elif error is not None:
        hide_own_frames(error)
        sys.excepthook(type(error), error, error.__traceback__)
