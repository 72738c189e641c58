"""Everything that one command found. This is what a report file holds."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from finitely._report.audits import AuditReport, Gap
from finitely._report.checked import Checked
from finitely._report.comparison import Comparison
from finitely._report.environment import Environment
from finitely._report.finding import Finding
from finitely._report.headroom import Headroom
from finitely._report.precision import Precision
from finitely._report.scan import Scan


@dataclass(frozen=True)
class Audit:
    """An `AuditReport` without its findings and notes, which the `Report` holds."""

    function: str
    like: str
    cases: int
    not_covered: list[Gap]


@dataclass(frozen=True)
class Report:
    """The findings are of a run, unless `scan` or `audit` is set."""

    subject: str = ""
    notes: list[str] = field(default_factory=list)
    findings: list[Any] = field(default_factory=list)
    shown: list[Finding] | None = None  # in a report of a run
    headroom: Headroom | None = None
    scan: Scan | None = None
    audit: Audit | None = None
    checked: Checked | None = None
    environment: Environment | None = None
    precision: Precision | None = None
    comparison: Comparison | None = None  # in a report of `diff`

    def audit_report(self) -> AuditReport:
        return AuditReport(**vars(self.audit), findings=self.findings, notes=self.notes)
