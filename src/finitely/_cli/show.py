"""`finitely show`: prints a stored report, or makes a page of it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from finitely._cli.exits import code_of, tell, writable_report


def show(
    file: Annotated[
        Path, typer.Argument(metavar="REPORT", readable=False, help="What --report out.json wrote.")
    ],
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", callback=writable_report, help="Write it as a .html page."),
    ] = None,
) -> int:
    """Print a stored report, or turn it into a page."""
    from finitely._diff.files import is_a_record
    from finitely._report import stored, text

    if report is not None and not stored.is_page(report):
        raise typer.TyperException(f"--report writes a page here; name it {report.stem}.html")
    if os.access(file, os.R_OK) and is_a_record(file):
        raise typer.TyperException(f"{file} is a record; compare two of them by `finitely diff`")
    try:
        loaded = stored.load(file)
        shown = text.document(loaded)
        if report is not None:
            stored.save(report, loaded)
    except stored.Unreadable as error:
        raise typer.TyperException(f"cannot read {file}: {error}") from None
    except (ValueError, LookupError, ArithmeticError) as error:
        message = f"cannot show {file}: a field has a value that finitely never writes ({error})"
        raise typer.TyperException(message) from None
    except OSError as error:
        raise typer.TyperException(f"cannot write {report}: {error.strerror}") from None
    tell(shown)
    return code_of(loaded)
