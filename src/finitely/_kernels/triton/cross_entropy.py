"""cross_entropy and logsumexp, forward and backward, of whole rows or of one shard of them."""

import triton
import triton.language as tl

from finitely._kernels import backends
from finitely._kernels.backends import Array, Layout, Objective
from finitely._kernels.triton import pieces
from finitely._kernels.triton.numbers import add, exp_of, load, log1p, store, working_type
from finitely._kernels.triton.objective import (
    check_labels,
    kernel_objective,
    load_capped,
    mass_of,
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

_MAXIMUM, _REST, _MASS = map(tl.constexpr, (backends.MAXIMUM, backends.REST, backends.MASS))


def cross_entropy(
    logits: Array,
    objective: Objective,
    layout: Layout,
    loss: Array | None,
    logsumexp: Array,
    statistics: Array,
) -> None:
    if objective.has_labels:
        check_labels(objective, layout.rows)
    _launch(
        cross_entropy_kernel, logits, objective, layout, loss, logsumexp, statistics, shares=True
    )


def cross_entropy_backward(
    logits: Array,
    objective: Objective,
    layout: Layout,
    statistics: Array,
    loss_upstream: Array | None,
    logsumexp_upstream: Array | None,
    out: Array,
) -> None:
    arrays = statistics, loss_upstream, logsumexp_upstream, out
    _launch(cross_entropy_backward_kernel, logits, objective, layout, *arrays, shares=False)


def _launch(
    kernel: object,
    logits: Array,
    objective: Objective,
    layout: Layout,
    *arrays: Array | None,
    shares: bool,
) -> None:
    plain = not (objective.soft or objective.label_smoothing or objective.softcap)
    registers = (1 if plain else 2) * (2 if logits.itemsize == 8 else 1)
    packed = kernel_objective(objective, logits)
    launch_rows(
        kernel,
        layout,
        objective.real_classes(layout),
        registers,
        logits,
        packed,
        *arrays,
        shares=shares,
    )


@triton.jit
def _weighted_gap(mass, top, x):
    """mass · (top - x). A class without mass adds nothing, even at -Inf."""
    return tl.where((mass == 0.0) | (x == top), 0.0, mass * (top - x))


@triton.jit
def cross_entropy_kernel(
    extent,
    shared,
    logits,
    objective,
    loss,
    logsumexp,
    statistics,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ACROSS: tl.constexpr,
):
    DTYPE: tl.constexpr = working_type(logits.dtype)
    DENSE: tl.constexpr = objective.soft_target is not None or objective.spread is not None
    row, start, exists = own_rows(extent, ROWS, ACROSS)
    label, counted = own_labels(objective, row, exists)
    zero = tl.full([ROWS, 1], 0, DTYPE)

    # loss = Σ mass · (top - logit) + Σ mass · log1p(rest): no term is negative, so none cancels.
    state, masses, gaps = no_columns(zero), (zero, zero), (zero, zero)
    for block in range(extent.blocks):
        columns, offsets = block_of(extent, start, block, BLOCK)
        is_real = columns < extent.real
        inside = counted & is_real
        x, old_top = load_capped(objective, logits + offsets, inside)[0], state[0]
        state = absorb(state, x, None)
        if DENSE:
            mass = mass_of(objective, label, columns, offsets, is_real, inside, DTYPE)
            mass = tl.where(inside, mass, 0.0)
            own = tl.sum(_weighted_gap(mass, state[0], x), 1, keep_dims=True)
            gaps = add(gaps, own + _weighted_gap(masses[0], state[0], old_top))
            masses = add(masses, tl.sum(mass, 1, keep_dims=True))

    total_mass, gap = masses[0], gaps[0]
    if shared is not None:
        is_last = pieces.publish(extent, shared, partial(state) + (total_mass, gap))  # noqa: RUF005
        exists = tl.where(is_last, exists, False)  # the interpreter fails on `&` with a scalar
        tops, others = pieces.gathered(extent, shared, 0), pieces.gathered(extent, shared, 1)
        state = merged(tops, others, pieces.gathered(extent, shared, 2), None)
        if DENSE:
            each = pieces.gathered(extent, shared, 3)
            moved = pieces.gathered(extent, shared, 4) + _weighted_gap(each, state[0], tops)
            total_mass, gap = zero + tl.sum(each), tl.sum(moved)

    top, rest = maximum_and_rest(state)
    if objective.labels is not None and not DENSE:
        here = counted & (label >= 0) & (label < extent.real)
        offset = start + label * extent.inner
        total_mass = tl.where(
            here, mass_of(objective, label, label, offset, here, here, DTYPE), 0.0
        )
        gap = _weighted_gap(total_mass, top, load_capped(objective, logits + offset, here)[0])

    excess, plane = log1p(rest), tl.cast(extent.rows, tl.int64)
    if loss is not None:
        row_loss = nan_unless_finite(top, gap + total_mass * excess)
        tl.store(loss + row, tl.where(counted, row_loss, 0.0), exists)
    tl.store(logsumexp + row, tl.where(counted, top + excess, 0.0), exists)
    tl.store(statistics + plane * _MAXIMUM + row, tl.where(counted, top, 0.0), exists)
    tl.store(statistics + plane * _REST + row, tl.where(counted, rest, 0.0), exists)
    tl.store(statistics + plane * _MASS + row, total_mass, exists)


@triton.jit
def cross_entropy_backward_kernel(
    extent,
    logits,
    objective,
    statistics,
    loss_upstream,
    logsumexp_upstream,
    out,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ACROSS: tl.constexpr,
):
    DTYPE: tl.constexpr = working_type(logits.dtype)
    row, start, exists = own_rows(extent, ROWS, ACROSS)
    label, counted = own_labels(objective, row, exists)
    plane = tl.cast(extent.rows, tl.int64)
    top = tl.load(statistics + plane * _MAXIMUM + row, exists, other=0.0)
    rest = tl.load(statistics + plane * _REST + row, exists, other=0.0)
    scale = nan_unless_finite(top, 1.0 / (1.0 + rest))
    if loss_upstream is not None:
        total_mass = tl.load(statistics + plane * _MASS + row, exists, other=0.0)
        loss_scale = scale * load(loss_upstream + row, exists, 0.0)
    if logsumexp_upstream is not None:
        logsumexp_scale = scale * load(logsumexp_upstream + row, exists, 0.0)

    for block in range(extent.blocks):
        columns, offsets = block_of(extent, start, block, BLOCK)
        is_real = columns < extent.real
        inside = counted & is_real
        x, slope = load_capped(objective, logits + offsets, inside)
        term = exp_of(x - top, 1.0)
        gradient = tl.full([ROWS, BLOCK], 0, DTYPE)
        if loss_upstream is not None:
            # (p · Σ mass - mass) · (1 + rest). The large parts cancel first, and exactly.
            mass = mass_of(objective, label, columns, offsets, is_real, inside, DTYPE)
            gradient = tl.fma(mass, -rest, tl.fma(term, total_mass, -mass)) * loss_scale
        if logsumexp_upstream is not None:
            gradient += term * logsumexp_scale
        gradient = tl.where(inside, gradient * slope, 0.0)
        store(out + offsets, gradient, exists & (columns < extent.classes))
