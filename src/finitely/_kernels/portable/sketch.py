"""The sketch of an array, chunk by chunk. `_kernels/sketches.py` defines it."""

import math

import numpy as np

from finitely._kernels import sketches
from finitely._kernels.backends import Array
from finitely._kernels.namespace import Namespace, namespace_of, widen
from finitely._kernels.portable import chunks
from finitely._kernels.sketches import BANDS, BUCKETS, FIRST_ROW, LAST_ROW


def sketch(array: Array, width: int) -> sketches.Parts:
    xp, flat = namespace_of(array), array.reshape([-1])
    size, step = flat.shape[0], max(chunks.CHUNK // BUCKETS, 1) * BUCKETS
    band = sketches.blocks_per_band(size) * BUCKETS
    segments: list[int] = []
    parts = []
    runs = [(FIRST_ROW, 0, width), (LAST_ROW, size - width, size)]
    if size <= step:  # all bands at once, which saves launches
        segments += range(BANDS)
        parts.append(_measure(xp, flat, 0, BANDS))
    else:
        runs += [(n, n * band, min(n * band + band, size)) for n in range(BANDS)]
    for segment, start, stop in runs:
        for first in range(start, stop, step):
            block = (first if segment < BANDS else first - start) // BUCKETS
            segments.append(segment)
            parts.append(_measure(xp, flat[first : min(first + step, stop)], block, 1))
    floats, integers = map(xp.concat, zip(*parts, strict=True))
    return sketches.Parts(np.array(segments), floats, integers)


def _measure(xp: Namespace, run: Array, first_block: int, groups: int) -> tuple[Array, Array]:
    """The fields of each of `groups` equal runs of blocks."""
    size = run.shape[0]
    blocks = -(-size // (BUCKETS * groups))
    shape, padding = [groups, blocks, BUCKETS], groups * blocks * BUCKETS - size

    def padded(x: Array, value: float) -> Array:
        rest = [xp.full([padding], value, xp.dtype_name(x), x)] if padding else []
        return xp.concat([x, *rest]).reshape(shape)

    def constant(value: int) -> Array:  # Paddle would multiply by a number in float32
        return xp.full([1], value, "int32", run)

    def mixed(word: Array) -> Array:
        return word ^ ((word >> constant(16)) & constant(0xFFFF))

    def scrambled(start: int, count: int) -> Array:
        number = xp.cast(xp.arange(start, start + count, run), "int32")
        for factor in (sketches.FIRST_FACTOR, sketches.SECOND_FACTOR, sketches.FIRST_FACTOR):
            number = mixed((number + constant(1)) * constant(factor))
        return number | constant(1)

    raw = widen(xp, run)
    is_nan, is_ordinary = xp.isnan(raw), (raw > sketches.MASKED) & (raw < math.inf)
    one = xp.full([1], 1, xp.dtype_name(raw), raw)
    x = xp.where(is_ordinary, raw, xp.where(raw < 0.0, -one, one))
    words = xp.as_int32(raw)
    if words.shape[0] > size:
        halves = words.reshape([size, 2])
        words = halves[:, 0] ^ (halves[:, 1] * constant(sketches.FIRST_FACTOR))
    words = mixed(xp.where(is_nan, constant(sketches.QUIET_NAN), words))
    keys = scrambled(first_block, groups * blocks).reshape([groups, blocks, 1])
    keys = keys * scrambled(sketches.BUCKET_SEED, BUCKETS)

    values = padded(x, 0)
    floats = [
        xp.sum(xp.where(keys < 0, -values, values), 1).reshape([groups, BUCKETS]),
        xp.sum(values.reshape([groups, -1]), 1),
        xp.sum(abs(values).reshape([groups, -1]), 1),
        xp.min(padded(x, math.inf).reshape([groups, -1]), 1),
        xp.max(padded(x, -math.inf).reshape([groups, -1]), 1),
    ]
    counted = (padded(xp.cast(mask, "int32"), 0) for mask in (is_nan, ~is_ordinary))
    integers = [
        xp.cast(xp.sum(terms.reshape([groups, -1]), 1), "int32")
        for terms in (padded(words, 0) * keys, *counted)
    ]
    return xp.concat([field.T for field in floats]).T, xp.concat([n.T for n in integers]).T
