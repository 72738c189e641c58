"""Two runs compared: the verdict, and the error along the run."""

from __future__ import annotations

from finitely._report import words
from finitely._report.comparison import Comparison
from finitely._report.finding import Finding
from finitely._report.page import charts, findings
from finitely._report.page.markup import Content, card, table, tag

_EXACT = 1e-17  # where equal results are drawn, as the scale is logarithmic


def page(comparison: Comparison, found: list[Finding]) -> tuple[str, Content]:
    rows = (
        tag(
            "tr",
            tag("td.name", tag("code", run.name)),
            (tag("td", text) for text in (f"{run.results:,}", f"{run.unpaired:,}")),
            tag("td.faint", run.environment.line()),
        )
        for run in (comparison.a, comparison.b)
    )
    runs = card("The runs", table(("record", "results", "without a pair", "made with"), rows))
    if found:
        return found[0].harm.summary, [findings.article(found[0], _errors(comparison)), runs]
    title, *rest = comparison.summary or [comparison.verdict]
    lines = (tag("pre" if line.startswith(" ") else "p", line) for line in rest)
    heading = tag("h1" if comparison.verdict == "incomplete" else "h1.good", title)
    return title, [
        heading,
        card("First difference", lines) if rest else None,
        _errors(comparison),
        runs,
    ]


def _errors(comparison: Comparison) -> Content:
    errors, per_point = comparison.errors, comparison.results_per_point
    if not any(errors):
        return None
    floor = max(min(filter(None, errors)) / 10, _EXACT)
    points = [(n * per_point, max(error, floor)) for n, error in enumerate(errors)]
    line, span = charts.Line("relative error", points, "first"), (0, points[-1][0])
    chart = charts.panel("relative error", [line], span, birth=comparison.parted_at, unit="result")
    each = f"the largest of {words.counted(per_point, 'result')}" if per_point > 1 else "one result"
    legend = f"Each point is {each}. Equal results lie on the lowest level."
    parted = " The upright line is where the runs part." if comparison.parted_at is not None else ""
    return card("The error along the run", tag("div.panels", chart), tag("p.faint", legend, parted))
