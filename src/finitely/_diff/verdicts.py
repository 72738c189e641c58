"""The verdict on one pair of processes."""

from __future__ import annotations

from typing import NamedTuple

from finitely._diff import agreement, coverage, frozen
from finitely._diff.distances import Pair
from finitely._diff.explaining import explain, explain_frozen
from finitely._diff.graph import FEW, Graph
from finitely._diff.judge import Judge
from finitely._diff.pairing import Pairs
from finitely._report import words
from finitely._report.checked import Checked
from finitely._report.comparison import Comparison, Recorded
from finitely._report.finding import Finding

MAX_POINTS = 400
_RELATED = 0.5  # the least share of results that pair in related runs, if no tensors agree


class Outcome(NamedTuple):
    comparison: Comparison
    finding: Finding | None
    notes: list[str]
    checked: Checked


def compare(a: Graph, b: Graph) -> Outcome:
    """Raises ValueError if the runs are unrelated."""
    judge = Judge(pairs := Pairs(a, b))
    results = [pair for pair in judge.measured.values() if b.is_result(pair.b)]
    theirs, ours = _recorded(a, pairs.in_b), _recorded(b, pairs.in_a)
    _require_related(judge, results, min(theirs.results, ours.results))
    jump = judge.finding()
    finding = explain(judge, jump) if jump else None
    if finding is None and (weight := frozen.find(judge)):
        finding = explain_frozen(judge, weight)
    checked = coverage.of(judge, len(results), has_finding=finding is not None)
    if finding is not None or not checked.complete:
        verdict = "differs" if finding else "incomplete"
    elif theirs.unpaired or ours.unpaired or any(agreement.of_shapes(judge)):
        verdict = "rounding"
    else:
        is_same = all(agreement.has_same_bits(judge, pair) for pair in judge.measured.values())
        verdict = "identical" if is_same else "rounding"
    errors, per_point = [pair.distance for pair in results], -(-len(results) // MAX_POINTS) or 1
    comparison = Comparison(
        verdict,
        theirs,
        ours,
        summary=[] if finding else list(agreement.summary(judge, verdict, len(results))),
        error=(agreement.largest_error(judge) or (None,))[0],
        errors=[max(errors[n : n + per_point]) for n in range(0, len(errors), per_point)],
        results_per_point=per_point,
        parted_at=sum(pair.b < jump.pair.b for pair in results) if jump else None,
    )
    return Outcome(comparison, finding, [] if finding else list(agreement.notes(judge)), checked)


def _recorded(graph: Graph, partners: list[int]) -> Recorded:
    results = sum(map(graph.is_result, range(len(graph.values))))
    alone = len(coverage.unpaired(graph, partners))
    return Recorded(graph.name, results, alone, graph.status.environment)


def _require_related(judge: Judge, results: list[Pair], fewest: int) -> None:
    b = judge.b
    telling = (p for p in results if b.sizes[p.b] >= FEW and not b.is_constant[b.sketch_of[p.b]])
    if len(results) < _RELATED * fewest and not any(pair.distance < 0.01 for pair in telling):
        raise ValueError(
            f"{judge.a.name} and {b.name} seem to be of unrelated programs: they share no tensor, "
            f"and only {words.counted(len(results), 'result')} of {fewest:,} could be paired"
        )
