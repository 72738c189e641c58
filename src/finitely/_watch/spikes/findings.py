"""Makes the finding of a spike: what jumped, and the samples and modules that make it up."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from finitely._guard.sites import site_of
from finitely._report import words
from finitely._report.finding import Finding, Fix, Harm, Origin
from finitely._watch.spikes.levels import Levels
from finitely._watch.spikes.ranges import Baseline
from finitely._watch.spikes.samples import Culprits

_LOOK_AT_DATA = Fix("Look at these samples and their labels. Clean or drop them if they are wrong.")
_LOOK_AT_BOTH = Fix(
    "Look at the batch. If it is sound, the last updates did this: lower the learning rate, or "
    "clip the gradients."
)


class RankPart(NamedTuple):
    """What one rank knows of a spike."""

    rank: int
    culprits: Culprits
    modules: dict[str, float]  # squared gradient norms
    usual_modules: dict[str, float]
    error: str  # that the replay raised


def spike_finding(
    op: str, step: int, levels: Levels, baseline: Baseline, parts: Sequence[RankPart]
) -> Finding:
    in_loss = baseline.loss_jumped(levels)
    part = parts[levels.position] if in_loss else max(parts, key=lambda one: one.culprits.weight)
    is_one_ranks = len(parts) > 1 and (in_loss or bool(part.culprits.samples))
    subject, value, known = (
        ("loss", levels.loss, baseline.loss)
        if in_loss
        else ("gradient norm", levels.norm, baseline.norm)
    )
    assert known is not None
    detail = f"{subject} {words.magnitude(value)}, usually {words.magnitude(known.usual)}"
    modules = _grown_modules(parts)
    place = site_of(sys._getframe(1)).place()
    origin = Origin(
        file=place.file,
        line=place.line,
        op=op,
        phase="forward" if in_loss else "backward",
        module=modules[0].name if modules else "",
        step=step,
        rank=part.rank if is_one_ranks or len(parts) == 1 else 0,
        source=place.source,
        nature="spiked",
        cause="loss-spike" if in_loss else "gradient-spike",
        reason=" ".join(_levels(levels, baseline)),
        operands=(_samples(part), *_modules(modules)),
        batch_samples=tuple(part.culprits.samples),
    )
    harm = Harm(
        "spike", f"Spike in step {step}: {detail}", op, place.file, place.line, step, detail
    )
    fix = _LOOK_AT_DATA if part.culprits.samples else _LOOK_AT_BOTH
    return Finding(origin, harm, fix=fix, ranks=[part.rank] if is_one_ranks else [])


def _levels(levels: Levels, baseline: Baseline) -> Iterator[str]:
    for subject, value, known in (
        ("loss", levels.loss, baseline.loss),
        ("gradient norm", levels.norm, baseline.norm),
    ):
        if known is not None:
            shown = words.magnitude(value) if math.isfinite(value) else "too large to compute"
            usual, limit = map(words.magnitude, known)
            yield f"The {subject} is {shown} (recent median {usual}, limit {limit})."


def _samples(part: RankPart) -> str:
    samples, size, subject, share, _ = part.culprits
    if part.error:
        return f"The samples are not known, since the replay raised {part.error}"
    if not size:
        return "The samples are not known: no hook saw an output with the batch on its first axis."
    if size == 1:
        return "The batch has one sample."
    if not samples:
        return f"None of the batch's {size} samples stands out."
    names = words.listed([str(n) for n in samples], 8)
    who = (
        f"Samples {names} of the batch make"
        if samples[1:]
        else f"Sample {names} of the batch makes"
    )
    return f"{who} up an estimated {share:.0%} of the {'jump' if subject == 'loss' else subject}."


class _Grown(NamedTuple):
    name: str
    share: float
    norm: float
    usual: float


def _grown_modules(parts: Sequence[RankPart]) -> list[_Grown]:
    """By their share in the growth of the squared norm. Empty unless the norm has doubled."""
    now: Counter[str] = Counter()
    usual: Counter[str] = Counter()
    for part in parts:
        now.update(part.modules)
        usual.update(part.usual_modules)
    if not now.total() > 4 * usual.total():
        return []
    # An overflowed norm still has to be ranked.
    excess = {name: min(more, 1e300) for name, more in (now - usual).most_common()}
    whole = sum(excess.values())
    return [
        _Grown(name, more / whole, math.sqrt(now[name]), math.sqrt(usual[name]))
        for n, (name, more) in enumerate(excess.items())
        if n == 0 or (n < 4 and more > whole / 20)
    ]


def _modules(modules: Sequence[_Grown]) -> Iterator[str]:
    if modules:
        described = (
            f"module {name} ({share:.0%}: {words.magnitude(norm)}, "
            f"usually {words.magnitude(usual)})"
            for name, share, norm, usual in modules
        )
        yield f"The gradient norm grew in {', '.join(described)}."
