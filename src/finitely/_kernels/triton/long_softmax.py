"""softmax and log_softmax of a long row that is read only once, forward and backward.

Each of the row's programs holds its piece in registers, while it waits for the sums of the others.
One that waits in vain works those sums out itself, in the same way. So no order of scheduling can
make it hang, or change its result.
"""

import triton
import triton.language as tl

from finitely._kernels.triton import pieces
from finitely._kernels.triton.numbers import INF, exp_of, load, log1p, store
from finitely._kernels.triton.rows import (
    absorb,
    maximum_and_rest,
    merged,
    nan_unless_finite,
    no_columns,
    partial,
    relative,
)


@triton.jit
def _place(array, extent, piece, BLOCK: tl.constexpr):
    """Pointers to a piece of this program's row, and which of them exist."""
    row, first = tl.program_id(0).to(tl.int64) // extent.pieces, piece * BLOCK
    lanes = tl.arange(0, BLOCK)[None, :]
    return array + (row * extent.classes + first) + lanes, lanes < extent.classes - first


@triton.jit
def _load(array, extent, piece, ABSENT: tl.constexpr, BLOCK: tl.constexpr):
    pointers, inside = _place(array, extent, piece, BLOCK)
    return load(pointers, inside, ABSENT)


@triton.jit
def _store(out, extent, piece, values, BLOCK: tl.constexpr):
    pointers, inside = _place(out, extent, piece, BLOCK)
    store(pointers, values, inside)


@triton.jit
def _fields(x, terms, OF_LOGITS: tl.constexpr, LOG: tl.constexpr):
    """A piece's state if `x` are logits, and its part of the backward pass's total."""
    zero = tl.full([1, 1], 0, x.dtype)
    state, total = no_columns(zero), zero
    if OF_LOGITS:
        state = absorb(state, x, None)
    if terms is not None:
        if not LOG:
            terms *= relative(x, state[0]) if OF_LOGITS else x
        total = tl.sum(terms, 1, keep_dims=True)
    return partial(state) + (total,)  # noqa: RUF005


@triton.jit
def _shared_fields(extent, shared, own):
    """Those of all pieces, and whether they had all arrived."""
    is_complete = pieces.wait(extent, shared, pieces.publish(extent, shared, own))
    tops, others = pieces.gathered(extent, shared, 0), pieces.gathered(extent, shared, 1)
    ties, totals = pieces.gathered(extent, shared, 2), pieces.gathered(extent, shared, 3)
    return (tops, others, ties, totals), is_complete


@triton.jit
def _with_piece(fields, piece, own):
    is_it = pieces.numbers() == piece
    return (
        tl.where(is_it, tl.sum(own[0]), fields[0]),
        tl.where(is_it, tl.sum(own[1]), fields[1]),
        tl.where(is_it, tl.sum(own[2]), fields[2]),
        tl.where(is_it, tl.sum(own[3]), fields[3]),
    )


@triton.jit
def long_softmax_kernel(extent, shared, logits, out, LOG: tl.constexpr, BLOCK: tl.constexpr):
    piece = tl.program_id(0) % extent.pieces
    x = _load(logits, extent, piece, -INF, BLOCK)
    fields, is_complete = _shared_fields(extent, shared, _fields(x, None, True, LOG))
    if not is_complete:
        for n in range(extent.pieces):  # its own comes last, so that it need not be kept
            other = (piece + 1 + n) % extent.pieces
            x = _load(logits, extent, other, -INF, BLOCK)
            fields = _with_piece(fields, other, _fields(x, None, True, LOG))

    top, rest = maximum_and_rest(merged(fields[0], fields[1], fields[2], None))
    normalizer = nan_unless_finite(top, log1p(rest) if LOG else 1.0 / (1.0 + rest))
    result = (x - top) - normalizer if LOG else exp_of(x - top, 1.0) * normalizer
    _store(out, extent, piece, result, BLOCK)


@triton.jit
def long_softmax_backward_kernel(
    extent, shared, saved, upstream, out, LOG: tl.constexpr, BLOCK: tl.constexpr
):
    FROM_INPUT: tl.constexpr = saved.dtype.element_ty.primitive_bitwidth == 16
    ABSENT: tl.constexpr = -INF if FROM_INPUT or LOG else 0.0
    piece = tl.program_id(0) % extent.pieces
    p = _load(saved, extent, piece, ABSENT, BLOCK)
    incoming = _load(upstream, extent, piece, 0.0, BLOCK)
    fields, is_complete = _shared_fields(extent, shared, _fields(p, incoming, FROM_INPUT, LOG))
    if not is_complete:
        for n in range(extent.pieces):
            other = (piece + 1 + n) % extent.pieces
            p = _load(saved, extent, other, ABSENT, BLOCK)
            incoming = _load(upstream, extent, other, 0.0, BLOCK)
            fields = _with_piece(fields, other, _fields(p, incoming, FROM_INPUT, LOG))

    totals = fields[3]
    if FROM_INPUT:
        top, rest = maximum_and_rest(merged(fields[0], fields[1], fields[2], None))
        scale = nan_unless_finite(top, 1.0 / (1.0 + rest))
        p = exp_of(p - top, 1.0) * scale
        if not LOG:
            totals *= relative(fields[0], top) * scale
    elif LOG:
        p = exp_of(p, 1.0)
    total = tl.sum(totals)
    _store(out, extent, piece, incoming - p * total if LOG else p * (incoming - total), BLOCK)
