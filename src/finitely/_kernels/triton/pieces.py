"""How the programs that share a long row put their sums together.

Each publishes the numbers of its *piece* in the row's part of a zeroed buffer, and counts itself
there. The last to do so can read them all.
"""

import triton
import triton.language as tl

from finitely._kernels.triton.numbers import INF

MAX_PIECES, MAX_FIELDS = 32, 5
ROOM = MAX_PIECES * MAX_FIELDS + 32  # for one row; its count has a cache line of its own

_MAX_PIECES, _ROOM = tl.constexpr(MAX_PIECES), tl.constexpr(ROOM)
_COUNT = tl.constexpr(MAX_PIECES * MAX_FIELDS)
_PATIENCE = tl.constexpr(256)  # looks at the count, of about a microsecond each


@triton.jit
def _own(extent, shared):
    return shared + tl.program_id(0).to(tl.int64) // extent.pieces * _ROOM


@triton.jit
def publish(extent, shared, fields):
    """`fields` are of shape [1, 1]. Returns whether this was the row's last piece to arrive."""
    own, piece = _own(extent, shared), tl.program_id(0) % extent.pieces
    for n in tl.static_range(len(fields)):
        tl.store(own + n * _MAX_PIECES + piece, tl.sum(fields[n]))
    tl.debug_barrier()  # the thread that counts must come after the one that has stored
    return tl.atomic_add(own + _COUNT, 1.0, sem="acq_rel") + 1 == extent.pieces


@triton.jit
def wait(extent, shared, is_complete):
    """Whether all pieces have arrived. It gives up, as they may be waiting for its place."""
    looks = 0
    while (looks < _PATIENCE) & (is_complete == 0):
        count = tl.atomic_add(_own(extent, shared) + _COUNT, 0.0, sem="acquire")
        is_complete, looks = count == extent.pieces, looks + 1
    return is_complete


@triton.jit
def numbers():
    return tl.arange(0, _MAX_PIECES)


@triton.jit
def gathered(extent, shared, FIELD: tl.constexpr):
    """One field of all pieces. Field 0 is the maximum, and the others are sums.

    It has one axis. As a row of a tile, each thread would hold all of it, and spill.
    """
    pointers = _own(extent, shared) + FIELD * _MAX_PIECES + numbers()
    return tl.load(pointers, numbers() < extent.pieces, -INF if FIELD == 0 else 0.0, volatile=True)
