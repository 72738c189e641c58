"""Which rows a program takes, and in what blocks it walks along them.

A tile is ROWS × BLOCK. Its size follows from the layout by a rule, and is a power of two, so a new
shape needs no search and seldom a new kernel.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from finitely._kernels.backends import Array, Layout
from finitely._kernels.namespace import namespace_of, working_type
from finitely._kernels.triton.launching import launch
from finitely._kernels.triton.pieces import MAX_PIECES, ROOM

# A row up to this long is read once and held in registers. A longer one is cut into
# pieces, each for a program, if it is contiguous. Its length alone decides how, so that a row gets
# the same result in any batch.
WHOLE_ROW = 16384
# The block of a longer row. A few programs then fit on a multiprocessor, and while one of them
# reduces a block the others load.
LONG_BLOCK = 8192
LEAST_PIECE = 4096
# Short rows share a program up to this many elements.
SHARED_TILE = 2048
# On an inner axis, neighbouring rows are neighbours in memory. This many fill a memory transaction.
SIDE_BY_SIDE = 16
# As many as fit in 1,024 threads where a warp has 64, as on AMD.
MAX_WARPS = 16
# For the pieces of which ptxas spills a few registers, if it is given more warps.
FEWER_WARPS = 8


class Extent(NamedTuple):
    """A layout as a kernel sees it. Only the first `real` classes are read."""

    rows: Any
    classes: Any
    inner: Any
    real: Any
    blocks: Any  # of one program
    pieces: Any  # programs that share a row


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def launch_rows(
    kernel: Any,
    layout: Layout,
    real: int,
    registers: int,
    *arguments: Array,
    shares: bool | None = None,
    **constants: Any,
) -> None:
    """`registers`, a power of two, is how many of them an element needs, relative to a softmax in
    float32. The kernel gets the `Extent`, then `arguments`, of which the first is an array.

    Unless `shares` is None, a long row is cut into pieces. If it is true, the kernel's second
    argument is the buffer in which they share their sums, or None if there is one piece.
    """
    across = layout.inner >= SIDE_BY_SIDE
    side_by_side = min(_power_of_two(layout.inner), SIDE_BY_SIDE)
    block = _power_of_two(layout.classes)
    if block * side_by_side * registers > WHOLE_ROW:
        block = max(LONG_BLOCK // (side_by_side * registers), 1)
    # A row's own numbers take registers too, so a tile of very short rows is smaller.
    rows = max(SHARED_TILE // (max(block, 4) * registers), side_by_side)
    if across:
        rows = min(rows, _power_of_two(layout.inner))
    programs = layout.outer * -(-layout.inner // rows) if across else -(-layout.rows // rows)
    # Triton makes a constant of an argument that is 1. With one block, the loops over blocks then
    # vanish, and the second pass reuses what the first has loaded.
    blocks = each = max(-(-layout.classes // block), 1)
    if shares is not None and layout.inner == rows == 1:
        each = -(-blocks // MAX_PIECES)
    pieces = -(-blocks // each)
    would_spill = shares and pieces > 1 and registers > 1
    launch(
        kernel,
        programs * pieces,
        arguments[0],
        Extent(layout.rows, layout.classes, layout.inner, real, each, pieces),
        *([_shared(layout, arguments[0]) if pieces > 1 else None] if shares else []),
        *arguments,
        ROWS=rows,
        BLOCK=block,
        ACROSS=across,
        num_warps=FEWER_WARPS if would_spill else _warps(rows * block * registers),
        **constants,
    )


def launch_pieces(
    kernel: Any, layout: Layout, registers: int, *arguments: Array, **constants: Any
) -> bool:
    """For a kernel that holds a piece of a long row in registers. False if that does not suit."""
    block = max(_power_of_two(-(-layout.classes // MAX_PIECES)), LEAST_PIECE)
    if layout.inner > 1 or not block * registers <= WHOLE_ROW < layout.classes * registers:
        return False
    pieces, like = -(-layout.classes // block), arguments[0]
    extent = Extent(layout.rows, layout.classes, 1, layout.classes, 1, pieces)
    would_spill = (block, registers) == (8192, 1)
    warps = FEWER_WARPS if would_spill else _warps(block * registers)
    constants |= {"BLOCK": block, "num_warps": warps}
    launch(
        kernel, layout.rows * pieces, like, extent, _shared(layout, like), *arguments, **constants
    )
    return True


def _warps(registers: int) -> int:
    return min(max(registers // 512, 1), MAX_WARPS)


def _shared(layout: Layout, like: Array) -> Array:
    xp = namespace_of(like)
    return xp.full([layout.rows, ROOM], 0, working_type(xp, like), like)


@triton.jit
def own_rows(extent, ROWS: tl.constexpr, ACROSS: tl.constexpr):
    """This program's rows, as columns of ROWS: their numbers, their offsets, and which exist."""
    program, lanes = tl.program_id(0).to(tl.int64) // extent.pieces, tl.arange(0, ROWS)[:, None]
    inner = tl.cast(extent.inner, tl.int64)
    if ACROSS:
        # Without a remainder of the lanes, the compiler can see that they are adjacent in memory.
        programs_per_slab = (inner + (ROWS - 1)) // ROWS
        outer, within = program // programs_per_slab, program % programs_per_slab * ROWS + lanes
        return outer * inner + within, outer * inner * extent.classes + within, within < inner
    else:
        row = program * ROWS + lanes
        return row, row // inner * inner * extent.classes + row % inner, row < extent.rows


@triton.jit
def block_of(extent, start, block, BLOCK: tl.constexpr):
    """The columns of one of this piece's blocks, as a row, and the offsets of the tile."""
    block = tl.program_id(0).to(tl.int64) % extent.pieces * extent.blocks + block
    columns = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    return columns, start + columns * extent.inner
