"""The `finitely` command."""

from __future__ import annotations

import contextlib
import sys
from typing import Annotated, NoReturn

import typer

from finitely._cli import auditing, bench, diff, run, scan, show
from finitely._cli.exits import WRONG_CALL, complain
from finitely._cli.output import Output

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# Whatever follows the script's name is the script's.
app.command("run", context_settings={"allow_interspersed_args": False})(run.run)
app.command("diff")(diff.diff)
app.command("scan")(scan.scan)
app.command("show")(show.show)
app.command("audit")(auditing.audit)
app.command("bench")(bench.bench)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"finitely {version('finitely')}")
        raise typer.Exit


@app.callback()
def _finitely(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Numerical safety for tensor programs.

    Exit 0 is clean, 3 a finding, 2 a wrong call, and 4 a check that is incomplete.
    """


def main() -> NoReturn:
    output = Output(sys.stdout)
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(Output(sys.stderr)):
        try:
            outcome = app(sys.argv[1:] or ["--help"], prog_name="finitely", standalone_mode=False)
        except typer.TyperException as error:
            complain(error.format_message())
            outcome = WRONG_CALL
        output.flush()
    # A reader such as `head` closes its pipe when it has enough, which is no error.
    if output.error is not None and not isinstance(output.error, BrokenPipeError):
        complain(f"cannot write the output: {str(output.error.strerror).lower()}")
        outcome = outcome or WRONG_CALL
    # A script runs after typer has returned, because typer would catch its Ctrl-C.
    sys.exit(outcome() if callable(outcome) else outcome)
