"""How two recorded runs compare."""

from __future__ import annotations

from dataclasses import dataclass, field

from finitely._report.environment import Environment


@dataclass(frozen=True)
class Recorded:
    """One of the two runs."""

    name: str
    results: int
    unpaired: int  # of the results
    environment: Environment


@dataclass(frozen=True)
class Comparison:
    verdict: str  # "identical", "rounding", "differs" or "incomplete"
    a: Recorded
    b: Recorded
    summary: list[str] = field(default_factory=list)  # lines; none if there is a finding
    error: float | None = None  # the largest of an output
    # The largest error in each run of `results_per_point` paired results, in order.
    errors: list[float] = field(default_factory=list)
    results_per_point: int = 1
    parted_at: int | None = None  # among the paired results
