"""`finitely.record` and `finitely.diff`: where two runs part. Importing this loads no NumPy."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finitely._guard.api import Guard
from finitely._report.renderers import renderer

if TYPE_CHECKING:
    from finitely._report.checked import Checked
    from finitely._report.finding import Finding
    from finitely._report.report import Report


def record(
    path: str | os.PathLike[str], steps: range | None = None, modules: Sequence[str] | None = None
) -> Guard:
    """Record a sketch of each op's result to `path`, for `finitely.diff`.

    Use it in a `with` statement. `steps` is a range of optimizer steps, and `modules` a list of
    glob patterns. It is also a guard, which warns of a harmful NaN and goes on.
    """
    from finitely._diff.files import prepare
    from finitely._diff.run import RecordedRun
    from finitely._guard.settings import Settings

    settings = Settings("warn", steps=steps, modules=modules)
    return Guard(RecordedRun(replace(settings, record=prepare(Path(path)))))


def diff(a: str | os.PathLike[str], b: str | os.PathLike[str]) -> Diff:
    """Compare two records, of which `a` is the reference. It needs no framework.

    Raises ValueError if a file cannot be read, or if the records are of unrelated programs.
    """
    from finitely._diff.records import compare

    return Diff(compare(Path(a), Path(b)))


class Diff:
    """What `finitely.diff` returns. `str()` gives the report."""

    def __init__(self, report: Report) -> None:
        assert report.comparison is not None and report.checked is not None
        self._report = report
        self.verdict: str = report.comparison.verdict
        self.error: float | None = report.comparison.error
        self.findings: list[Finding] = report.findings
        self.notes: list[str] = report.notes
        self.checked: Checked = report.checked

    def __str__(self) -> str:
        return str(renderer("text").document(self._report))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
