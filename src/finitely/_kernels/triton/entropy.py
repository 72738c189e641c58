"""Each row's log-probability of its label, and its entropy: forward and backward."""

import triton
import triton.language as tl

from finitely._kernels.backends import Array, Layout, Objective
from finitely._kernels.triton import pieces
from finitely._kernels.triton.numbers import INF, add, exp_of, load, log1p, store, working_type
from finitely._kernels.triton.objective import (
    as_bits,
    check_labels,
    from_bits,
    kernel_objective,
    own_labels,
)
from finitely._kernels.triton.rows import (
    absorb,
    maximum_and_rest,
    merged,
    nan_unless_finite,
    no_columns,
    partial,
)
from finitely._kernels.triton.tiles import block_of, launch_rows, own_rows


def entropy(
    logits: Array, objective: Objective, layout: Layout, scale: float, *outputs: Array
) -> None:
    check_labels(objective, layout.rows, "log_prob_and_entropy")
    _launch(entropy_kernel, logits, objective, layout, scale, *outputs, shares=True)


def entropy_backward(
    logits: Array, objective: Objective, layout: Layout, scale: float, *arrays: Array | None
) -> None:
    _launch(entropy_backward_kernel, logits, objective, layout, scale, *arrays, shares=False)


def _launch(
    kernel: object,
    logits: Array,
    objective: Objective,
    layout: Layout,
    scale: float,
    *arrays: Array | None,
    shares: bool,
) -> None:
    arguments = logits, kernel_objective(objective, logits), as_bits(scale, logits), *arrays
    registers = 4 if logits.itemsize == 8 else 2
    launch_rows(kernel, layout, layout.classes, registers, *arguments, shares=shares)


@triton.jit
def _weighted_gap(x, top, scale):
    """exp(-gap) · gap, where gap = (top - x) · scale. It is 0 for a masked class."""
    gap = (top - x) * scale
    term = exp_of(gap, -1.0)
    return tl.where((term == 0.0) | (x == top), 0.0, term * gap)


@triton.jit
def _moved(gaps, state, top, scale):
    """Σ exp(-gap) · gap, when the gaps are taken from `top` and not from the state's maximum."""
    old_top, rest = maximum_and_rest(state)
    fall = tl.where(old_top == top, 1.0, exp_of((old_top - top) * scale, 1.0))
    return gaps * fall + (rest + 1.0) * _weighted_gap(old_top, top, scale)


@triton.jit
def entropy_kernel(
    extent,
    shared,
    logits,
    objective,
    scale_bits,
    log_prob,
    entropy,
    maxima,
    rests,
    mean_gaps,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ACROSS: tl.constexpr,
):
    DTYPE: tl.constexpr = working_type(logits.dtype)
    row, start, exists = own_rows(extent, ROWS, ACROSS)
    label, counted = own_labels(objective, row, exists)
    zero, scale = tl.full([ROWS, 1], 0, DTYPE), from_bits(scale_bits, DTYPE)

    state, gaps = no_columns(zero), (zero, zero)
    for block in range(extent.blocks):
        columns, offsets = block_of(extent, start, block, BLOCK)
        x, before = load(logits + offsets, counted & (columns < extent.classes), -INF), state
        state = absorb(state, x, scale)
        lost = tl.where(state[0] == before[0], gaps[1], 0.0)
        own = tl.sum(_weighted_gap(x, state[0], scale), 1, keep_dims=True)
        gaps = add((_moved(gaps[0], before, state[0], scale), lost), own)

    total = gaps[0]
    if shared is not None:
        is_last = pieces.publish(extent, shared, partial(state) + (total,))  # noqa: RUF005
        exists = tl.where(is_last, exists, False)
        tops, others, ties = (
            pieces.gathered(extent, shared, 0),
            pieces.gathered(extent, shared, 1),
            pieces.gathered(extent, shared, 2),
        )
        state, totals = merged(tops, others, ties, scale), pieces.gathered(extent, shared, 3)
        total = tl.sum(_moved(totals, (tops, (others, others), ties), state[0], scale))

    top, rest = maximum_and_rest(state)
    here = counted & (label >= 0) & (label < extent.classes)
    at_label = (load(logits + start + label * extent.inner, here, 0.0) - top) * scale
    excess, gap = nan_unless_finite(top, log1p(rest)), total / (1.0 + rest)
    results = at_label - excess, excess + gap, top, rest, gap
    outputs = log_prob, entropy, maxima, rests, mean_gaps
    for n in tl.static_range(len(outputs)):
        tl.store(outputs[n] + row, tl.where(counted, results[n], 0.0), exists)


@triton.jit
def entropy_backward_kernel(
    extent,
    logits,
    objective,
    scale_bits,
    maxima,
    rests,
    mean_gaps,
    log_prob_upstream,
    entropy_upstream,
    out,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ACROSS: tl.constexpr,
):
    DTYPE: tl.constexpr = working_type(logits.dtype)
    row, start, exists = own_rows(extent, ROWS, ACROSS)
    label, counted = own_labels(objective, row, exists)
    top, rest = load(maxima + row, exists, 0.0), load(rests + row, exists, 0.0)
    scale = from_bits(scale_bits, DTYPE)
    factor = nan_unless_finite(top, scale / (1.0 + rest))
    by_log_prob = factor * 0.0
    if log_prob_upstream is not None:
        by_log_prob = factor * load(log_prob_upstream + row, exists, 0.0)
    if entropy_upstream is not None:
        by_entropy = factor * load(entropy_upstream + row, exists, 0.0)
        gap = load(mean_gaps + row, exists, 0.0)

    for block in range(extent.blocks):
        columns, offsets = block_of(extent, start, block, BLOCK)
        inside = counted & (columns < extent.classes)
        shifted = (load(logits + offsets, inside, -INF) - top) * scale
        term = exp_of(shifted, 1.0)
        # For the label it is (1 - p) · (1 + rest), which keeps its digits when p is nearly 1.
        gradient = tl.where(columns == label, (1.0 - term) + rest, -term) * by_log_prob
        if entropy_upstream is not None:
            gradient -= tl.where(term == 0.0, 0.0, term * (shifted + gap)) * by_entropy
        store(out + offsets, tl.where(inside, gradient, 0.0), exists & (columns < extent.classes))
