"""Makes a finding of a jump: what differs, at which lines, and what to try."""

from __future__ import annotations

from typing import NamedTuple

from finitely._diff import arguments, sentences, stretches
from finitely._diff.graph import Graph
from finitely._diff.judge import Judge, Jump
from finitely._diff.sentences import name_of, place_of
from finitely._diff.stretches import Parting, Stretch
from finitely._diff.values import (
    INPUT,
    OP,
    OUTSIDE,
    RANDOM,
    RECEIVED,
    STATE,
    UPDATE,
    WEIGHT,
    Value,
)
from finitely._report import words
from finitely._report.finding import Finding, Fix, Harm, Link, Origin, Side

_MAX_LINES = 4  # of each run

_ADVICE = {
    "weights": "Load the same checkpoint in both runs, strictly, and look at the missing keys.",
    "inputs": "Give both runs the same data, in the same order.",
    "random-numbers": "Seed both runs alike, and draw the same numbers in the same order. Devices "
    "and dtypes have streams of their own, so draw on the CPU in float32 and then convert.",
    "arguments": "Give both calls the same arguments.",
    "kernel": "Compare this op alone on the same operands, with float64 on the CPU as the judge.",
    "rounding": "Keep this op and its operands in float32. `finitely run --precision` says more.",
    "state": "Save and load the optimizer's state along with the weights.",
    "received": "Look at what the other ranks send, and at how it is reduced.",
    "unrecorded": "Record more of both runs.",
}


class Cause(NamedTuple):
    name: str
    a: int  # the values to show
    b: int
    reason: str
    shows_stretches: bool = False
    is_origin_in_a: bool = False


def explain(judge: Judge, jump: Jump) -> Finding:
    a, b, output = judge.a, judge.b, jump.output
    if jump.earlier and _is_computed(judge, jump.earlier):
        jump = jump.earlier
    parting = stretches.of_jump(judge, jump)
    cause = _cause(judge, jump, parting)
    graph, index = (a, cause.a) if cause.is_origin_in_a else (b, cause.b)
    value = graph.values[index]
    context, place = value.context, value.context.place
    measured = sentences.of_jump(judge, jump, parting)
    origin = Origin(
        place.file,
        place.line,
        context.forward_op or value.call.op,
        "input" if value.call.kind == INPUT else context.phase,
        context.module,
        value.step,
        graph.status.rank,
        place.source,
        context.model,
        context.inner,
        nature="differs",
        values=value.dtype,
        cause=cause.name,
        reason=" ".join(filter(None, (cause.reason, measured))),
        stack=context.stack,
    )
    counts_steps = a.status.counts_steps or b.status.counts_steps
    summary = sentences.headline(jump.agreed, value, counts_steps)
    chain = [
        *(_link("agreed", b.values[n], "") for n in _last_agreement(judge, parting)),
        _link("parted", b.values[jump.pair.b], f"{words.error(jump.pair.distance)} apart"),
    ]
    if output is not None:
        chain.append(_link("output", b.values[output.b], sentences.of_output(b, output)))
    end = chain[-1]
    error = (output or jump.pair).distance
    harm = Harm("diff", summary, end.op, end.file, end.line, end.step, end.detail, error=error)
    return Finding(
        origin,
        harm,
        chain,
        fix=Fix(_ADVICE[cause.name]) if cause.name in _ADVICE else None,
        remarks=[] if output else ["What follows from it has no pair, so it was not compared."],
        counts_steps=counts_steps,
        sides=[
            *_sides(a, parting.a.own if cause.shows_stretches else [], cause.a),
            *_sides(b, parting.b.own if cause.shows_stretches else [], cause.b),
        ],
    )


def _is_computed(judge: Judge, jump: Jump) -> bool:
    """As by merging an adapter. A weight that was only drawn or loaded is blamed where it is used."""
    sides = judge.a.values[jump.pair.a], judge.b.values[jump.pair.b]
    return all(value.call.kind == OP and value.sources for value in sides)


def _cause(judge: Judge, jump: Jump, parting: Parting) -> Cause:
    a, b = judge.a, judge.b
    x, y = parting.a.members[-1], parting.b.members[-1]
    theirs, ours = a.values[x], b.values[y]
    kinds, differing = (
        {theirs.call.kind, ours.call.kind},
        arguments.differing(theirs.call, ours.call),
    )
    if OUTSIDE in kinds:
        return Cause(
            "unrecorded",
            x,
            y,
            "This operand differs already, and was made by ops that were not recorded.",
        )
    if WEIGHT in kinds:
        return Cause("weights", x, y, sentences.of_weights(a, x, b, y, jump))
    if INPUT in kinds:
        samples = sentences.of_arguments(a, b, differing)
        return Cause("inputs", x, y, f"The inputs differ. {samples}".strip())
    if RECEIVED in kinds:
        return Cause("received", x, y, "What comes from the other ranks differs.")
    if kinds & {STATE, UPDATE} and differing:
        return Cause("arguments", x, y, sentences.of_arguments(a, b, differing))
    if STATE in kinds and len(theirs.sources) != len(ours.sources):
        fresh = min((len(theirs.sources), a.name), (len(ours.sources), b.name))[1]
        return Cause("state", x, y, f"In {fresh}, the optimizer starts {ours.call.name} anew.")
    if kinds == {RANDOM} and a.families[x] == b.families[y] and not differing:
        return Cause("random-numbers", x, y, "The random numbers differ.")
    if jump.is_same_call and parting.in_rows is None:
        return _of_same_call(judge, jump, parting)
    for own in parting.b.agreed:
        if (weights := _rearranged(judge, own)) and a.status.framework == b.status.framework:
            return weights._replace(a=x, b=y)
    return _of_stretches(judge, parting)


