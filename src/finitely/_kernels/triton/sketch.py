"""The sketch of an array, in one pass and one launch. `_kernels/sketches.py` defines it."""

import math

import numpy as np
import triton
import triton.language as tl

from finitely._kernels import sketches
from finitely._kernels.backends import Array
from finitely._kernels.namespace import namespace_of, working_type
from finitely._kernels.triton import numbers
from finitely._kernels.triton.launching import launch
from finitely._kernels.triton.numbers import INF, add, load

BLOCKS = 16  # in a tile
# A program takes at least this many tiles. With the most pieces, the programs fill a GPU.
MIN_TILES, MAX_PIECES = 8, 64

_BUCKETS, _BANDS, _LAST_ROW = map(
    tl.constexpr, (sketches.BUCKETS, sketches.BANDS, sketches.LAST_ROW)
)
_FLOATS, _MASKED = tl.constexpr(sketches.HASH), tl.constexpr(sketches.MASKED)
_FIRST, _SECOND = tl.constexpr(sketches.FIRST_FACTOR), tl.constexpr(sketches.SECOND_FACTOR)
_BUCKET_SEED, _QUIET_NAN = tl.constexpr(sketches.BUCKET_SEED), tl.constexpr(sketches.QUIET_NAN)


def sketch(array: Array, width: int) -> sketches.Parts:
    xp, size = namespace_of(array), math.prod(array.shape)
    band = sketches.blocks_per_band(size)
    pieces = min(-(-band // (BLOCKS * MIN_TILES)), MAX_PIECES)
    programs = sketches.SEGMENTS * pieces
    floats = xp.full([programs, sketches.HASH], 0, working_type(xp, array), array)
    integers = xp.full([programs, 3], 0, "int32", array)
    arguments = array, size, band, width, pieces, floats, integers
    launch(sketch_kernel, programs, array, *arguments, BLOCKS=BLOCKS, num_warps=8)
    return sketches.Parts(np.arange(programs) // pieces, floats, integers)


@triton.jit
def _mix(number, factor: tl.constexpr):
    number = (number + 1) * factor
    return number ^ (number >> 16)


@triton.jit
def _scramble(number):
    return _mix(_mix(_mix(number.to(tl.uint32), _FIRST), _SECOND), _FIRST) | 1


@triton.jit
def _word_of(x):
    if x.dtype == tl.float64:
        bits = x.to(tl.uint64, bitcast=True)
        word = bits.to(tl.uint32) ^ ((bits >> 32).to(tl.uint32) * _FIRST)
    else:
        word = x.to(tl.uint32, bitcast=True)
    return tl.where(x == x, word, _QUIET_NAN).to(tl.uint32)


@triton.jit(do_not_specialize=["size", "band", "width", "pieces"])
def sketch_kernel(values, size, band, width, pieces, floats, integers, BLOCKS: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    size, band, width = tl.cast(size, tl.int64), tl.cast(band, tl.int64), tl.cast(width, tl.int64)
    segment, piece = program // pieces, program % pieces
    is_band = segment < _BANDS
    first_block = tl.where(is_band, segment * band, 0)
    first = tl.where(segment == _LAST_ROW, size - width, first_block * _BUCKETS)
    count = tl.where(is_band, tl.minimum(band * _BUCKETS, size - first), width)

    rows, buckets = tl.arange(0, BLOCKS)[:, None], tl.arange(0, 64)
    offsets, factors = rows * _BUCKETS + buckets[None, :], _scramble(buckets + _BUCKET_SEED)
    zero = tl.zeros([BLOCKS, 64], numbers.working_type(values.dtype))
    sums, total, magnitude, low, high = (zero, zero), (zero, zero), zero, zero + INF, zero - INF
    hashed = tl.zeros([BLOCKS, 64], tl.uint32)
    nans, extremes = hashed.to(tl.int32), hashed.to(tl.int32)

    for block in range(piece * BLOCKS, tl.cdiv(count, _BUCKETS), pieces * BLOCKS):
        left = tl.minimum(count - block * _BUCKETS, BLOCKS * _BUCKETS).to(tl.int32)
        inside = (buckets[None, :] < _BUCKETS) & (offsets < left)
        x = load(values + first + block * _BUCKETS + offsets, inside, 0.0)
        key, word = _scramble(first_block + block + rows) * factors[None, :], _word_of(x)
        hashed += (word ^ (word >> 16)) * key
        is_ordinary = (x > _MASKED) & (x < INF)
        nans += (x != x).to(tl.int32)
        extremes += 1 - is_ordinary.to(tl.int32)
        x = tl.where(is_ordinary, x, tl.where(x < 0.0, -1.0, 1.0))
        sums, total = add(sums, tl.where((key >> 31) != 0, -x, x)), add(total, x)
        magnitude += tl.abs(x)
        low = tl.minimum(low, tl.where(inside, x, INF))
        high = tl.maximum(high, tl.where(inside, x, -INF))

    floats += program * _FLOATS
    tl.store(floats + buckets, tl.sum(sums[0], 0), buckets < _BUCKETS)
    measures = tl.sum(total[0]), tl.sum(magnitude), tl.min(low), tl.max(high)
    for field in tl.static_range(len(measures)):
        tl.store(floats + _BUCKETS + field, measures[field])
    counts = tl.sum(hashed).to(tl.int32), tl.sum(nans), tl.sum(extremes)
    for field in tl.static_range(len(counts)):
        tl.store(integers + program * len(counts) + field, counts[field])
