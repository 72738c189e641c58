"""The verdict on one pair of processes, with all that could not be compared."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from finitely._diff import arguments, sentences
from finitely._diff.distances import Pair
from finitely._diff.explaining import explain
from finitely._diff.graph import FEW, Graph
from finitely._diff.judge import Judge
from finitely._diff.pairing import NONE, Pairs
from finitely._diff.sentences import name_of, place_of
from finitely._diff.values import GRADIENT, MARKS, Value
from finitely._report import words
from finitely._report.checked import Checked
from finitely._report.comparison import Comparison, Recorded
from finitely._report.finding import Finding
from finitely._report.text.layout import table

MAX_POINTS = 400
_MAX_NOTES = 3  # of one kind
_RELATED = 0.25  # the least share of results that pair in related runs, if no values agree


class Unrelated(ValueError):
    pass


class Outcome(NamedTuple):
    comparison: Comparison
    finding: Finding | None
    notes: list[str]
    checked: Checked


def compare(a: Graph, b: Graph) -> Outcome:
    pairs = Pairs(a, b)
    judge = Judge(pairs)
    results = [pair for pair in judge.measured.values() if b.is_result(pair.b)]
    runs = [_recorded(a, pairs.in_b), _recorded(b, pairs.in_a)]
    _require_related(judge, results, runs)
    jump = judge.finding()
    steps = min(a.values[-1].step - a.values[0].step, b.values[-1].step - b.values[0].step)
    checked = Checked(len(results), 1, steps)
    for gap, is_complete in _gaps(judge, runs, has_finding=jump is not None):
        checked.missed(gap, complete=is_complete)
    others = [pair for pair in judge.measured.values() if not _has_same_bits(judge, pair)]
    # Not a value that was only paired by mistake, nor a constant in another type.
    telling = (p for p in others if not (p.is_identical or p.rearranged or judge.state(1, p.b).jump))
    first_bit = next(telling, None)
    is_identical = not others and not any(run.unpaired for run in runs)
    verdict = "identical" if is_identical else "rounding"
    verdict = "differs" if jump else verdict if checked.complete else "incomplete"
    errors, per_point = [_error(pair) for pair in results], -(-len(results) // MAX_POINTS) or 1
    comparison = Comparison(
        verdict,
        *runs,
        summary=[] if jump else list(_summary(judge, verdict, len(results), first_bit)),
        error=(_largest_output(judge) or (None,))[0],
        errors=[max(errors[n : n + per_point]) for n in range(0, len(errors), per_point)],
        results_per_point=per_point,
        parted_at=sum(pair.b < jump.pair.b for pair in results) if jump else None,
    )
    if jump is not None:
        return Outcome(comparison, explain(judge, jump), [], checked)
    return Outcome(comparison, None, list(_notes(judge)), checked)


def _error(pair: Pair) -> float:
    return pair.distance if pair.rearranged is None else pair.rearranged


def _has_same_bits(judge: Judge, pair: Pair) -> bool:
    return pair.is_identical and judge.a.values[pair.a].dtype == judge.b.values[pair.b].dtype


def _recorded(graph: Graph, partners: list[int]) -> Recorded:
    results = [n for n in range(len(graph.values)) if graph.is_result(n)]
    unpaired = sum(partners[n] == NONE for n in results)
    return Recorded(graph.name, len(results), unpaired, graph.status.environment)


def _require_related(judge: Judge, results: list[Pair], runs: list[Recorded]) -> None:
    b = judge.b
    telling = (p for p in results if b.sizes[p.b] >= FEW and not b.is_constant[b.sketch_of[p.b]])
    share = len(results) / max(min(run.results for run in runs), 1)
    if share < _RELATED and not any(_error(pair) < 0.01 for pair in telling):
        raise Unrelated(
            f"{judge.a.name} and {b.name} seem to be of unrelated programs: no tensor of one is in "
            f"the other, and only {words.counted(len(results), 'result')} could be paired"
        )


def _gaps(judge: Judge, runs: list[Recorded], has_finding: bool) -> Iterator[tuple[str, bool]]:
    """Sentences, each with whether the comparison is complete all the same."""
    a, b, pairs = judge.a, judge.b, judge.pairs
    compared = {pair.a for pair in judge.outputs}, {pair.b for pair in judge.outputs}
    tails = []
    for graph, run, partners, outputs in zip(
        (a, b), runs, (pairs.in_b, pairs.in_a), compared, strict=True
    ):
        if not graph.status.is_finished:
            last = graph.values[-1]
            yield (
                f"{graph.name} ends at {place_of(last)}, as its run was killed or is not over.",
                False,
            )
        for gap in graph.status.not_seen:
            yield f"In {graph.name}: {gap}", graph.status.is_complete
        if run.unpaired:
            members = (
                v for n, v in enumerate(graph.values) if graph.is_result(n) and partners[n] == NONE
            )
            places = [place for place, _ in Counter(map(_region, members)).most_common(3)]
            yield (
                f"{words.counted(run.unpaired, 'result')} of {graph.name} had no pair, most in {words.listed(places)}.",
                True,
            )
        left = sorted(graph.outputs - outputs)
        if left and not has_finding:
            names = list(dict.fromkeys(_output(graph.values[n]) for n in left))
            yield (
                f"{words.counted(len(left), 'output')} of {graph.name} could not be compared: {words.listed(names, 3)}.",
                True,
            )
        last_compared = max(outputs, default=NONE)
        tails.append([n for n in left if n > last_compared and not graph.values[n].call.name])
    if has_finding:
        return
    steps = [graph.values[-1].step - graph.values[0].step for graph in (a, b)]
    if not judge.outputs:
        yield "No output of one run could be paired with one of the other.", False
    elif all(tails):
        yield "The last outputs of the runs could not be paired.", False
    elif steps[0] != steps[1] and all(steps):
        yield (
            f"{a.name} has {words.counted(steps[0], 'step')}, and {b.name} has {steps[1]:,}.",
            False,
        )


def _region(value: Value) -> str:
    context = value.context
    return f"{context.model}.{context.module}" if context.module else place_of(value)


def _output(value: Value) -> str:
    name = value.call.name
    return (
        f"the gradient of {name}"
        if name and value.call.kind == GRADIENT
        else name or place_of(value)
    )


def _largest_output(judge: Judge) -> tuple[float, str] | None:
    """A step's gradients count as one vector, and so do its weights. One alone may be about 0."""
    b, found = judge.b, []
    vectors: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for pair in judge.outputs:
        value = b.values[pair.b]
        if value.call.name:
            what = "the gradients" if value.call.kind == GRADIENT else "the weights"
            when = f" in step {value.step}" * b.status.counts_steps
            vectors[what + when].append((_error(pair) * b.norms[pair.b], b.norms[pair.b]))
        else:
            found.append((_error(pair), f"at {place_of(value)}"))
    for name, parts in vectors.items():
        gap, whole = (math.hypot(*column) for column in zip(*parts, strict=True))
        found.append((gap / whole if 0 < whole < math.inf else 0.0, f"in {name}"))
    return max(found, default=None)


