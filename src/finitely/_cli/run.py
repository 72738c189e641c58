"""`finitely run`: a script or a command under the guard."""

from __future__ import annotations

import functools
import os
import shlex
import sys
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from finitely._cli.exits import ReportOption


def _step_range(text: str) -> range:
    start, colon, stop = text.partition(":")
    if not all(part.isdecimal() for part in (start or "0", stop or "0")) or not text:
        raise typer.BadParameter(f"expected START:STOP, such as 100:200, got {text!r}")
    first = int(start or 0)
    steps = range(first, int(stop or sys.maxsize) if colon else first + 1)
    if not steps:
        raise typer.BadParameter(f"{text} holds no step; STOP is not included")
    return steps


def _prepared(record: Path) -> Path:
    from finitely._diff.files import prepare

    try:
        return prepare(record)
    except OSError as error:
        raise typer.TyperException(f"cannot record: {error}") from None


def _patterns(flag: str, help: str) -> typer.models.OptionInfo:
    return typer.Option(flag, metavar="GLOB", help=f"{help} May be repeated.")  # type: ignore[no-any-return]


def run(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="COMMAND [ARGS]...", help="A script or any command, and its own arguments."
        ),
    ],
    as_module: Annotated[
        bool, typer.Option("-m", help="COMMAND is a module, as for python -m.")
    ] = False,
    as_code: Annotated[
        bool, typer.Option("-c", help="COMMAND is Python code, as for python -c.")
    ] = False,
    report: ReportOption = None,
    headroom: Annotated[
        bool,
        typer.Option("--headroom", help="Measure how near each module is to float16's limits."),
    ] = False,
    precision: Annotated[
        bool,
        typer.Option("--precision", help="Also find where rounding ruins a finite result."),
    ] = False,
    record: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also record the run, for `finitely diff`."),
    ] = None,
    pdb: Annotated[
        bool, typer.Option("--pdb", help="On harm, open a debugger at the birth.")
    ] = False,
    reproduce: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            file_okay=False,
            writable=True,
            resolve_path=True,
            help="On harm, write a script and your tensors there, which repeat the birth.",
        ),
    ] = None,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", help="Do not stop; collect one finding per origin.")
    ] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Stop at the first non-finite output of any op.")
    ] = False,
    check_inputs: Annotated[
        bool, typer.Option("--check-inputs", help="Report an op that changes an input undeclared.")
    ] = False,
    deferred: Annotated[
        bool | None,
        typer.Option(
            "--deferred/--immediate",
            show_default=False,
            help="Scan ops in batches, or each at once. By default a device's are batched.",
        ),
    ] = None,
    steps: Annotated[
        range | None,
        typer.Option(
            parser=_step_range, metavar="START:STOP", help="Guard only these optimizer steps."
        ),
    ] = None,
    ops: Annotated[
        list[str] | None, _patterns("--ops", "Report only origins in these ops.")
    ] = None,
    modules: Annotated[
        list[str] | None,
        _patterns(
            "--modules", "Report only origins in these modules, and shadow or record no others."
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None, _patterns("--ignore", "Never report this op, module, file or file:line.")
    ] = None,
) -> Callable[[], object]:
    """Run a script or a command, and say where a harmful NaN or Inf was born and why."""
    from finitely._cli.command import find
    from finitely._cli.run_output import RunOutput
    from finitely._cli.script import Script
    from finitely._cli.supervision import Program, supervise
    from finitely._guard.processes.children import PARENT_VARIABLE
    from finitely._guard.settings import Settings
    from finitely._report.stored import is_page

    if as_module and as_code:
        raise typer.TyperException("expected one of -m and -c, got both")
    if pdb and deferred:
        raise typer.TyperException("--pdb must see each op at once, so it cannot be --deferred")
    name, *arguments = command
    if as_module or as_code:
        program: Program = Script.find("module" if as_module else "code", name, arguments)
    else:
        program = find(name, arguments)
    measures = headroom or (report is not None and is_page(report))  # a page charts the magnitudes
    on_harm = "warn" if keep_going else "raise"
    visit_file = (
        Path(tempfile.gettempdir(), f"finitely-{uuid.uuid4().hex}") if pdb or reproduce else None
    )
    settings = Settings(
        on_harm,
        strict,
        steps,
        ops,
        modules,
        ignore,
        deferred,
        headroom=measures,
        check_inputs=check_inputs,
        headroom_on_devices=headroom,
        precision=precision,
        record=record and _prepared(record),
        pdb=pdb,
        reproduce=reproduce,
        visit_file=visit_file,
    )
    output = RunOutput(
        program.title, shlex.join(["finitely", *sys.argv[1:]]), report, headroom, visit_file
    )
    parent = os.environ.pop(PARENT_VARIABLE, "")
    return functools.partial(supervise, program, settings, output, Path(parent) if parent else None)
