"""Finds NaN and Inf by their bits, in many arrays with one launch.

The arrays' addresses travel as arguments of the kernel. A table in device memory would need a copy
from the host, which waits for the stream and cannot be replayed by a CUDA graph.
"""

import bisect
from collections.abc import Mapping, Sequence

import triton
import triton.language as tl

from finitely._core import formats
from finitely._kernels.backends import Array
from finitely._kernels.namespace import namespace_of
from finitely._kernels.triton.launching import launch

BLOCK_BYTES = 1 << 14
# A launch has room for one of these numbers of arrays, so that few kernels are compiled.
CAPACITIES = (1, 4, 32)

_VECTOR_BYTES = 16
# A masked load takes registers for each element, and all programs would have to reserve them.
_EDGE_BLOCK = tl.constexpr(2048)
_BITS = {1: tl.uint8, 2: tl.uint16, 4: tl.uint32, 8: tl.uint64}
_NAN, _POS_INF, _NEG_INF = map(tl.constexpr, (formats.NAN, formats.POS_INF, formats.NEG_INF))

Entry = tuple[int, int, int]


def kinds(arrays: Sequence[Array]) -> int:
    return formats.union(queue_kinds(dict(enumerate(arrays)))[1].tolist())


def queue_kinds(arrays: Mapping[int, Array]) -> tuple[list[int], Array]:
    first = next(iter(arrays.values()))
    log = namespace_of(first).full([len(arrays)], 0, "int32", first)
    log_kinds(dict(enumerate(arrays.values())), log)
    return list(arrays), log


def log_kinds(arrays: Mapping[int, Array], log: Array) -> None:
    xp = namespace_of(log)
    by_format: dict[formats.Format, list[tuple[int, Array]]] = {}
    for slot, array in arrays.items():
        by_format.setdefault(formats.FORMATS[xp.dtype_name(array)], []).append((slot, array))
    for format, members in by_format.items():
        for first in range(0, len(members), CAPACITIES[-1]):
            _launch(format, members[first : first + CAPACITIES[-1]], log)


def _launch(format: formats.Format, members: list[tuple[int, Array]], log: Array) -> None:
    size, programs = format.size, 0
    block = BLOCK_BYTES // size
    entries: list[Entry] = []
    for slot, array in members:
        # Blocks start on a vector's boundary, so the first may begin before the array does.
        # `data_ptr` would copy a lazy clone.
        address = array.const_data_ptr() if hasattr(array, "const_data_ptr") else array.data_ptr()
        head = address % _VECTOR_BYTES // size
        stop = head + array.nbytes // size
        entries.append(_entry(address - head * size, head, stop, slot, programs))
        programs += -(-stop // block)
    capacity = CAPACITIES[bisect.bisect_left(CAPACITIES, len(entries))]
    # An address of another width would need another kernel.
    are_int64 = min(entries)[0] >= 1 << 31 and max(entries)[0] < 1 << 63
    entries += entries[-1:] * (capacity - len(entries))
    launch(
        scan_kernel,
        programs,
        log,
        log,
        tuple(entries),
        variant=(format, capacity) if are_int64 else None,
        BITS=_BITS[size],
        INFINITY=format.infinity,
        NAN=format.nan,
        EITHER_SIGN=format.nan_has_either_sign,
        BLOCK=block,
        num_warps=8,
    )


def _entry(base: int, head: int, stop: int, slot: int, first_program: int) -> Entry:
    """Triton compiles anew by the width of each integer in a tuple, and by whether it is 1 or a
    multiple of 16. To avoid that, all three are made odd, and the last two 64 bits wide."""
    wide_and_odd = 1 << 62 | 1
    extent, place = stop << 5 | head << 1, slot << 32 | first_program << 1
    return base | 1, extent | wide_and_odd, place | wide_and_odd


@triton.jit
def _own_entry(entries):
    """The last entry that starts at or before this program, unpacked."""
    program = tl.program_id(0).to(tl.int64)
    base, extent, place = entries[0]
    base = base.to(tl.int64)
    for i in tl.static_range(1, len(entries)):
        reached = (entries[i][2] & 0xFFFFFFFF) >> 1 <= program
        base = tl.where(reached, entries[i][0].to(tl.int64), base)
        extent = tl.where(reached, entries[i][1], extent)
        place = tl.where(reached, entries[i][2], place)
    extent, place = extent - (1 << 62), place - (1 << 62)
    block = program - ((place & 0xFFFFFFFF) >> 1)
    return base - 1, (extent >> 1) & 15, extent >> 5, place >> 32, block


@triton.jit
def _any(mask):
    return tl.max(mask.to(tl.int32), 0)


@triton.jit(do_not_specialize=["log"])
def scan_kernel(
    log,
    entries,
    BITS: tl.constexpr,
    INFINITY: tl.constexpr,
    NAN: tl.constexpr,
    EITHER_SIGN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    base, head, stop, slot, block = _own_entry(entries)
    start = block * BLOCK
    values = tl.multiple_of(base.to(tl.pointer_type(BITS)), 16) + start
    # Only a load without a ragged mask is made of whole vectors.
    if (start >= head) & (start + BLOCK <= stop):
        found = _kinds(tl.load(values + tl.arange(0, BLOCK)), INFINITY, NAN, EITHER_SIGN)
    else:
        low = tl.maximum(head - start, 0).to(tl.int32)
        high = tl.minimum(stop - start, BLOCK).to(tl.int32)
        found = tl.full([], 0, tl.int32)
        for part in range(0, high, _EDGE_BLOCK):
            lanes = tl.arange(0, _EDGE_BLOCK) + part
            bits = tl.load(values + lanes, (lanes >= low) & (lanes < high), other=0)
            found |= _kinds(bits, INFINITY, NAN, EITHER_SIGN)
    if found != 0:
        tl.atomic_or(log + slot, found, sem="relaxed")


@triton.jit
def _kinds(bits, INFINITY: tl.constexpr, NAN: tl.constexpr, EITHER_SIGN: tl.constexpr):
    magnitude = bits & ((1 << (bits.dtype.primitive_bitwidth - 1)) - 1)
    if INFINITY is None:
        found = _any((magnitude if EITHER_SIGN else bits) == NAN) * _NAN
    else:
        found = tl.full([], 0, tl.int32)
        largest = tl.max(magnitude, 0)
        if largest >= INFINITY:
            found = (largest > INFINITY).to(tl.int32) * _NAN
            found += _any(bits == INFINITY) * _POS_INF
            found += _any((magnitude == INFINITY) & (bits != INFINITY)) * _NEG_INF
    return found
