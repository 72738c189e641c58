"""What there is to say of two runs that have no finding."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from finitely._diff import arguments, jumps, sentences
from finitely._diff.distances import Pair
from finitely._diff.graph import FEW, is_float
from finitely._diff.judge import FAR, Judge
from finitely._diff.sentences import name_of, place_of
from finitely._diff.values import GRADIENT, UPDATE
from finitely._report import words
from finitely._report.text.layout import table

_MAX_NOTES = 3  # of one kind
_COARSE = 0.01
_UNSHOWN = "No output shows more than rounding from that."


def has_same_bits(judge: Judge, pair: Pair) -> bool:
    return pair.is_identical and judge.a.values[pair.a].dtype == judge.b.values[pair.b].dtype


def largest_error(judge: Judge) -> tuple[float, str] | None:
    """Of an output, and where that is.

    A step's gradients count as one vector, and so do its weights, since one alone may be about 0.
    """
    b, found = judge.b, []
    vectors: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for pair in judge.outputs:
        value = b.values[pair.b]
        if value.call.name:
            what = "the gradients" if value.call.kind == GRADIENT else "the weights"
            when = f" of step {value.step}" * b.status.counts_steps
            vectors[what + when].append((pair.distance * b.norms[pair.b], b.norms[pair.b]))
        else:
            found.append((pair.distance, f"at {place_of(value)}"))
    for name, parts in vectors.items():
        gap, whole = (math.hypot(*column) for column in zip(*parts, strict=True))
        found.append((gap / whole if 0 < whole < math.inf else 0.0, f"in {name}"))
    return max(found, default=None)


def summary(judge: Judge, verdict: str, count: int) -> Iterator[str]:
    if verdict == "identical":
        yield f"The runs are identical: {words.counted(count, 'result')}, all with the same bits."
        return
    lead = "The runs are the same up to rounding"
    if verdict == "incomplete":
        lead = "The comparison is incomplete. What was compared agrees"
    error, place = largest_error(judge) or (None, "")
    if error:
        yield f"{lead}: outputs differ by at most {words.error(error)}, {place}."
    else:
        yield f"{lead}." if error is None else f"{lead}: the paired outputs are equal."
    # Not a pair that was a mistake, nor one that has equal values in another type or order.
    real = {*judge.brought, *(jump.pair.b for jump in judge.jumps if jump.is_real)}
    pairs = (pair for pair in judge.measured.values() if pair.b in real)
    if first := next((pair for pair in pairs if pair.distance and pair.rearranged is None), None):
        yield from _first_bit(judge, first)


def _first_bit(judge: Judge, pair: Pair) -> Iterator[str]:
    a, b = judge.a, judge.b
    theirs, ours = a.values[pair.a], b.values[pair.b]
    yield f"The first different bit is {sentences.where(ours, b.status.counts_steps)}"
    places = filter(None, (ours.context.place, ours.context.inner))
    yield from table([(words.where(place.file, place.line), place.source) for place in places])
    size = f"Its result differs by {words.error(pair.distance)}"
    if theirs.dtype != ours.dtype:
        yield f"{size}, and is {theirs.dtype} in {a.name} and {ours.dtype} in {b.name}."
    elif judge.brought.get(pair.b) == 0 and jumps.is_same_call(judge.pairs, pair):
        cause = "it is not deterministic, or depends on strides, threads or the CPU"
        cause = cause if jumps.is_same_system(a, b) else "its kernels round differently"
        yield f"{size}. The op, its arguments and its operands are the same, so {cause}."
    else:
        yield f"{size}."


def notes(judge: Judge) -> Iterator[str]:
    if judge.flips:
        count = words.counted(len(judge.flips), "discrete result")
        yield (
            f"A choice flips on a near tie, which is rounding: first in "
            f"{_at(judge, judge.flips[0])}, and in {count} in all."
        )
    yield from islice(of_shapes(judge), _MAX_NOTES)
    yield from _of_growth(judge)
    yield from _of_drift(judge)
    yield from islice(_of_arguments(judge), _MAX_NOTES)
    is_all_seen = not any(judge.dead_ends())
    faded = {_at(judge, j.pair): j.pair for j in judge.jumps if j.is_real and is_all_seen}
    large = ((at, p) for at, p in faded.items() if judge.b.sizes[p.b] >= FEW)
    for place, pair in islice(large, _MAX_NOTES):
        yield f"The results of {place} differ by {words.error(pair.distance)}. {_UNSHOWN}"


def of_shapes(judge: Judge) -> Iterator[str]:
    a, b = judge.a, judge.b
    for pair in judge.outputs:
        theirs, ours = (
            [length for length in value.shape if length != 1]
            for value in (a.values[pair.a], b.values[pair.b])
        )
        if theirs != ours and not (value := b.values[pair.b]).call.name:
            shapes = (
                f"{list(a.values[pair.a].shape)} in {a.name} and {list(value.shape)} in {b.name}"
            )
            yield f"The output at {place_of(value)} has the shape {shapes}."


def _of_growth(judge: Judge) -> Iterator[str]:
    """Only in forward ops. A gradient may be nothing but rounding, as a bias's before a norm is."""
    b = judge.b
    pairs = [
        pair
        for own in judge.brought
        if (pair := judge.measured[own]).distance > _COARSE and b.sizes[own] >= FEW
        if b.is_result(own) and is_float(b.values[own]) and b.values[own].context.phase == "forward"
    ]
    if len(pairs) > len(judge.brought) / 50:
        usual = sorted(pair.distance for pair in pairs)[len(pairs) // 2]
        yield (
            f"Rounding takes many results {words.error(usual)} apart, so a real difference of a "
            "few times that would not show. Runs in float32 can be compared far more finely."
        )
    if far := [pair for pair in pairs if pair.distance > FAR]:
        yield (
            f"Rounding has taken {words.counted(len(far), 'result')} more than {FAR:.0%} apart, "
            f"first in {_at(judge, far[0])}. A real difference there would not show."
        )
    gains = ((p.distance / judge.brought[p.b], p) for p in pairs if judge.brought[p.b])
    gain, worst = max(gains, key=lambda one: one[0], default=(0.0, None))
    if worst and gain > 3 and (largest_error(judge) or (0,))[0] > 0.05:
        yield f"Rounding is amplified most, {gain:,.0f} times, in {_at(judge, worst)}."


def _of_drift(judge: Judge) -> Iterator[str]:
    values = judge.b.values
    updates = [pair for pair in judge.outputs if values[pair.b].call.kind == UPDATE]
    if updates and (last := values[updates[-1].b].step) >= values[updates[0].b].step + 4:
        drift = max(pair.distance for pair in updates if values[pair.b].step == last)
        if drift > 1e-4:
            yield (
                f"The weights drift apart, by up to {words.error(drift)} in step {last}. "
                "No step makes a jump, so that is rounding."
            )


def _of_arguments(judge: Judge) -> Iterator[str]:
    a, b, seen = judge.a, judge.b, set()
    for pair in judge.measured.values():
        theirs, ours = a.values[pair.a], b.values[pair.b]
        if pair.is_identical or theirs.call.op != ours.call.op or pair.b not in judge.brought:
            continue
        differing = arguments.differing(theirs.call, ours.call, 0.01)
        differing = [one for one in differing if isinstance(one.b, float | str)]
        if differing and place_of(theirs) == place_of(ours) and place_of(ours) not in seen:
            seen.add(place_of(ours))
            yield f"In {_at(judge, pair)}: {sentences.of_arguments(a, b, differing)} {_UNSHOWN}"


def _at(judge: Judge, pair: Pair) -> str:
    value = judge.b.values[pair.b]
    return f"{name_of(value)} at {place_of(value)}"
