"""What a sketch kernel computes. docs/diff.md says what a sketch is for.

An array is read in row-major order, in *blocks* of `BUCKETS` elements. Each element is added, with
a sign that depends on its index alone, to the sum of its position in the block. So the sums are
linear in the values, and the distance between two arrays' sums estimates that between the arrays.

There are sums for each *segment*: `BANDS` runs of whole blocks that cover the array, then its first
row and its last. A row counts its blocks from 0, so that it can be compared with another array's.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BUCKETS = 61  # a prime, so that one column of a matrix is spread over all buckets
BANDS = 16
FIRST_ROW, LAST_ROW, SEGMENTS = BANDS, BANDS + 1, BANDS + 2

MASKED = -float(1 << 29)
"""A value that is this low, or not finite, is *extreme*. It counts as -1 if it is negative, and
otherwise as 1. So masks of -Inf, `finfo.min` and -1e9 agree, and do not drown the other values."""

# The fields of a segment, after its signed sums. The last three are integers.
TOTAL, MAGNITUDE, LOW, HIGH, HASH, NANS, EXTREMES, FIELDS = range(BUCKETS, BUCKETS + 8)

# `scramble` as int32 constants. The key of an element is the product of two scrambled numbers, of
# its block and of its bucket. The key's top bit is its sign. HASH is the sum of key · (w ^ w >> 16)
# modulo 2**32, where w is the element's bits in the working type, or QUIET_NAN. A float64 has
# w = low half ^ high half · FIRST_FACTOR.
FIRST_FACTOR, SECOND_FACTOR, BUCKET_SEED, QUIET_NAN = 0x2C1B3C6D, 0x297A2D39, 0x5BD1E995, 0x7FC00000


def scramble(number: int) -> int:
    """An odd pseudo-random int32."""
    for factor in (FIRST_FACTOR, SECOND_FACTOR, FIRST_FACTOR):
        number = (number + 1) * factor & 0xFFFFFFFF
        number ^= number >> 16
    return (number | 1) - (number >> 31 << 32)


def blocks_per_band(size: int) -> int:
    return -(-size // (BUCKETS * BANDS))


class Parts(NamedTuple):
    """A sketch on a device. Each part is of one segment, and a segment may have several."""

    segments: NDArray[np.intp]
    floats: Any  # (parts, HASH), in the working type
    integers: Any  # (parts, 3), of int32


def merge(
    segments: NDArray[np.intp], floats: NDArray[Any], integers: NDArray[Any], out: NDArray[Any]
) -> None:
    """Fill `out`, a float64 array of shape (SEGMENTS, FIELDS), from parts that are on the host."""
    out[:] = 0
    out[:, LOW], out[:, HIGH] = np.inf, -np.inf
    np.add.at(out[:, :LOW], segments, floats[:, :LOW])
    np.minimum.at(out[:, LOW], segments, floats[:, LOW])
    np.maximum.at(out[:, HIGH], segments, floats[:, HIGH])
    np.add.at(out[:, HASH:], segments, integers)
    out[:, HASH] %= 1 << 32
