"""Compares two records, each rank with its peer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from finitely._diff import files, stored, verdicts
from finitely._diff.graph import Graph
from finitely._diff.values import Process
from finitely._diff.verdicts import Outcome
from finitely._report import words
from finitely._report.checked import Checked, total
from finitely._report.report import Report
from finitely._report.stored import Unreadable

Result = TypeVar("Result")

_WORST_FIRST = "differs", "incomplete", "rounding", "identical"
_HELPER = 0.1  # A process with less than this share of its rank's values only helps another.


def compare(a: Path, b: Path) -> Report:
    """Raises ValueError if a file cannot be read, or if the runs are unrelated."""
    gaps = Checked()
    names = (str(a), str(b)) if a.name == b.name else (a.name, b.name)
    theirs, ours = _ranks(a, names[0], gaps), _ranks(b, names[1], gaps)
    for name, own, other in ((names[0], theirs, ours), (names[1], ours, theirs)):
        if alone := sorted(own.keys() - other.keys()):
            ranks = words.listed(list(map(str, alone)), 8)
            gaps.missed(f"Only {name} has rank{'s' * (len(alone) > 1)} {ranks}.", complete=False)
    if not (common := sorted(theirs.keys() & ours.keys())):
        raise ValueError(f"{names[0]} and {names[1]} have no rank in common")
    outcomes = {}
    for rank in common:  # one at a time, to bound the memory
        with np.errstate(all="ignore"):
            graphs = Graph(names[0], _load(theirs[rank])), Graph(names[1], _load(ours[rank]))
            outcomes[rank] = verdicts.compare(*graphs)
    return _merged(outcomes, gaps, f"{a} {b}")


def _ranks(path: Path, name: str, gaps: Checked) -> dict[int, Path]:
    """The file of each rank's main process."""
    found = list(files.files_of(path).values()) if path.name else []
    by_rank: dict[int, list[tuple[int, Path]]] = {}
    for file in found or [path]:
        by_rank.setdefault(_reading(stored.rank_of, file), []).append((file.stat().st_size, file))
    for rank, processes in by_rank.items():
        processes.sort(reverse=True)
        for size, file in processes[1:]:
            gap = f"{name} has another process of rank {rank}, which was not compared: {file.name}."
            gaps.missed(gap, complete=size < _HELPER * processes[0][0])
    return {rank: processes[0][1] for rank, processes in by_rank.items()}


def _load(file: Path) -> Process:
    process = _reading(stored.load, file)
    if not process.values:
        raise ValueError(f"cannot read {file}: its run was killed before anything was written")
    return process


def _reading(read: Callable[[Path], Result], file: Path) -> Result:
    try:
        return read(file)
    except Unreadable as error:
        raise ValueError(f"cannot read {file}: {error}") from None


def _merged(outcomes: dict[int, Outcome], gaps: Checked, subject: str) -> Report:
    """The first rank to part speaks for all. One that only received the difference does not."""

    def precedence(rank: int) -> tuple[float, ...]:
        comparison, finding = outcomes[rank][:2]
        if finding is None:
            return _WORST_FIRST.index(comparison.verdict), -(comparison.error or 0)
        return 0, finding.origin.step, finding.origin.cause == "received", comparison.parted_at or 0

    comparison, finding, notes, _ = outcomes[first := min(outcomes, key=precedence)]
    checked = total([*(outcome.checked for outcome in outcomes.values()), gaps])
    if finding is not None and (len(outcomes) > 1 or first):
        place = finding.origin.file, finding.origin.line
        origins = {rank: one.finding.origin for rank, one in outcomes.items() if one.finding}
        finding.ranks = [rank for rank, one in origins.items() if (one.file, one.line) == place]
        ranks = words.listed(list(map(str, finding.ranks)), 8)
        summary = f"{finding.harm.summary}, on rank{'s' * (len(finding.ranks) > 1)} {ranks}"
        finding.harm = replace(finding.harm, summary=summary)
    elif comparison.verdict == "identical" and len(outcomes) > 1:
        notes = [
            f"That is rank {first}. Each of the {len(outcomes)} ranks is identical to its peer."
        ]
    elif finding is None and len(outcomes) > 1:
        notes = [f"Of {len(outcomes)} ranks, this is rank {first}, which differs most.", *notes]
    if finding is None and not gaps.complete and comparison.verdict != "incomplete":
        lead = "The comparison is incomplete. This is what was compared:"
        comparison = replace(comparison, verdict="incomplete", summary=[lead, *comparison.summary])
    findings = [finding] if finding else []
    return Report(subject, notes, findings, checked=checked, comparison=comparison)
