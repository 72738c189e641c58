"""What all commands share: exit codes, printing, and the `--report` option."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from finitely._cli.output import Output
from finitely._report.words import printable

if TYPE_CHECKING:
    from finitely._report.report import Report

CLEAN, WRONG_CALL, FINDING, INCOMPLETE = 0, 2, 3, 4


def code_of(report: Report) -> int:
    if report.findings:
        return FINDING
    if report.scan is not None and not report.scan.is_complete:
        return INCOMPLETE
    return CLEAN if report.checked is None or report.checked.complete else INCOMPLETE


def say(text: str) -> None:
    """Write to the real standard error, whatever a script has done with `sys.stderr`."""
    if sys.__stderr__ is not None and not sys.__stderr__.closed:
        print(text, file=Output(sys.__stderr__), flush=True)


def tell(text: str) -> None:
    """Print a result to standard output. Characters that its encoding lacks are escaped."""
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def flush_output() -> None:
    """So that what a script has printed comes before the report."""
    with contextlib.suppress(Exception):
        sys.stdout.flush()


def complain(message: str) -> None:
    say(printable(f"finitely: {message}".replace("\n", " ")))


def writable_report(path: Path | None) -> Path | None:
    """Refuse a bad `--report` now, rather than after the work is done."""
    if path is None:
        return None
    if os.path.isdir(path):
        raise typer.BadParameter(f"{path} is a folder")
    if not os.path.isdir(path.parent):
        raise typer.BadParameter(f"there is no folder {path.parent}")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise typer.BadParameter(f"{path} cannot be written")
    if path.suffix == ".py":
        raise typer.BadParameter(
            f"{path} is a script; name a file for the report, such as out.json"
        )
    return path.absolute()  # a script may change directory


ReportOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", callback=writable_report, help="Write the report, as .json or .html."
    ),
]
