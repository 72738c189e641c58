"""Keeps the findings of a watch, and passes each to the logger and to `on_finding`."""

from __future__ import annotations

import logging
from dataclasses import replace

from finitely._report import words
from finitely._report.finding import Finding
from finitely._report.merging import merge, origin_key
from finitely._watch.options import Options

logger = logging.getLogger("finitely")


class FindingLog:
    def __init__(self, options: Options, is_first_rank: bool) -> None:
        self.findings: list[Finding] = []
        self._options, self._logs = options, is_first_rank

    def count(self, finding: Finding) -> Finding:
        """This finding, with the number of times that its origin has now been found."""
        first = merge(self.findings, finding, count=True, key=_identity)
        return finding if first is None else replace(finding, count=first.count)

    def report(self, finding: Finding, raises: bool = False) -> Finding:
        finding = self.count(finding)
        if self._logs:
            summary, extra = words.printable(finding.harm.summary), {"finding": finding}
            if raises:  # the error has the report
                logger.error("%s", summary, extra=extra)
            elif finding.count == 1:
                logger.warning("%s", finding, extra=extra)
            else:
                logger.debug("%s, found %d times now", summary, finding.count, extra=extra)
        if self._options.on_finding is not None:
            self._options.on_finding(finding)
        return finding


def _identity(finding: Finding) -> tuple[object, ...]:
    origin = finding.origin
    # Each spike has samples of its own, so none is a repeat of another.
    step = origin.step if origin.nature == "spiked" else None
    return *origin_key(finding), origin.nature, origin.argument, step
