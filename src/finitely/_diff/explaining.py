"""Makes a finding of a jump."""

from __future__ import annotations

from finitely._diff import causes, sentences, stretches
from finitely._diff.frozen import Frozen
from finitely._diff.graph import Graph, is_float
from finitely._diff.judge import Judge
from finitely._diff.jumps import Jump
from finitely._diff.sentences import name_of
from finitely._diff.stretches import Parting
from finitely._diff.values import INPUT, OP, WEIGHT, Value
from finitely._report import words
from finitely._report.finding import Finding, Fix, Harm, Link, Origin, Side

_MAX_LINES = 4  # of each run
_UNPAIRED = "It goes into outputs that have no pair, so they were not compared."
_DROWNED = "It goes into the outputs, where rounding hides how much it matters."


def explain(judge: Judge, jump: Jump) -> Finding:
    a, b, output, is_drowned = judge.a, judge.b, jump.output, jump.is_drowned
    if (
        jump.earlier
        and b.values[jump.pair.b].call.kind == WEIGHT
        and _is_computed(judge, jump.earlier)
    ):
        jump = jump.earlier
    parting = stretches.of_jump(judge, jump)
    cause = causes.find(judge, jump, parting)
    graph, index = (a, cause.a) if cause.is_origin_in_a else (b, cause.b)
    value = graph.values[index]
    measured = sentences.of_jump(judge, jump, parting)
    origin = _origin(graph, value, cause.name, f"{cause.reason.strip()} {measured}")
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
        fix=Fix(causes.ADVICE[cause.name]) if cause.name in causes.ADVICE else None,
        remarks=[] if output else [_DROWNED if is_drowned else _UNPAIRED],
        counts_steps=counts_steps,
        sides=[
            *_sides(a, parting.a.own if cause.shows_stretches else [], cause.a),
            *_sides(b, parting.b.own if cause.shows_stretches else [], cause.b),
        ],
    )


def explain_frozen(judge: Judge, frozen: Frozen) -> Finding:
    a, b, weight, cause = judge.a, judge.b, frozen.weight, "weights-not-updated"
    one, other = (a, b) if frozen.is_trained_in_a else (b, a)
    value, counts_steps = one.values[frozen.output], one.status.counts_steps
    origin = _origin(one, value, cause, sentences.of_training(value, one, other))
    in_order = (p.a if one is a else p.b for p in judge.measured.values() if b.is_result(p.b))
    summary = sentences.headline(sum(n < frozen.output for n in in_order), value, counts_steps)
    end = _link("parted", value, f"only in {one.name}")
    ends = (frozen.output, weight.b) if one is a else (weight.a, frozen.output)
    return Finding(
        origin,
        Harm("diff", summary, end.op, end.file, end.line, end.step, end.detail),
        [_link("agreed", b.values[weight.b], ""), end],
        fix=Fix(causes.ADVICE[cause]),
        counts_steps=counts_steps,
        sides=[*_sides(a, [], ends[0]), *_sides(b, [], ends[1])],
    )


def _origin(graph: Graph, value: Value, cause: str, reason: str) -> Origin:
    context, place = value.context, value.context.place
    return Origin(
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
        cause=cause,
        reason=reason,
        stack=context.stack,
    )


def _is_computed(judge: Judge, jump: Jump) -> bool:
    """As by merging an adapter. A weight that was drawn or loaded is blamed where it is used."""
    sides = judge.a.values[jump.pair.a], judge.b.values[jump.pair.b]
    return all(value.call.kind == OP and value.sources for value in sides)


def _last_agreement(judge: Judge, parting: Parting) -> list[int]:
    values = judge.b.values
    made = [n for n in parting.b.agreed if values[n].call.kind != WEIGHT]
    return [max(made, key=lambda n: (is_float(values[n]), n))] if made else []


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
