"""The guard of `finitely run`. On harm it stops the script, its children and the other ranks."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, cast

from finitely._cli.exits import FINDING, INCOMPLETE, complain, flush_output, say
from finitely._cli.job import GRACE_SECONDS, HARM, Job, RankResult
from finitely._cli.run_output import RunOutput
from finitely._core import frameworks
from finitely._core.errors import CannotCheck
from finitely._diff.files import files_of
from finitely._guard.environment import environment_of, most_telling
from finitely._guard.processes.children import Status
from finitely._guard.processes.programs import look_for_pythons
from finitely._guard.processes.ranks import Peers
from finitely._guard.run import GuardedRun, fault_message
from finitely._guard.settings import Settings
from finitely._report import words
from finitely._report.checked import Checked, total
from finitely._report.finding import Finding
from finitely._report.headroom import Headroom
from finitely._report.merging import merge, merge_ranks
from finitely._report.precision import Precision
from finitely._report.report import Report

# Wakes the main thread. Scripts leave this signal alone, and by default it is ignored.
WAKE_UP: int | None = getattr(signal, "SIGURG", None)
_WATCHDOG_SECONDS = 0.2
_OTHER_LIBRARIES = {"jax", "tensorflow", "cupy", "mlx", "mindspore", "mxnet", "onnxruntime"}
_UNFINISHED = "A process was killed, or was still running, so its ops are not counted."
_CUT_SHORT = "The run had not ended when this report was written."


class StopScript(BaseException):
    """Ends the script. It is no `Exception`, so that `except Exception` does not catch it."""


class RunGuard(GuardedRun):
    def __init__(self, settings: Settings, output: RunOutput) -> None:
        super().__init__(settings)
        self.output = output
        self.job: Job | None = None
        self.is_stopping, self.is_complete = False, True
        self.children.is_supervised, self.children.output = True, output
        self.children.on_first = self._start_watchdog
        self.exit_now = os._exit  # before the script's calls of it are followed
        self._process = os.getpid()
        self._must_wake = False
        self._watchdog: threading.Thread | None = None
        self._is_over = threading.Event()
        self._concluding = threading.Lock()
        self._code: int | None = None

    def is_own_process(self) -> bool:
        """False in a fork."""
        return os.getpid() == self._process

    def inherit(self, folder: Path) -> None:
        terms = self.children.inherit(folder)
        if not self.children.is_child and terms.output is not None:  # in its place, after `exec`
            self.output = self.children.output = terms.output

    def attached(self) -> None:
        if self.children.is_child and self.is_own_process():
            self.children.send_up(Status(Checked(not_seen=[_UNFINISHED]), libraries=_libraries()))
            self._start_watchdog()

    def joined(self, peers: Peers) -> None:
        if self.is_own_process():
            self.job = Job(peers)
            self._start_watchdog()

    def react(self, finding: Finding) -> None:
        if not self.is_own_process():
            return super().react(finding)
        if self.settings.on_harm == "warn":
            with contextlib.suppress(RuntimeError):
                if self.children.is_child or (self.job and not self.job.is_first_to_see(finding)):
                    return None
            say(f"\n{finding}\n")
            # A handler for SIGTERM would change how the script ends, and none is run for SIGKILL.
            return self.report_so_far(_CUT_SHORT, complete=False)
        thread, was_stopping, self.is_stopping = threading.current_thread(), self.is_stopping, True
        self.stop_all_ranks(HARM)
        self.children.stop_all()
        if thread is self._watchdog or self._is_over.is_set():
            return None
        if thread is not threading.main_thread():
            if not was_stopping:
                self._wake_main_thread()
            raise SystemExit
        if not was_stopping:
            raise StopScript
        if not any(isinstance(error, StopScript) for error in _exceptions_being_handled()):
            self.abort()  # a bare `except` has swallowed the first StopScript

    def woken(self, *_: object) -> None:
        """The handler of `WAKE_UP`."""
        must_wake, self._must_wake = self._must_wake, False
        if must_wake and self.enabled and not self._is_over.is_set():
            raise StopScript

    def _wake_main_thread(self) -> None:
        """It may be waiting on this thread. If it does not stop, the watchdog ends the process."""
        self._start_watchdog()
        if WAKE_UP is not None and signal.getsignal(WAKE_UP) == self.woken:
            self._must_wake = True
            signal.pthread_kill(cast(int, threading.main_thread().ident), WAKE_UP)

    def report_so_far(self, gap: str, *, complete: bool = True, aloud: bool = False) -> None:
        """Store a report now, as the process may end with no chance to conclude."""
        path = self.output.path
        if self._is_over.is_set() or (path and path.exists() and not path.is_file()):
            return  # a pipe takes only one report
        checked, shown, notes = self.checked, self.shown, self.notes
        checked.missed(gap, complete=complete)
        report = self._as_report(RankResult(self.findings, shown, notes, checked))
        if aloud and checked.ops and not self.children.is_child:
            self.output.finish(report, stopped=False, skipped_a_device=False)
        else:
            self.output.store(report)

    def failed(self, traceback: str) -> None:
        if self.children.is_child:
            return super().failed(traceback)
        say(words.printable(fault_message(traceback)))  # the script may silence warnings

    def refused(self, error: CannotCheck) -> None:
        self.is_stopping = True
        if threading.current_thread() is not threading.main_thread():
            self.abort()
        raise StopScript

    def stop_all_ranks(self, reason: str) -> None:
        with contextlib.suppress(RuntimeError):
            if self.job is not None:
                self.job.request_stop(reason)

    def must_stop(self) -> bool:
        """Whether harm here, or harm or a failure on another rank, is ending this process."""
        self.children.collect()
        self.is_stopping |= self.children.must_stop()
        return self.is_stopping or (self.job is not None and self.job.stop_reason() is not None)

    def has_concluded(self) -> bool:
        return self._is_over.is_set()

    def conclude(self, has_failed: bool = False) -> int | None:
        """Print and store the report, once. Returns the exit code, if it is not the script's."""
        with self._concluding:
            if not self._is_over.is_set():
                if has_failed and self.job is not None:
                    self.stop_all_ranks(f"rank {self.job.peers.rank} has failed")
                self._is_over.set()
                self._code = self._conclude()
        if self._watchdog not in (None, threading.current_thread()):
            self._watchdog.join()
        return self._code

    def abort(self) -> NoReturn:
        """End now, whatever the script's threads are waiting for."""
        flush_output()
        code = self.conclude()
        self.children.terminate()
        if threading.current_thread() is threading.main_thread():
            atexit._run_exitfuncs()
        self.children.clean_up()
        self.exit_now(code or (1 if self.is_complete or self.job else INCOMPLETE))

    def _conclude(self) -> int | None:
        self.children.collect()
        was_child = self.children.is_child
        self.children.leave_if_orphaned()
        if was_child and not self.children.is_child and not (self.findings or self.shown):
            return None  # the run has ended without this process
        self._note_if_nothing_was_checked()
        if (record := self.settings.record) and not (self.children.is_child or files_of(record)):
            self.own_checks.missed("No op was recorded, so there is no record.", complete=False)
        if not self.attachments and self.children.statuses:
            self.own_checks.processes = 0  # it only launched the others
        own = RankResult(self.findings, self.shown, self.notes, self.checked)
        results, stop_reason = [own], None
        if self.job is not None:
            try:
                results = self.job.submit(own)
            except RuntimeError:  # rank 0 has gone, and its store with it
                results = [own] if own.findings or self.job.peers.rank == 0 else []
            stop_reason = self.job.stop_reason()
        if not results:
            self.children.send_up(Status(Checked()))  # rank 0 has reported for this one
            return FINDING if stop_reason == HARM else None
        if stop_reason not in (None, HARM):
            complain(f"{stop_reason}, so every rank is ending")
        findings = merge_ranks([finding for result in results for finding in result.findings])
        notes = list(dict.fromkeys(note for result in results for note in result.notes))
        shown = list(findings)
        for entry in merge_ranks([entry for result in results for entry in result.shown]):
            merge(shown, entry)
        checked = total(result.checked for result in results)
        code = self._report(RankResult(findings, shown[len(findings) :], notes, checked))
        with contextlib.suppress(RuntimeError):
            if self.job is not None:
                self.job.announce_report()
        return code

    def _note_if_nothing_was_checked(self) -> None:
        """Exit 0 would mislead if the script may have computed something that was not seen."""
        own, checked, children = self.own_checks, self.checked, self.children
        if checked.ops or not checked.complete or children.is_child:
            return
        of_children = set[str]().union(*(one.libraries for one in children.statuses.values()))
        libraries = _libraries() | of_children
        guarded = libraries & frameworks.that_do("guard").keys()
        launchers = children.launchers_of_others()
        # A program of NumPy alone has no ops, and its libraries start helpers such as `lscpu`.
        is_numpy = of_children == {"numpy"} or (
            libraries == {"numpy"} and "__main__" not in launchers
        )
        if others := sorted(libraries & _OTHER_LIBRARIES):
            own.missed(f"finitely cannot see the ops of {' and '.join(others)}.", complete=False)
        elif children.unchecked():
            own.complete = False
        elif launchers and not is_numpy:
            own.missed("The script started another program, which was not seen.", complete=False)
        elif guarded and self.settings.steps:
            own.missed("The run never reached the steps that were chosen.", complete=False)
        elif not guarded:
            seen = "only the errors that NumPy reports were" if libraries else "nothing was"
            known = " or ".join(frameworks.that_do("guard"))
            own.missed(f"The script did not import {known}, so {seen} checked.")

    def _headroom(self) -> tuple[Headroom | None, bool]:
        """And whether a device was left out."""
        if not (self.settings.headroom and self.attachments):
            return None, False
        # Not at the top: it loads NumPy, which must wait for the script to set its environment.
        from finitely._headroom.advice import headroom_of
        from finitely._headroom.recorder import recorder_of

        recorders = map(recorder_of, self.sessions())
        return headroom_of(self.sessions()), any(one and one.skipped_a_device for one in recorders)

    def _precision(self) -> Precision | None:
        """This process's, or else a child's."""
        own = None
        if self.settings.precision and self.attachments:
            from finitely._precision.judge import precision_of  # it loads NumPy too

            own = precision_of(self.sessions())
        of_children = (status.precision for status in self.children.statuses.values())
        return own or next(filter(None, of_children), None)

    def _report(self, result: RankResult) -> int | None:
        findings, shown, notes, checked = result
        self.is_complete = checked.complete
        stopped = self.settings.on_harm == "raise" and bool(findings)
        headroom, skipped = self._headroom()
        report = self._as_report(result, headroom)
        if self.children.is_child:  # the first guard reports
            for finding in findings:
                self.children.send_up(finding)
            checked.processes *= bool(checked.ops)  # a launcher is not counted
            launchers = self.children.launchers_of_others()
            status = Status(checked, shown, notes, _libraries(), headroom, launchers)
            self.children.send_up(
                replace(status, environment=report.environment, precision=report.precision)
            )
            self.output.store(report)
            return FINDING if stopped else None
        if stopped and not findings[0].ranks:
            del findings[1:]  # in one process, only the first harm counts
        measured = (status.headroom for status in self.children.statuses.values())
        headroom = headroom or next(filter(None, measured), None)
        report = replace(report, headroom=headroom)
        return self.output.finish(report, stopped=stopped, skipped_a_device=skipped)

    def _as_report(self, result: RankResult, headroom: Headroom | None = None) -> Report:
        findings, shown, notes, checked = result
        of_children = filter(None, (one.environment for one in self.children.statuses.values()))
        environment = most_telling([environment_of(self.sessions()), *of_children])
        report = Report("", notes, findings, shown, headroom, checked=checked)
        return replace(report, environment=environment, precision=self._precision())

    def _start_watchdog(self) -> None:
        if self._watchdog is None and self.is_own_process():
            self._watchdog = threading.Thread(
                target=self._run_watchdog, name="finitely", daemon=True
            )
            self._watchdog.start()

    def _run_watchdog(self) -> None:
        """The main thread may be stuck in a collective, or waiting on a child that has stopped."""
        while not self._is_over.wait(_WATCHDOG_SECONDS):
            if not self.children.is_child:
                look_for_pythons(self.children)
            rank_0_died = self.job is not None and not self.job.heartbeat()
            if rank_0_died:
                complain("rank 0 has died, so this rank is ending")
            if (rank_0_died or self.must_stop()) and not self._is_over.wait(GRACE_SECONDS):
                self.abort()


def _libraries() -> set[str]:
    return {name for name in (*frameworks.FRAMEWORKS, *_OTHER_LIBRARIES) if name in sys.modules}


def _exceptions_being_handled() -> list[BaseException]:
    errors, error = [], sys.exception()
    while error is not None and error not in errors:
        errors.append(error)
        error = error.__context__
    return errors
