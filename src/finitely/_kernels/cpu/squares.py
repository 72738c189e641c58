"""The sum of squares of each of many arrays, in one launch. A NaN or an Inf shows in its sum."""

import functools
import struct
from array import array
from collections.abc import Sequence

from finitely._kernels.cpu import threads
from finitely._kernels.cpu.compiling import Kernel, kernel
from finitely._kernels.cpu.lanes import F64, Lanes
from finitely._kernels.cpu.memory import filled, lane_count, load, load_part, pointer, word, write
from finitely._kernels.cpu.vector import formula, sum_of_lanes

STORAGES = ("float16", "bfloat16", "float32", "float64")

# Pieces have a fixed size, so that a sum does not depend on the number of threads.
_PIECE = 1 << 18
_ITEM_SIZES = dict(zip(STORAGES, (2, 2, 4, 8), strict=True))


def sums_of_squares(storage: str, runs: Sequence[tuple[int, int]]) -> list[float]:
    """For each address and count of adjacent elements. The caller keeps the arrays alive."""
    pieces: list[int] = []
    owners, work, size = [], 0, _ITEM_SIZES[storage]
    for owner, (address, count) in enumerate(runs):
        work += count * size
        for start in range(0, count, _PIECE):
            pieces += address + start * size, min(_PIECE, count - start)
            owners.append(owner)
    out = array("d", bytes(8 * len(owners)))
    job = struct.pack(f"{len(pieces) + 1}q", out.buffer_info()[0], *pieces)
    threads.run(_kernel(storage), job, len(owners), work)
    sums = [0.0] * len(runs)
    for owner, part in zip(owners, out, strict=True):
        sums[owner] += part
    return sums


@formula
def _squared(values: Lanes) -> Lanes:
    """In float64, where the square of no narrower value overflows."""
    wide = values.to(F64)
    return wide * wide


@functools.cache
def _kernel(storage: str) -> Kernel:
    def squares(job: int, start: int, stop: int) -> int:
        out = pointer(word(job, 0), "float64")
        while start < stop:
            x, count = pointer(word(job, 2 * start + 1), storage), word(job, 2 * start + 2)
            total, done = _squared(filled(x, 0.0)), 0
            while done + lane_count(x) <= count:
                total = total + _squared(load(x, done))
                done += lane_count(x)
            total = total + _squared(load_part(x, done, count - done, 0.0))
            write(out, start, sum_of_lanes(total))
            start += 1
        return 0

    return kernel(squares, storage)
