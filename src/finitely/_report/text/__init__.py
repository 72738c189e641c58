"""Reports as plain text, for a terminal or a log."""

from __future__ import annotations

from finitely._report import words
from finitely._report.report import Report
from finitely._report.text import audits, comparison, findings, headroom, precision, scans


def document(report: Report) -> str:
    if report.scan is not None:
        return scans.render(report.scan, report.findings)
    if report.audit is not None:
        return audits.render(report.audit_report())
    if report.comparison is not None:
        return comparison.render(report.comparison, report.findings, report.notes, report.checked)
    parts = [*map(findings.render, report.findings)] or ["No finding."]
    parts += map(findings.render_shown, report.shown or ())
    if report.notes:
        parts.append("\n".join(words.one_line(f"Note: {note}") for note in report.notes))
    if report.headroom is not None:
        parts.append(headroom.render(report.headroom, bool(report.findings)))
    if report.precision is not None:
        parts.append(precision.render(report.precision))
    if (environment := report.environment) is not None:
        parts.append(
            "\n".join(map(words.one_line, (f"$ {environment.command}", environment.line())))
        )
    if report.checked is not None:
        parts += [*map(words.printable, report.checked.faults), f"finitely {report.checked.line()}"]
    return "\n\n".join(parts)
