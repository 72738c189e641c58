"""The sketch of a run of elements, in one pass. `_kernels/sketches.py` defines it."""

import functools
import math
import operator
import struct
from typing import Any

from llvmlite import ir

from finitely._kernels import sketches
from finitely._kernels.cpu import threads
from finitely._kernels.cpu.compiling import Kernel, inline, kernel
from finitely._kernels.cpu.lanes import F64, I32, I64, Lanes
from finitely._kernels.cpu.memory import (
    Memory,
    advance,
    first_lanes,
    load_part,
    pointer,
    prefetch,
    word,
    write,
)
from finitely._kernels.cpu.vector import (
    any_lane,
    formula,
    max_of_lanes,
    maximum,
    minimum,
    sum_of_lanes,
    widen,
)
from finitely._kernels.sketches import BANDS, BUCKETS, FIELDS, LAST_ROW, MASKED, SEGMENTS

_job = struct.Struct("5q").pack
_ADDRESS, _SIZE, _BAND, _WIDTH, _OUT = range(5)
_AHEAD = 4096  # bytes; the hardware's prefetcher stops at the end of a page

State = tuple[Any, ...]  # the vectors of signed sums, and one vector for each other field


def sketch_run(storage: str, address: int, size: int, width: int, out: int) -> bool:
    """`out` is the address of (SEGMENTS, FIELDS) float64. A row has `width` elements, or 0.

    Returns whether any value is extreme.
    """
    job = _job(address, size, sketches.blocks_per_band(size), width, out)
    return bool(threads.run(_kernel(storage), job, SEGMENTS, 8 * size))


@formula
def _start(x: Memory) -> State:
    zero = x.constant(0.0)
    sums, none = (widen(zero),) * -(-BUCKETS // x.lanes), zero.to(I32)
    return sums, widen(zero), widen(zero), zero + math.inf, zero - math.inf, none, none, none


def _scramble(number: Lanes) -> Lanes:
    for factor in (sketches.FIRST_FACTOR, sketches.SECOND_FACTOR, sketches.FIRST_FACTOR):
        number = (number + 1) * factor
        number ^= number >> 16
    return number | 1


def _word_of(values: Lanes) -> Lanes:
    bits = values.bits()
    if values.element == F64:
        return bits.to(I32) ^ (bits >> 32).to(I32) * sketches.FIRST_FACTOR
    return bits


@formula
def _add_block(state: State, x: Memory, block: Lanes, count: Lanes, is_careful: bool) -> State:
    """Unless `is_careful`, the result is right only if no value is extreme."""
    sums, total, magnitude, low, high, hashed, nans, extremes = state
    seed, added, parts = _scramble(block.to(I32)), [], []
    for first, signed_sum in zip(range(0, BUCKETS, x.lanes), sums, strict=True):
        buckets = range(first, first + x.lanes)
        factors = [sketches.scramble(sketches.BUCKET_SEED + bucket) for bucket in buckets]
        key = seed.wrap(ir.Constant(ir.VectorType(I32, x.lanes), factors)) * seed
        prefetch(x, first + _AHEAD // x.item_size)
        values = load_part(x, first, count - first, 0.0)
        bits = _word_of(values)
        if is_careful:
            is_nan, is_extreme = values != values, ~((values > MASKED) & (values < math.inf))
            bits = is_nan.where(sketches.QUIET_NAN, bits)
            nans, extremes = nans + is_nan.to(I32), extremes + is_extreme.to(I32)
            values = is_extreme.where((values < 0.0).where(values.like(-1.0), 1.0), values)
        hashed += (bits ^ bits >> 16) * key
        sign = (key & -(1 << 31)).to(values.bits().element, signed=False)
        sign = sign << 32 if values.element == F64 else sign
        added.append(signed_sum + widen((values.bits() ^ sign).view(values.element)))
        inside = first_lanes(values, count - first)
        low = inside.where(minimum(low, values), low)
        high = inside.where(maximum(high, values), high)
        parts.append(values)
    total += widen(functools.reduce(operator.add, parts))
    magnitude += widen(functools.reduce(operator.add, map(abs, parts)))
    return tuple(added), total, magnitude, low, high, hashed, nans, extremes


@formula
def _has_extremes(state: State) -> Lanes:
    return any_lane(~((state[2] < math.inf) & (state[3] > MASKED)))


@formula
def _store(out: Memory, state: State) -> Lanes:
    """Returns the number of extreme values."""
    sums, total, magnitude, low, high, *integers = state
    for number, vector in enumerate(sums):  # the fields below overwrite the spare lanes
        place = out.at(number * vector.count, vector.value.type)
        vector.builder.store(vector.value, place, align=1)
    fields = [sum_of_lanes(total), sum_of_lanes(magnitude), -max_of_lanes(-low), max_of_lanes(high)]
    fields += [sum_of_lanes(one).to(I64, signed=False) for one in integers]
    for field, value in enumerate(fields, BUCKETS):
        write(out, field, value)
    return fields[-1]


@inline
def _segment(x: Any, size: int, block: int, out: Any) -> Any:
    state, whole = _start(x), size // BUCKETS
    for n in range(whole):
        state = _add_block(state, advance(x, n * BUCKETS), block + n, BUCKETS, False)
    if _has_extremes(state):  # rare, so the usual pass does not pay for them
        state = _start(x)
        for n in range(whole):
            state = _add_block(state, advance(x, n * BUCKETS), block + n, BUCKETS, True)
    rest = size - whole * BUCKETS
    if rest > 0:
        state = _add_block(state, advance(x, whole * BUCKETS), block + whole, rest, True)
    return _store(out, state)


@functools.cache
def _kernel(storage: str) -> Kernel:
    def sketch(job: int, start: int, stop: int) -> int:
        x, out = pointer(word(job, _ADDRESS), storage), pointer(word(job, _OUT), "float64")
        size, band, width = word(job, _SIZE), word(job, _BAND), word(job, _WIDTH)
        extremes = 0
        for segment in range(start, stop):
            block, first, count = 0, size - width if segment == LAST_ROW else 0, width
            if segment < BANDS:
                block = segment * band
                first = min(block * BUCKETS, size)
                count = min(band * BUCKETS, size - first)
            extremes |= _segment(advance(x, first), count, block, advance(out, segment * FIELDS))
        return extremes

    return kernel(sketch, storage)