def _of_same_call(judge: Judge, jump: Jump, parting: Parting) -> Cause:
    a, b, (x, y) = judge.a, judge.b, jump.pair[:2]
    for own in parting.b.agreed:
        if weights := _rearranged(judge, own):
            return weights._replace(a=x, b=y)
    dtypes = [
        {g.values[n].dtype for n in (index, *g.values[index].sources)}
        for g, index in ((a, x), (b, y))
    ]
    if (
        (judge.is_same_system
        and jump.brought)
        or (dtypes[0] != dtypes[1] and jump.pair.differs_in_kind)
    ):
        return Cause("rounding", x, y, "The op is the same, and here rounding changes its result.")
    return Cause("kernel", x, y, "The op and its arguments are the same, so its kernels differ.")


def _rearranged(judge: Judge, own: int) -> Cause | None:
    pair = judge.measured.get(own)
    if pair is None or pair.rearranged is None or judge.b.values[own].call.kind != WEIGHT:
        return None
    if judge.a.values[pair.a].shape != judge.b.values[own].shape:
        return None
    name = judge.b.values[own].call.name
    written = sentences.of_writes(judge.a, pair.a, judge.b, own)
    reason = f"The weights differ: {name} has the same values in another order. {written}"
    return Cause("weights", pair.a, own, reason.strip())


def _of_stretches(judge: Judge, parting: Parting) -> Cause:
    a, b = judge.a, judge.b
    x, y = stretches.suspect(a, parting.a), stretches.suspect(b, parting.b)
    draws = [g.values[n].call.kind == RANDOM for g, n in ((a, x), (b, y))]
    if draws[0] != draws[1]:
        one, other = (a, b) if draws[0] else (b, a)
        reason = f"Here {one.name} draws random numbers, and {other.name} does not."
        return Cause("code", x, y, reason, True, draws[0])
    if calls := stretches.with_other_arguments(a, b, parting):
        differing = arguments.differing(a.values[calls[0]].call, b.values[calls[1]].call)
        return Cause("arguments", *calls, sentences.of_arguments(a, b, differing))
    if all(draws):
        return Cause("random-numbers", x, y, "The random numbers differ.")
    if not (parting.a.own or parting.b.own):
        return Cause("code", x, y, _of_operands(judge, parting))
    lines = [
        {g.values[n].context.place for n in stretch.own}
        for g, stretch in ((a, parting.a), (b, parting.b))
    ]
    # If it is not known which line of b is at fault, the one line of a says what b has got wrong.
    is_origin_in_a = (len(lines[0]) == 1 and len(lines[1]) != 1) or not lines[1]
    reason = f"The code differs: {_runs(a, parting.a)}, and {_runs(b, parting.b)}."
    return Cause("code", x, y, reason, True, is_origin_in_a)


def _runs(graph: Graph, stretch: Stretch) -> str:
    ops = list(dict.fromkeys(words.familiar(graph.values[n].call.op) for n in stretch.own))
    return f"{graph.name} runs {words.listed(ops, 8)}" if ops else f"{graph.name} does not"


def _of_operands(judge: Judge, parting: Parting) -> str:
    a, b, pairs = judge.a, judge.b, judge.pairs
    theirs = [n for n in parting.a.agreed if pairs.in_b[n] not in parting.b.agreed]
    ours = [n for n in parting.b.agreed if pairs.in_a[n] not in parting.a.agreed]
    if theirs and ours:
        x, y = a.values[max(theirs)], b.values[max(ours)]
        return (
            f"The op is given other operands: in {a.name} one is from {name_of(x)} at "
            f"{place_of(x)}, and in {b.name} from {name_of(y)} at {place_of(y)}."
        )
    return "The ops are the same, but their operands are in other shapes or another order."


def _last_agreement(judge: Judge, parting: Parting) -> list[int]:
    values = judge.b.values
    made = [n for n in parting.b.agreed if values[n].call.kind != WEIGHT]
    return [max(made)] if made else []


def _link(event: str, value: Value, detail: str) -> Link:
    context = value.context
    return Link(
        event,
        name_of(value),
        context.place.file,
        context.place.line,
        value.step,
        detail,
        context.inner,
    )


def _sides(graph: Graph, own: list[int], blamed: int) -> list[Side]:
    """One for each line, and always that of `blamed`."""
    found: dict[object, int] = {}
    for index in (blamed, *reversed(own)):
        context = graph.values[index].context
        if len(found) < _MAX_LINES:
            found.setdefault((context.place, context.inner), index)
    values = (graph.values[index] for index in sorted(found.values()))
    return [Side(graph.name, name_of(v), v.context.place, v.context.inner) for v in values]
