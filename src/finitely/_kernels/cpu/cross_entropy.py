"""cross_entropy and logsumexp, forward and backward, of whole rows or of one shard of them."""

from typing import Any

from finitely._kernels.backends import MASS, MAXIMUM, REST, Array, Layout, Objective
from finitely._kernels.cpu import labelled
from finitely._kernels.cpu.control import when
from finitely._kernels.cpu.exponentials import exp, log1p, soft_cap
from finitely._kernels.cpu.labelled import KernelObjective, weighted, zero_if_ignored
from finitely._kernels.cpu.lanes import Lanes
from finitely._kernels.cpu.memory import Memory
from finitely._kernels.cpu.rows import maximum_and_rest, nan_unless_finite, top_probability
from finitely._kernels.cpu.tiles.launch import launch
from finitely._kernels.cpu.tiles.tile import Tile


def cross_entropy(
    logits: Array,
    objective: Objective,
    layout: Layout,
    loss: Array | None,
    logsumexp: Array,
    statistics: Array,
) -> None:
    arguments = logits, loss, logsumexp, statistics, *KernelObjective.of(objective)
    real = range(objective.real_classes(layout))
    labelled.check(launch(_forward, layout, *arguments, window=real), objective, "cross_entropy")


def cross_entropy_backward(
    logits: Array,
    objective: Objective,
    layout: Layout,
    statistics: Array,
    loss_upstream: Array | None,
    logsumexp_upstream: Array | None,
    out: Array,
) -> None:
    real = range(objective.real_classes(layout))
    arguments = (
        logits,
        statistics,
        loss_upstream,
        logsumexp_upstream,
        out,
        *KernelObjective.of(objective),
    )
    launch(_backward, layout, *arguments, window=real)
    if real.stop < layout.classes:
        launch(labelled.clear, layout, out, window=range(real.stop, layout.classes))


def _forward(
    tile: Tile, logits: Memory, loss: Memory | None, lse: Memory, statistics: Memory, *fields: Any
) -> None:
    objective = KernelObjective(*fields)
    labels = labelled.look_up(tile, logits, objective, tile.geometry.start, tile.geometry.stop)

    def dense_terms(shifted: Lanes, share: Lanes | None, weight: Lanes | None) -> list[Lanes]:
        mass = objective.dense_mass(shifted, share, weight)
        return [mass, weighted(mass, -shifted)]

    # loss = Σ mass · (top - logit) + Σ mass · log1p(rest): no term is negative, so none cancels.
    def finish(
        counted: Lanes | None,
        logit: Lanes | None,
        weight: Lanes | None,
        top: Lanes,
        rest: Lanes,
        mass: Lanes = tile.zero,
        gaps: Lanes = tile.zero,
    ) -> list[Lanes]:
        if logit is not None and weight is not None:
            mass += weight * objective.keep
            gaps += weighted(weight * objective.keep, top - soft_cap(logit, objective.softcap)[0])
        excess = log1p(rest)
        results = [nan_unless_finite(top, mass.fma(excess, gaps)), top + excess, top, rest, mass]
        return [zero_if_ignored(counted, result) for result in results]

    dense = () if objective.spread is None else (2, dense_terms, *objective.operands)
    with when(labels.any_counted):
        sums = maximum_and_rest(tile, logits, objective.softcap, *dense)
    results = tile.compute(finish, labels.counted, labels.logit, labels.weight, *sums)
    outputs = (loss, 0), (lse, 0), (statistics, MAXIMUM), (statistics, REST), (statistics, MASS)
    for result, (memory, plane) in zip(results, outputs, strict=True):
        if memory is not None:
            tile.save(result, tile.rows_of(memory, plane))


def _backward(
    tile: Tile,
    logits: Memory,
    statistics: Memory,
    loss_upstream: Memory | None,
    lse_upstream: Memory | None,
    out: Memory,
    *fields: Any,
) -> None:
    objective = KernelObjective(*fields)
    labels = labelled.look_up(tile, logits, objective, tile.start, tile.stop)
    top, rest, total_mass = (tile.rows_of(statistics, plane) for plane in (MAXIMUM, REST, MASS))

    def scales(top: Lanes, rest: Lanes, *upstreams: Lanes | None) -> list[Lanes]:
        return [top_probability(top, rest) * (0.0 if u is None else u) for u in upstreams]

    upstreams = (None if u is None else tile.rows_of(u) for u in (loss_upstream, lse_upstream))
    per_row = top, rest, total_mass, *tile.compute(scales, top, rest, *upstreams)

    def gradient(x: Lanes, mass: Lanes | None, *row: Lanes) -> Lanes:
        top, rest, total_mass, loss_scale, lse_scale = row
        capped, slope = soft_cap(x, objective.softcap)
        term = exp(capped - top)
        if mass is None:
            result = term * total_mass.fma(loss_scale, lse_scale)
        else:
            # (p · Σ mass - mass) · (1 + rest). The large parts cancel first, and exactly.
            difference = mass.fma(-rest, term.fma(total_mass, -mass))
            result = difference.fma(loss_scale, term * lse_scale)
        return result if slope is None else result * slope

    def of_any_class(x: Lanes, counted: Any, share: Any, weight: Any, *row: Lanes) -> Lanes:
        mass = None if objective.spread is None else objective.dense_mass(x, share, weight)
        return zero_if_ignored(counted, gradient(x, mass, *row))

    def of_label(x: Lanes, weight: Lanes, *row: Lanes) -> list[Lanes]:
        share = objective.keep if objective.spread is None else objective.keep + objective.spread
        return [gradient(x, weight * share, *row)]

    with when(labels.any_counted):
        tile.map(out, of_any_class, logits, labels.counted, *objective.operands, *per_row)
    if isinstance(labels.any_counted, Lanes):
        [at_label] = tile.compute(of_label, labels.logit, labels.weight, *per_row)
        labelled.finish_gradient(tile, objective, labels, at_label, out)
