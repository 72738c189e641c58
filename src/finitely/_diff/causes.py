"""What differs at a jump: weights, inputs, random numbers, arguments, a kernel or the code."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from finitely._diff import arguments, jumps, sentences, stretches
from finitely._diff.distances import Pair
from finitely._diff.graph import Graph
from finitely._diff.judge import Judge
from finitely._diff.jumps import Jump
from finitely._diff.pairing import NONE
from finitely._diff.sentences import name_of, place_of
from finitely._diff.stretches import Parting, Stretch
from finitely._diff.values import GRADIENT, INPUT, OUTSIDE, RANDOM, RECEIVED, STATE, UPDATE, WEIGHT
from finitely._report import words

_MAX_HOPS = 8

ADVICE = {
    "weights": "Load the same checkpoint in both runs, strictly, and look at the missing keys.",
    "weights-not-updated": "Look for a frozen or detached weight, or one that no optimizer has.",
    "inputs": "Give both runs the same data, in the same order.",
    "random-numbers": "Call `.eval()` in both runs or in neither, seed them alike, and draw in the "
    "same order. Each device and dtype has a stream of its own, so draw on the CPU in float32 "
    "and then convert.",
    "kernel": "Run this op alone on the same operands, with float64 on the CPU as the judge.",
    "rounding": "Keep this op and its operands in float32. `finitely run --precision` says more.",
    "state": "Save and load all of the optimizer's state along with the weights.",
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


def find(judge: Judge, jump: Jump, parting: Parting) -> Cause:
    rules: tuple[Callable[[Judge, Jump, Parting], Cause | None], ...]
    rules = _source, _layout_of_weight, _same_call, _missing_update, _draws, _arguments
    found = (rule(judge, jump, parting) for rule in rules)
    return next(filter(None, found), None) or _code(judge, parting)


def _source(judge: Judge, jump: Jump, parting: Parting) -> Cause | None:
    """The value that differs was not computed by a recorded op."""
    a, b, (x, y) = judge.a, judge.b, parting.ends
    theirs, ours = a.values[x], b.values[y]
    kinds = {theirs.call.kind, ours.call.kind}
    differing = arguments.differing(theirs.call, ours.call)
    options = sentences.of_arguments(a, b, differing)
    if OUTSIDE in kinds:
        return Cause("unrecorded", x, y, "It comes from ops that were not recorded.")
    if WEIGHT in kinds:
        is_drawn = jump.earlier and b.values[jump.earlier.pair.b].call.kind == RANDOM
        lead = f"The weights differ{', as the random numbers did' if is_drawn else ''}."
        return Cause("weights", x, y, f"{lead} {sentences.of_writes(a, x, b, y)}")
    if INPUT in kinds:
        return Cause("inputs", x, y, f"The inputs differ. {options}")
    if RECEIVED in kinds:
        return Cause("received", x, y, "What comes from the other ranks differs.")
    if kinds & {STATE, UPDATE} and differing:
        return Cause("arguments", x, y, options)
    is_same_step = kinds == {STATE} and theirs.call.op == ours.call.op and not jump.is_same_call
    if is_same_step and judge.pairs.in_b[a.operands(x)[0]] == b.operands(y)[0]:  # the gradients
        writes = sentences.of_writes(a, x, b, y, source=1)
        return Cause("state", x, y, f"The optimizer's state differs before the step. {writes}")
    return None


def _layout_of_weight(judge: Judge, jump: Jump, parting: Parting) -> Cause | None:
    a, b = judge.a, judge.b
    is_a_port = a.status.framework != b.status.framework
    for pair in filter(None, map(judge.measured.get, parting.b.agreed)):
        weight = b.values[pair.b]
        if weight.call.kind != WEIGHT or a.values[pair.a].shape != weight.shape:
            continue
        name, writes = weight.call.name, sentences.of_writes(a, pair.a, b, pair.b)
        if pair.rearranged is not None and not is_a_port:
            reason = f"The weights differ: {name} has the same values in another order. {writes}"
            return Cause("weights", *parting.ends, reason)
        is_square = len(weight.shape) == 2 and weight.shape[0] == weight.shape[1]
        is_matmul = {a.families[parting.ends[0]], b.families[parting.ends[1]]} == {"matmul"}
        if pair.rearranged is None and is_a_port and is_square and is_matmul:
            reason = f"{name} is square, and lies the same way round in both frameworks."
            return Cause("weights", *parting.ends, f"{reason} A guess: it was not transposed.")
    return None


def _same_call(judge: Judge, jump: Jump, parting: Parting) -> Cause | None:
    if not jump.is_same_call or parting.in_rows is not None:
        return None
    a, b, (x, y) = judge.a, judge.b, parting.ends
    has_other_types = a.values[x].dtype != b.values[y].dtype
    is_amplified = jumps.is_same_system(a, b) and jump.brought
    if is_amplified or (has_other_types and jump.pair.differs_in_kind):
        source = _where_rounded(judge, jump.pair)
        theirs, ours = a.values[source.a], b.values[source.b]
        reason = f"Rounding changes the result of {name_of(b.values[y])}."
        if theirs.dtype != ours.dtype:
            types = f"{theirs.dtype} in {a.name} and {ours.dtype} in {b.name}"
            reason = f"This is {types}, and {name_of(b.values[y])} amplifies its rounding."
            reason = f"This is {types}." if source.b == y else reason
        return Cause("rounding", source.a, source.b, reason)
    return Cause("kernel", x, y, "The op and its arguments are the same, so its kernels differ.")


def _where_rounded(judge: Judge, pair: Pair) -> Pair:
    """Follows the largest error back, for as long as most of it was there already."""
    found = pair
    for _ in range(_MAX_HOPS):
        operands = filter(None, map(judge.measured.get, judge.b.operands(found.b)))
        worst = max(operands, key=lambda one: one.distance, default=None)
        if worst is None or not worst.distance > (0 if found is pair else found.distance / 3):
            break
        found = worst
    else:
        return pair
    is_cast = judge.a.values[found.a].dtype != judge.b.values[found.b].dtype
    return found if is_cast and not pair.differs_in_kind else pair


def _missing_update(judge: Judge, jump: Jump, parting: Parting) -> Cause | None:
    """An optimizer updates a weight in one run alone."""
    a, b = judge.a, judge.b
    theirs, ours = (
        [n for n in stretch.members if graph.values[n].call.kind == UPDATE]
        for graph, stretch in ((a, parting.a), (b, parting.b))
    )
    if bool(theirs) == bool(ours) or (parting.b if theirs else parting.a).own:
        return None
    one, other, partners = (a, b, judge.pairs.in_b) if theirs else (b, a, judge.pairs.in_a)
    index = (theirs or ours)[0]
    name, step = one.values[index].call.name, one.values[index].step
    marks = [
        n
        for n, value in enumerate(one.values[:index])
        if (value.call.kind, value.call.name, value.step) == (GRADIENT, name, step)
    ]
    if marks and partners[marks[-1]] == NONE:
        index = marks[-1]
    reason = sentences.of_training(one.values[index], one, other)
    x, y = (index, parting.ends[1]) if theirs else (parting.ends[0], index)
    return Cause("weights-not-updated", x, y, reason, is_origin_in_a=bool(theirs))


def _draws(judge: Judge, jump: Jump, parting: Parting) -> Cause | None:
    a, b = judge.a, judge.b
    x, y = stretches.first_draw(a, parting.a), stretches.first_draw(b, parting.b)
    if x is not None and y is not None:
        if differing := arguments.differing(a.values[x].call, b.values[y].call):
            return Cause("arguments", x, y, sentences.of_arguments(a, b, differing))
        return Cause("random-numbers", x, y, "The random numbers differ.")
    if x is None and y is None:
        return None
    one, other = (b, a) if x is None else (a, b)
    reason = f"Here {one.name} draws random numbers, and {other.name} does not."
    x, y = parting.a.suspect if x is None else x, parting.b.suspect if y is None else y
    return Cause("random-numbers", x, y, reason, True, one is a)


def _arguments(judge: Judge, jump: Jump, parting: Parting) -> Cause | None:
    a, b = judge.a, judge.b
    if (calls := stretches.with_other_arguments(a, b, parting)) is None:
        return None
    differing = arguments.differing(a.values[calls[0]].call, b.values[calls[1]].call)
    return Cause("arguments", *calls, sentences.of_arguments(a, b, differing))


def _code(judge: Judge, parting: Parting) -> Cause:
    a, b = judge.a, judge.b
    theirs, ours = _ops(a, parting.a), _ops(b, parting.b)
    x, y = parting.a.suspect, parting.b.suspect
    if not (theirs or ours):
        return Cause("code", x, y, _of_operands(judge, parting))
    if theirs == ours:
        reason = f"Both run {ours}, but on other operands or shapes."
    elif theirs and ours:
        reason = f"The code differs: {a.name} runs {theirs}, and {b.name} runs {ours}."
    else:
        reason = f"The code differs: only {a.name if theirs else b.name} runs {theirs or ours}."
    # If it is not known which line of b is at fault, the one line of a says what b has got wrong.
    lines_a, lines_b = (
        len({graph.values[n].context.place for n in stretch.own})
        for graph, stretch in ((a, parting.a), (b, parting.b))
    )
    return Cause("code", x, y, reason, True, not lines_b or lines_a == 1 < lines_b)


def _ops(graph: Graph, stretch: Stretch) -> str:
    names = (words.familiar(graph.values[n].call.op) for n in stretch.own)
    return words.listed(list(dict.fromkeys(names)), 8)


def _of_operands(judge: Judge, parting: Parting) -> str:
    a, b, pairs = judge.a, judge.b, judge.pairs
    in_a, in_b = set(parting.a.agreed), set(parting.b.agreed)
    theirs = [n for n in in_a if pairs.in_b[n] not in in_b]
    ours = [n for n in in_b if pairs.in_a[n] not in in_a]
    if not (theirs and ours):
        return "The ops are the same, but their operands are in other shapes or another order."
    x, y = a.values[max(theirs)], b.values[max(ours)]
    return (
        f"The op is given other operands: in {a.name} one is from {name_of(x)} at {place_of(x)}, "
        f"and in {b.name} from {name_of(y)} at {place_of(y)}."
    )
