"""softmax and log_softmax, forward and backward.

A row that fits neither in one program nor in the pieces of `long_softmax.py` is read twice. The
second pass walks back, since the end of the row is the likeliest to be in the cache.
"""

import triton
import triton.language as tl

from finitely._kernels.backends import Array, Layout
from finitely._kernels.triton.long_softmax import long_softmax_backward_kernel, long_softmax_kernel
from finitely._kernels.triton.numbers import INF, add, exp_of, load, log1p, store, working_type
from finitely._kernels.triton.rows import (
    absorb,
    maximum_and_rest,
    nan_unless_finite,
    no_columns,
    relative,
)
from finitely._kernels.triton.tiles import block_of, launch_pieces, launch_rows, own_rows


def softmax(x: Array, layout: Layout, log: bool, out: Array) -> None:
    registers = 2 if x.itemsize == 8 else 1
    if layout.classes and not launch_pieces(
        long_softmax_kernel, layout, registers, x, out, LOG=log
    ):
        launch_rows(softmax_kernel, layout, layout.classes, registers, x, out, LOG=log)


def softmax_backward(saved: Array, upstream: Array, layout: Layout, log: bool, out: Array) -> None:
    registers, arrays = 4 if saved.itemsize == 8 else 2, (saved, upstream, out)
    kernel = long_softmax_backward_kernel
    if layout.classes and not launch_pieces(kernel, layout, registers, *arrays, LOG=log):
        launch_rows(softmax_backward_kernel, layout, layout.classes, registers, *arrays, LOG=log)


@triton.jit
def softmax_kernel(
    extent,
    logits,
    out,
    LOG: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ACROSS: tl.constexpr,
):
    _, start, exists = own_rows(extent, ROWS, ACROSS)
    state = no_columns(tl.full([ROWS, 1], 0, working_type(logits.dtype)))
    for block in range(extent.blocks):
        columns, offsets = block_of(extent, start, block, BLOCK)
        state = absorb(
            state, load(logits + offsets, exists & (columns < extent.classes), -INF), None
        )

    top, rest = maximum_and_rest(state)
    normalizer = nan_unless_finite(top, log1p(rest) if LOG else 1.0 / (1.0 + rest))
    for block in range(extent.blocks):
        columns, offsets = block_of(extent, start, extent.blocks - 1 - block, BLOCK)
        inside = exists & (columns < extent.classes)
        shifted = load(logits + offsets, inside, -INF) - top
        result = shifted - normalizer if LOG else exp_of(shifted, 1.0) * normalizer
        store(out + offsets, result, inside)


@triton.jit
def softmax_backward_kernel(
    extent,
    saved,
    upstream,
    out,
    LOG: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ACROSS: tl.constexpr,
):
    FROM_INPUT: tl.constexpr = saved.dtype.element_ty.primitive_bitwidth == 16
    ABSENT: tl.constexpr = -INF if FROM_INPUT or LOG else 0.0
    _, start, exists = own_rows(extent, ROWS, ACROSS)
    zero = tl.full([ROWS, 1], 0, working_type(saved.dtype))

    # The total is Σ upstream for log_softmax, and Σ p · upstream for softmax.
    state, total = no_columns(zero), (zero, zero)
    for block in range(extent.blocks):
        columns, offsets = block_of(extent, start, block, BLOCK)
        inside = exists & (columns < extent.classes)
        terms = load(upstream + offsets, inside, 0.0)
        if FROM_INPUT:
            x, old_top = load(saved + offsets, inside, ABSENT), state[0]
            state = absorb(state, x, None)
            if not LOG:
                fall = relative(old_top, state[0])
                total = total[0] * fall, total[1] * fall
                terms *= relative(x, state[0])
        elif not LOG:
            terms *= load(saved + offsets, inside, ABSENT)
        total = add(total, tl.sum(terms, 1, keep_dims=True))

    row_sum = total[0]
    if FROM_INPUT:
        top, rest = maximum_and_rest(state)
        scale = nan_unless_finite(top, 1.0 / (1.0 + rest))
        if not LOG:
            row_sum *= scale
    for block in range(extent.blocks):
        columns, offsets = block_of(extent, start, extent.blocks - 1 - block, BLOCK)
        inside = exists & (columns < extent.classes)
        p, incoming = load(saved + offsets, inside, ABSENT), load(upstream + offsets, inside, 0.0)
        if FROM_INPUT:
            p = exp_of(p - top, 1.0) * scale
        elif LOG:
            p = exp_of(p, 1.0)
        store(out + offsets, incoming - p * row_sum if LOG else p * (incoming - row_sum), inside)
