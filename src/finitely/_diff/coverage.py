"""Says what a comparison has left out, and whether it is complete all the same."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import chain

from finitely._diff.graph import FEW, Graph, is_float
from finitely._diff.judge import FAR, Judge
from finitely._diff.pairing import NONE
from finitely._diff.sentences import name_of, place_of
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
    compared_outputs = {pair.a for pair in judge.outputs}, {pair.b for pair in judge.outputs}
    for graph, outputs in zip((a, b), compared_outputs, strict=True):
        if left := sorted(graph.outputs - outputs):
            names = list(dict.fromkeys(_name_of(graph.values[n]) for n in left))
            count = words.counted(len(left), "output")
            checked.missed(f"{count} of {graph.name} had no pair: {words.listed(names, 2)}.")
    gaps = chain(_not_compared(judge, steps, compared_outputs), _not_explained(judge, any(steps)))
    if gap := next(gaps, None):
        checked.missed(gap, complete=False)
    return checked


def _not_compared(
    judge: Judge, steps: list[int], compared: tuple[set[int], set[int]]
) -> Iterator[str]:
    a, b = judge.a, judge.b
    if not judge.outputs:
        yield "No output of one run has a pair in the other."
    if steps[0] != steps[1] and all(steps):
        yield f"{a.name} has {words.counted(steps[0], 'step')}, and {b.name} has {steps[1]:,}."
    loose = _loose(a, compared[0]), _loose(b, compared[1])
    for graph, left, outputs in zip((a, b), loose, compared, strict=True):
        if max(left, default=NONE) > max(outputs):
            yield f"{graph.name} ends in outputs that could not be paired."
    if not any(b.values[n].call.name for n in compared[1]):  # gradients and weights speak for all
        if all(loose):
            yield "Both runs have outputs that could not be paired."
        if any(steps):
            yield "No gradient or update of one run has a pair in the other."


def _loose(graph: Graph, compared: set[int]) -> list[int]:
    """The outputs that were not compared and lead to none that was, other than weights."""
    left = [n for n in graph.outputs - compared if not graph.values[n].call.name]
    used = graph.all_before(compared, range(len(graph.values))) if left else set()
    return [n for n in left if not used.intersection(graph.operands(n))]


def _not_explained(judge: Judge, trains: bool) -> Iterator[str]:
    b = judge.b
    for pair in judge.dead_ends():
        value = b.values[pair.b]
        yield (
            f"The results of {name_of(value)} at {place_of(value)} differ by "
            f"{words.error(pair.distance)}, and it was not seen where they go."
        )
    for pair in judge.outputs:
        value, is_few = b.values[pair.b], b.sizes[pair.b] < FEW
        if value.call.name or pair.is_identical:
            continue
        if is_few and b.sketch(pair.b)["extremes"]:
            yield f"The output at {place_of(value)} differs in values that are infinite or huge."
        is_far = pair.distance > FAR and not is_few if is_float(value) else pair.distance > 0
        if is_far and not (judge.flips or trains):
            yield "An output is so far off that a real difference cannot be told from rounding."


def unpaired(graph: Graph, partners: list[int]) -> list[Value]:
    return [v for n, v in enumerate(graph.values) if graph.is_result(n) and partners[n] == NONE]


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


def _region(value: Value) -> str:
    context = value.context
    return f"{context.model}.{context.module}" if context.module else place_of(value)


def _name_of(value: Value) -> str:
    name = value.call.name
    is_gradient = name and value.call.kind == GRADIENT
    return f"the gradient of {name}" if is_gradient else name or place_of(value)
