"""Each row's log-probability of its label, and its entropy: forward and backward."""

from typing import Any

from finitely._kernels.backends import Array, Layout, Objective
from finitely._kernels.cpu import labelled
from finitely._kernels.cpu.control import when
from finitely._kernels.cpu.exponentials import exp, log1p
from finitely._kernels.cpu.labelled import KernelObjective, weighted, zero_if_ignored
from finitely._kernels.cpu.lanes import Lanes
from finitely._kernels.cpu.memory import Memory
from finitely._kernels.cpu.rows import maximum_and_rest, nan_unless_finite, top_probability
from finitely._kernels.cpu.tiles.launch import launch
from finitely._kernels.cpu.tiles.tile import Tile

_OUTPUTS, _SAVED = 5, 3


def entropy(
    logits: Array, objective: Objective, layout: Layout, scale: float, *outputs: Array
) -> None:
    flags = launch(_forward, layout, logits, scale, *outputs, *KernelObjective.of(objective))
    labelled.check(flags, objective, "log_prob_and_entropy")


def entropy_backward(
    logits: Array, objective: Objective, layout: Layout, scale: float, *arrays: Array | None
) -> None:
    launch(_backward, layout, logits, scale, *arrays, *KernelObjective.of(objective))


def _forward(tile: Tile, logits: Memory, scale: Lanes, *rest: Any) -> None:
    objective = KernelObjective(*rest[_OUTPUTS:])
    labels = labelled.look_up(tile, logits, objective, tile.geometry.start, tile.geometry.stop)

    def finish(counted: Lanes, logit: Lanes, top: Lanes, rest: Lanes, gaps: Lanes) -> list[Lanes]:
        excess, gap = nan_unless_finite(top, log1p(rest)), gaps * top_probability(top, rest)
        results = [(logit - top) * scale - excess, excess + gap, top, rest, gap]
        return [zero_if_ignored(counted, result) for result in results]

    with when(labels.any_counted):
        sums = maximum_and_rest(tile, logits, scale=scale)
    results = tile.compute(finish, labels.counted, labels.logit, *sums)
    for result, memory in zip(results, rest[:_OUTPUTS], strict=True):
        tile.save(result, tile.rows_of(memory))


def _backward(tile: Tile, logits: Memory, scale: Lanes, *rest: Any) -> None:
    of_log_prob, of_entropy, out, *fields = rest[_SAVED:]
    objective = KernelObjective(*fields)
    labels = labelled.look_up(tile, logits, objective, tile.start, tile.stop)
    top, others, gap = map(tile.rows_of, rest[:_SAVED])

    def scales(top: Lanes, rest: Lanes, *upstreams: Lanes | None) -> list[Lanes]:
        return [top_probability(top, rest) * scale * (0.0 if u is None else u) for u in upstreams]

    upstreams = (None if u is None else tile.rows_of(u) for u in (of_log_prob, of_entropy))
    per_row = top, others, gap, *tile.compute(scales, top, others, *upstreams)

    def gradient(x: Lanes, is_label: bool, *row: Lanes) -> Lanes:
        top, rest, gap, by_log_prob, by_entropy = row
        term = exp(shifted := (x - top) * scale)
        # For the label it is (1 - p) · (1 + rest), which keeps its digits when p is nearly 1.
        result = ((1.0 - term) + rest if is_label else -term) * by_log_prob
        return result if of_entropy is None else result - weighted(term, shifted + gap) * by_entropy

    with when(labels.any_counted):
        tile.map(
            out,
            lambda x, counted, *row: zero_if_ignored(counted, gradient(x, False, *row)),
            logits,
            labels.counted,
            *per_row,
        )
    [at_label] = tile.compute(lambda x, *row: [gradient(x, True, *row)], labels.logit, *per_row)
    labelled.finish_gradient(tile, objective, labels, at_label, out)
