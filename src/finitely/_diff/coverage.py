"""Says what a comparison has left out, and whether it is complete all the same."""

from __future__ import annotations

from collections import Counter

from finitely._diff.distances import Pair
from finitely._diff.graph import FEW, Graph
from finitely._diff.judge import FAR, Judge
from finitely._diff.pairing import NONE
from finitely._diff.sentences import place_of
from finitely._diff.values import GRADIENT, UPDATE, Value
from finitely._report import words
from finitely._report.checked import Checked


def of(judge: Judge, compared: int, has_finding: bool) -> Checked:
    a, b, pairs = judge.a, judge.b, judge.pairs
    steps = [len({one.step for one in g.values if one.call.kind == UPDATE}) for g in (a, b)]
    checked = Checked(compared, 1, min(steps))
    for graph, partners in ((a, pairs.in_b), (b, pairs.in_a)):
        _of_record(graph, partners, checked)
    if has_finding:
        return checked
    tails = [
        _of_outputs(a, {pair.a for pair in judge.outputs}, checked),
        _of_outputs(b, {pair.b for pair in judge.outputs}, checked),
    ]
    if not judge.outputs:
        checked.missed("No output of one run has a pair in the other.", complete=False)
    elif steps[0] != steps[1] and all(steps):
        counts = f"{a.name} has {words.counted(steps[0], 'step')}, and {b.name} has {steps[1]:,}."
        checked.missed(counts, complete=False)
    elif all(tails):
        checked.missed("The last outputs of the runs could not be paired.", complete=False)
    elif not (judge.flips or any(steps)) and any(_is_far(judge, pair) for pair in judge.outputs):
        gap = "An output is so far off that a real difference cannot be told from rounding."
        checked.missed(gap, complete=False)
    return checked


def unpaired(graph: Graph, partners: list[int]) -> list[Value]:
    return [v for n, v in enumerate(graph.values) if graph.is_result(n) and partners[n] == NONE]


def _is_far(judge: Judge, pair: Pair) -> bool:
    is_a_result = not judge.b.values[pair.b].call.name and judge.b.sizes[pair.b] >= FEW
    return is_a_result and pair.distance > FAR


def _of_record(graph: Graph, partners: list[int], checked: Checked) -> None:
    if not graph.status.is_finished:
        end = f"{graph.name} ends at {place_of(graph.values[-1])}"
        checked.missed(f"{end}: its run was killed, or is not over.", complete=False)
    for gap in graph.status.not_seen:
        checked.missed(f"In {graph.name}: {gap}", complete=graph.status.is_complete)
    if alone := unpaired(graph, partners):
        places = [place for place, _ in Counter(map(_region, alone)).most_common(2)]
        count = words.counted(len(alone), "result")
        checked.missed(f"{count} of {graph.name} had no pair, most in {' and '.join(places)}.")


def _of_outputs(graph: Graph, compared: set[int], checked: Checked) -> bool:
    """Returns whether the run ends in outputs that were not compared, other than weights."""
    if left := sorted(graph.outputs - compared):
        names = list(dict.fromkeys(_name_of(graph.values[n]) for n in left))
        count = words.counted(len(left), "output")
        checked.missed(f"{count} of {graph.name} had no pair: {words.listed(names, 2)}.")
    last = max(compared, default=NONE)
    return any(n > last and not graph.values[n].call.name for n in left)


def _region(value: Value) -> str:
    context = value.context
    return f"{context.model}.{context.module}" if context.module else place_of(value)


def _name_of(value: Value) -> str:
    name = value.call.name
    is_gradient = name and value.call.kind == GRADIENT
    return f"the gradient of {name}" if is_gradient else name or place_of(value)
