"""The comparison of two runs as plain text."""

from __future__ import annotations

from finitely._report import words
from finitely._report.checked import Checked
from finitely._report.comparison import Comparison
from finitely._report.finding import Finding
from finitely._report.text import findings
from finitely._report.text.layout import wrap


def render(
    comparison: Comparison, found: list[Finding], notes: list[str], checked: Checked | None
) -> str:
    summary = [part for line in comparison.summary for part in _wrapped(line)]
    parts = [
        *map(findings.render, found),
        "\n".join(summary),
        "\n".join(line for note in notes for line in _wrapped(f"Note: {note}")),
        "\n".join(line for text in coverage(checked) for line in _wrapped(text)),
    ]
    return words.printable("\n\n".join(filter(None, parts)))


def coverage(checked: Checked | None) -> list[str]:
    if checked is None:
        return []
    ranks = f" on {checked.processes:,} ranks" if checked.processes > 1 else ""
    return [f"Compared {words.counted(checked.ops, 'pair')} of results{ranks}.", *checked.not_seen]


def _wrapped(line: str) -> list[str]:
    return [words.one_line(line)] if line.startswith(" ") else wrap(line)