def _summary(judge: Judge, verdict: str, count: int, first_bit: Pair | None) -> Iterator[str]:
    b, worst = judge.b, _largest_output(judge)
    if verdict == "identical":
        yield f"The runs are identical: all {words.counted(count, 'result')} have the same bits."
        return
    lead = "The runs are the same up to rounding"
    if verdict == "incomplete":
        lead = "The comparison is incomplete. What was compared agrees"
    if worst is None:
        yield f"{lead}."
    elif not worst[0]:
        yield f"{lead}: the outputs that were compared are equal."
    else:
        yield f"{lead}: outputs differ by at most {words.error(worst[0])}, {worst[1]}."
    if first_bit is None:
        return
    theirs, ours = judge.a.values[first_bit.a], b.values[first_bit.b]
    counts_steps = judge.a.status.counts_steps or b.status.counts_steps
    yield f"The first different bit is {sentences.where(ours, counts_steps)}"
    places = filter(None, (ours.context.place, ours.context.inner))
    yield from table([(words.where(place.file, place.line), place.source) for place in places])
    size = f"Its result differs by {words.error(_error(first_bit))}"
    if theirs.dtype != ours.dtype:
        yield f"{size}, and is {theirs.dtype} in {judge.a.name} and {ours.dtype} in {b.name}."
    elif judge.is_same_call(first_bit):
        cause = "it is not deterministic, or depends on strides, threads or the CPU"
        cause = cause if judge.is_same_system else "its kernels round differently"
        yield f"{size}. The op, its arguments and its operands are the same, so {cause}."
    else:
        yield f"{size}."


def _notes(judge: Judge) -> Iterator[str]:
    a, b = judge.a, judge.b

    def at(pair: Pair) -> str:
        return f"{name_of(b.values[pair.b])} at {place_of(b.values[pair.b])}"

    if judge.flips:
        count = words.counted(len(judge.flips), "discrete result")
        yield f"A choice flips on a near tie, which is rounding: first in {at(judge.flips[0])}, and in {count} in all."
    if judge.unjudged:
        count = words.counted(len(judge.unjudged), "result")
        yield f"Rounding has taken {count} more than 30% apart, first in {at(judge.unjudged[0])}. A real difference there would not show."
    updates = [pair for pair in judge.outputs if b.values[pair.b].call.kind not in MARKS]
    if updates and (last := b.values[updates[-1].b].step) >= b.values[updates[0].b].step + 4:
        drift = max(_error(pair) for pair in updates if b.values[pair.b].step == last)
        if drift > 1e-4:
            yield f"The weights drift apart step by step, to at most {words.error(drift)} in step {last}. No step makes a jump, so that is rounding."
    if judge.amplifier and (_largest_output(judge) or (0,))[0] > 0.05:
        gain, pair = judge.amplifier
        yield f"Rounding is amplified most, {gain:.0f} times, in {at(pair)}."
    others = {}
    for pair in judge.measured.values():
        theirs, ours = a.values[pair.a], b.values[pair.b]
        is_same_op = theirs.call.op == ours.call.op and sentences.place_of(theirs) == place_of(ours)
        differing = arguments.differing(theirs.call, ours.call, 1e-2) if is_same_op else []
        if differing := [one for one in differing if isinstance(one.b, float | str)]:
            others.setdefault(at(pair), sentences.of_arguments(a, b, differing))
    for place, text in list(others.items())[:_MAX_NOTES]:
        yield f"In {place}, {text} No output shows more than rounding from that."
    faded = {at(jump.pair): jump for jump in judge.jumps if jump.is_same_call or not jump.is_healed}
    for place, jump in list(faded.items())[:_MAX_NOTES]:
        if b.sizes[jump.pair.b] >= FEW and place not in others:
            yield f"The results of {place} differ by {words.error(jump.pair.distance)}. No output shows more than rounding from that."
