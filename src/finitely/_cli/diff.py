"""`finitely diff`: compares two recorded runs."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from finitely._cli.exits import ReportOption, code_of, tell


def diff(
    a: Annotated[Path, typer.Argument(readable=False, help="The record of the reference run.")],
    b: Annotated[Path, typer.Argument(readable=False, help="The record of the other run.")],
    report: ReportOption = None,
) -> int:
    """Name the line where two runs, recorded by `run --record`, really part."""
    from finitely._diff import files
    from finitely._diff.records import compare
    from finitely._report import stored, text

    if report is not None and files.is_a_record(report):
        raise typer.TyperException(f"{report} is a record; name another file for the report")
    try:
        result = compare(a, b)
    except ValueError as error:
        raise typer.TyperException(str(error)) from None
    tell(text.document(result))
    try:
        if report is not None:
            stored.save(report, result)
    except OSError as error:
        raise typer.TyperException(f"cannot write {report}: {error.strerror}") from None
    return code_of(result)
