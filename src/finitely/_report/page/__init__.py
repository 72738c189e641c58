"""Reports as HTML. A page is one file with no script, and asks the network for nothing."""

from __future__ import annotations

from importlib import resources

from finitely._report.checked import Checked
from finitely._report.environment import Environment
from finitely._report.finding import Finding
from finitely._report.page import audits, comparison, findings, magnitudes, precision, scans
from finitely._report.page.markup import Content, Markup, card, joined, tag
from finitely._report.report import Report
from finitely._report.text.comparison import coverage

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<style>body { margin: 0 } body > .finitely { min-height: 100vh }</style>
"""


def document(report: Report) -> str:
    if report.scan is not None:
        command, (title, body) = "scan", scans.page(report.scan, report.findings)
    elif report.audit is not None:
        command, (title, body) = "audit", audits.page(report.audit_report())
    elif report.comparison is not None:
        command, (title, body) = "diff", comparison.page(report.comparison, report.findings)
    else:
        command, (title, body) = "run", _run(report)
    banner = tag("p.banner", tag("b", "finitely"), f" {command} {report.subject}")
    notes = card("Notes", (tag("p", note) for note in report.notes)) if report.notes else None
    checked = _checked(report.checked, report.comparison is not None) if report.checked else None
    page = _styled(banner, body, notes, checked, _environment(report.environment))
    return f"{_HEAD}{tag('title', title)}</head>{tag('body', page)}</html>"


def fragment(finding: Finding) -> str:
    """For a notebook. Its styles apply to nothing outside it."""
    return _styled(findings.article(finding))


def _styled(*content: Content) -> Markup:
    style = resources.files(__name__).joinpath("style.css").read_text(encoding="utf-8")
    return tag("div.finitely", tag("style", Markup(style)), tag("div.sheet", *content))


def _checked(checked: Checked, is_of_diff: bool) -> Content:
    if is_of_diff:
        return card("What was compared", (tag("p", line) for line in coverage(checked)))
    faults = (tag("pre", fault) for fault in checked.faults)
    return card("What was checked", [tag("p", f"finitely {checked.line()}"), *faults])


def _environment(environment: Environment | None) -> Content:
    if environment is None:
        return None
    return card(
        "Environment", tag("p", tag("code", environment.command)), tag("p", environment.line())
    )


def _run(report: Report) -> tuple[str, Content]:
    headroom, first = report.headroom, next(iter(report.findings), None)
    charts = magnitudes.over_steps(headroom, first) if headroom else None
    ranking = magnitudes.ranking(headroom, went_wrong=first is not None) if headroom else None
    if report.precision is not None:
        charts = joined(precision.by_depth(report.precision), charts)
    shown = [findings.article(entry) for entry in report.shown or ()]
    if first is None and report.checked and not report.checked.complete:
        title = "The check is incomplete"
        return title, [tag("h1", title), shown, charts, ranking]
    if first is None:
        title = f"No NaN{', Inf or rounding' if report.precision else ' or Inf'} did harm"
        return title, [tag("h1.good", title), shown, charts, ranking]
    later = map(findings.article, report.findings[1:])
    return first.harm.summary, [findings.article(first, charts), later, shown, ranking]
