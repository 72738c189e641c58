"""Says what two sketches show."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from finitely._diff import sketches
from finitely._diff.arguments import Differing
from finitely._diff.distances import Pair
from finitely._diff.graph import Graph
from finitely._diff.judge import Judge
from finitely._diff.jumps import Jump
from finitely._diff.sketches import HIGH, LOW
from finitely._diff.stretches import Parting
from finitely._diff.values import GRADIENT, KEPT, READ, RETURNED, STATE, UPDATE, WEIGHT, Value
from finitely._kernels.sketches import BUCKETS, blocks_per_band
from finitely._report import words

_OUTPUTS = {
    READ: "a value that is read",
    RETURNED: "what the model returns",
    KEPT: "a result that is kept",
    GRADIENT: "the gradient of {}",
    UPDATE: "{}, updated,",
    WEIGHT: "{}, updated,",
}


def name_of(value: Value) -> str:
    if value.call.kind == WEIGHT:
        return value.call.name
    op = words.familiar(value.context.forward_op or value.call.op)
    return f"{op} backward" if value.context.phase == "backward" and op != "backward" else op


def place_of(value: Value) -> str:
    places = filter(None, (value.context.place, value.context.inner))
    return " > ".join(words.short(place.file, place.line) for place in places)


def where(value: Value, counts_steps: bool) -> str:
    """As in "in step 3, in the backward pass of silu, in model.mlp"."""
    context, call = value.context, value.call
    op = call.name if call.kind == WEIGHT else words.familiar(context.forward_op or call.op)
    action = f"in the backward pass of {op}" if context.phase == "backward" else f"in {op}"
    action = action.removesuffix(" of backward")
    module = ".".join(filter(None, (context.model, context.module)))
    parts = (
        f"in step {value.step}" * counts_steps,
        action,
        f"for {call.name}" if call.kind in (UPDATE, STATE) and call.name else "",
        f"in {module}" if context.module and call.kind != WEIGHT else "",
    )
    return ", ".join(filter(None, parts))


def headline(agreed: int, value: Value, counts_steps: bool) -> str:
    before = f"agree to rounding for {words.counted(agreed, 'op')}, and " if agreed else ""
    return f"The runs {before}part {where(value, counts_steps)}"


def of_jump(judge: Judge, jump: Jump, parting: Parting) -> str:
    a, b, pair = judge.a, judge.b, jump.pair
    value = b.values[pair.b]
    if parting.in_rows is not None:
        before, after = parting.in_rows
        return (
            f"The shapes differ, so one row was compared. It agrees {_closely(before)} up to here, "
            f"and then differs by {words.error(after)}."
        )
    if value.call.kind == UPDATE:
        return f"The change of {value.call.name} differs by {words.error(pair.distance)}."
    sizes = f"differs by {words.error(pair.distance)}"
    pairs = [judge.measured[n] for n in parting.b.agreed if n in judge.measured]
    if not pairs or value.call.kind == WEIGHT:
        return f"It {sizes}. {_of_values(a, b, pair)}".strip()
    subject = "operand agrees" if len(pairs) == 1 else "operands agree"
    agreement = f"{subject} {_closely(max(one.distance for one in pairs))}"
    return f"Its {agreement} and its result {sizes}. {_of_values(a, b, pair)}".strip()


def _closely(distance: float) -> str:
    return f"to {words.error(distance)}" if distance else "exactly"


def _of_values(a: Graph, b: Graph, pair: Pair) -> str:
    x, y, size = a.sketch(pair.a), b.sketch(pair.b), b.sizes[pair.b]

    def both(theirs: object, ours: object) -> str:
        return f"{theirs} in {a.name} and {ours} in {b.name}"

    if size == 1:
        return f"It is {both(*_numbers(sketches.scalar(x), sketches.scalar(y)))}."
    if x["nans"] != y["nans"]:
        return f"The number of NaNs is {both(x['nans'], y['nans'])}."
    if x["extremes"] != y["extremes"]:
        return f"The number of infinite or masked values is {both(x['extremes'], y['extremes'])}."
    if sketches.distance_in_any_order(x["measures"], y["measures"], b.norms[pair.b]) < 1e-6:
        return "It has the same values in another order."
    factor, rest = sketches.factor_between(x, y)
    if size >= 4 and factor and rest < pair.distance / 10:
        return f"In {b.name} it is {_numbers(factor, 1)[0]} times what it is in {a.name}."
    found = []
    for field, word in ((LOW, "lowest"), (HIGH, "highest")) if not x["extremes"] else ():
        theirs, ours = float(x["measures"][field]), float(y["measures"][field])
        scale = max(abs(x["measures"][LOW:]).max(), abs(y["measures"][LOW:]).max())
        if abs(theirs - ours) > max(2 * pair.distance, 1e-3) * scale:
            found.append(f"The {word} value is {both(*_numbers(theirs, ours))}.")
    return " ".join([*found[:1], _of_rows(x, y, b.values[pair.b].shape)]).strip()


def _of_rows(x: Any, y: Any, shape: tuple[int, ...]) -> str:
    distances = sketches.band_distances(x, y)
    bands = np.flatnonzero(distances > distances.max() / 5)
    size = math.prod(shape)
    band = blocks_per_band(size) * BUCKETS
    if len(shape) < 2 or not len(bands) or (bands[-1] - bands[0] + 1) * band > size / 2:
        return ""
    ends = int(bands[0]) * band, min(int(bands[-1] + 1) * band, size) - 1
    first, last = (words.index(np.unravel_index(end, shape)[:-1]) for end in ends)
    return f"The difference lies mostly within rows {first} to {last} of shape {list(shape)}."


def _numbers(a: float, b: float) -> tuple[str, str]:
    """With enough digits to tell them apart."""
    for digits in (3, 6, 9):
        if (texts := (f"{a:.{digits}g}", f"{b:.{digits}g}"))[0] != texts[1]:
            break
    return texts if math.isfinite(a + b) else (words.number(a), words.number(b))


def of_arguments(a: Graph, b: Graph, differing: list[Differing]) -> str:
    def shown(value: object) -> str:
        if isinstance(value, tuple):
            return f"[{words.listed(list(map(shown, value)), 6)}]"
        return f"{value:.8g}" if isinstance(value, float) else repr(value)

    return " ".join(
        f"The argument `{one.name}` is {shown(one.a)} in {a.name} and {shown(one.b)} in {b.name}."
        for one in differing[:3]
    )


def of_writes(a: Graph, x: int, b: Graph, y: int, source: int = 0) -> str:
    """Where a source of each value was last written."""
    sides = (a, a.values[x].sources[source:]), (b, b.values[y].sources[source:])
    if not any(sources for _, sources in sides):
        return ""
    theirs, ours = (
        f"in {graph.name} by {name_of(made := graph.values[sources[0]])} at {place_of(made)}"
        if sources
        else f"in {graph.name} by no recorded op"
        for graph, sources in sides
    )
    return f"It was last written {theirs}, and {ours}."


def of_training(value: Value, one: Graph, other: Graph) -> str:
    """`value` is a gradient or an update that only `one` has."""
    if value.call.kind == GRADIENT:
        return f"{value.call.name} gets a gradient in {one.name}, and none in {other.name}."
    return f"Only {one.name} updates {value.call.name}."


def of_output(graph: Graph, pair: Pair) -> str:
    call = graph.values[pair.b].call
    what = _OUTPUTS[call.kind].format(call.name or "a leaf")
    return f"{what} differs by {words.error(pair.distance)}"
