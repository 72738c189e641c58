"""Each row's log-probability of its label, and its entropy: forward and backward."""

from finitely._kernels.backends import Array, Layout, Objective
from finitely._kernels.labels import check_labels
from finitely._kernels.namespace import namespace_of
from finitely._kernels.portable.chunks import Rows, cut
from finitely._kernels.portable.rows import (
    maximum_and_rest,
    nan_unless_finite,
    top_probability,
    weighted,
)


def entropy(
    logits: Array, objective: Objective, layout: Layout, scale: float, *outputs: Array
) -> None:
    xp = namespace_of(logits)
    check_labels(xp, objective, "log_prob_and_entropy")
    for rows in cut(xp, layout, layout.classes):
        is_ignored = rows.per_row(objective.target) == objective.ignore_index
        for out, result in zip(outputs, _results(rows, logits, objective, scale), strict=True):
            xp.write(rows.per_row(out), xp.where(is_ignored, 0.0, result))


def _results(rows: Rows, logits: Array, objective: Objective, scale: float) -> list[Array]:
    xp = rows.xp

    def terms(columns: slice, shifted: Array) -> list[Array]:
        at_label = xp.where(_is_label(rows, objective, columns), shifted, 0.0)
        return [at_label, weighted(xp, xp.exp(shifted), -shifted)]

    top, rest, at_label, gaps = maximum_and_rest(
        rows, lambda columns: rows.read(logits, columns), terms, scale
    )
    excess, gap = nan_unless_finite(xp, top, xp.log1p(rest)), gaps * top_probability(xp, top, rest)
    return [at_label - excess, excess + gap, top, rest, gap]


def entropy_backward(
    logits: Array, objective: Objective, layout: Layout, scale: float, *arrays: Array
) -> None:
    xp, (*saved, of_log_prob, of_entropy, out) = namespace_of(logits), arrays
    for rows in cut(xp, layout, layout.classes):
        top, rest, gap = map(rows.per_row, saved)
        is_ignored = rows.per_row(objective.target) == objective.ignore_index
        factor = top_probability(xp, top, rest) * scale
        by_log_prob = factor * (0 if of_log_prob is None else rows.per_row(of_log_prob))
        for columns in rows.columns:
            term = xp.exp(shifted := (rows.read(logits, columns) - top) * scale)
            # For the label it is (1 - p) · (1 + rest), which keeps its digits when p is nearly 1.
            gradient = xp.where(_is_label(rows, objective, columns), (1.0 - term) + rest, -term)
            gradient = gradient * by_log_prob
            if of_entropy is not None:
                by_entropy = factor * rows.per_row(of_entropy)
                gradient = gradient - weighted(xp, term, shifted + gap) * by_entropy
            rows.write(out, columns, xp.where(is_ignored, 0.0, gradient))


def _is_label(rows: Rows, objective: Objective, columns: slice) -> Array:
    classes = rows.xp.arange(columns.start, columns.stop, objective.target)
    return rows.per_row(objective.target) == classes.reshape([1, -1, 1])
