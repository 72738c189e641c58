"""Runs an op over every tile of an array, compiling it on first use."""

import ctypes
import functools
import hashlib
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types

from finitely._core.formats import FORMATS
from finitely._kernels.backends import Layout
from finitely._kernels.cpu import threads
from finitely._kernels.cpu.compiling import Kernel, kernel
from finitely._kernels.cpu.control import Variable, loop
from finitely._kernels.cpu.lanes import Lanes
from finitely._kernels.cpu.memory import Memory, read, word
from finitely._kernels.cpu.tiles.across import Across
from finitely._kernels.cpu.tiles.narrow import Narrow
from finitely._kernels.cpu.tiles.overlapped import Overlapped, Streamed
from finitely._kernels.cpu.tiles.segment import LAUNCH_AGAIN, MAX_RESULTS, Segment
from finitely._kernels.cpu.tiles.tile import MAX_ROWS, Geometry, Tile
from finitely._kernels.cpu.vector import formula

Op = Callable[..., None]

_WIDEST_NARROW_ROW = 8
_TILE_ELEMENTS = 8192  # enough to spread the cost of the per-row steps, and far within the cache
_NARROWEST_STREAMED_ROW = 1024
_STREAMED_BYTES = 1 << 25
_FEW_ROWS = 8
_SHORTEST_SEGMENT = 1 << 15
_MAX_SEGMENTS = 64
_WORK_PER_ELEMENT = 16

# A job: the geometry, three words for segments, then a word for each argument.
_SHARED, _SEGMENTS, _LAUNCH, _ARGUMENTS = range(len(Geometry._fields), len(Geometry._fields) + 4)


def launch(op: Op, layout: Layout, *arguments: Any, window: range | None = None) -> int:
    """Run `op(tile, *arguments)` on all tiles, and return the flags that it reported.

    The op sees an array as `Memory`, an int or float as `Lanes`, and a bool or None as itself. It
    is compiled for each mix of these. The first array sets the working type. `window` limits the
    op to some of the classes.
    """
    if not layout.outer * layout.inner:
        return 0
    kinds, words = _describe(arguments)
    # The threads matter only to the tiles of an inner axis.
    team = threads.thread_count() if layout.inner > 1 else 1
    compiled, pack, geometry, segments, tiles, work = _plan(op, layout, window, kinds, team)
    if segments == 1:
        return threads.run(compiled, pack(*geometry, 0, 1, 0, *words), tiles, work)
    shared = (ctypes.c_double * (tiles * MAX_RESULTS))()
    flags, count = LAUNCH_AGAIN, 0
    while flags & LAUNCH_AGAIN:
        job = pack(*geometry, ctypes.addressof(shared), segments, count, *words)
        flags, count = threads.run(compiled, job, tiles, work), count + 1
    return flags


def _describe(arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[float]]:
    """What the compiled code depends on, and the words that go into the job."""
    kinds: list[Any] = []
    words: list[float] = []
    for argument in arguments:
        kind = type(argument)
        if argument is None or kind is bool:
            kinds.append(argument)
            words.append(0)
        elif kind is int or kind is float:
            kinds.append(kind)
            words.append(argument)
        else:
            kinds.append(_dtype_name(argument.dtype))
            is_tensor = hasattr(kind, "data_ptr")
            words.append(argument.data_ptr() if is_tensor else argument.ctypes.data)
    return tuple(kinds), words


class _Plan(NamedTuple):
    compiled: Kernel
    pack: Callable[..., bytes]
    geometry: Geometry
    segments: int
    tiles: int
    work: int


@functools.lru_cache(1024)
def _plan(op: Op, layout: Layout, window: range | None, kinds: tuple[Any, ...], team: int) -> _Plan:
    """Kept, since it takes as long as the kernel of a small array."""
    outer, classes, inner = layout
    start, stop = (0, classes) if window is None else (window.start, window.stop)
    width, segments = stop - start, 1
    if inner > 1:
        tile, tile_rows = "across", _rows_across(layout, team)
        tiles = outer * -(-inner // tile_rows)
    elif outer < _FEW_ROWS and width >= 2 * _SHORTEST_SEGMENT:
        segments = min(width // (2 * _SHORTEST_SEGMENT) * 2, _MAX_SEGMENTS)
        tile, tile_rows, tiles = "segment", 1, outer * segments
    else:
        tile = "along"
        if 0 < width == classes <= _WIDEST_NARROW_ROW:
            tile = str(width)
        elif (
            width >= _NARROWEST_STREAMED_ROW
            and outer * width * FORMATS[kinds[0]].size >= _STREAMED_BYTES
        ):
            tile = "streamed"
        tile_rows = _TILE_ELEMENTS // (width or 1)
        tile_rows = min(tile_rows & -16, MAX_ROWS) or tile_rows or 1
        tiles = -(-outer // tile_rows)

    geometry = Geometry(outer, classes, inner, start, stop, tile_rows)
    work = _WORK_PER_ELEMENT * outer * inner * (width + 4)
    return _Plan(*_compile(op, tile, kinds), geometry, segments, tiles, work)


def _rows_across(layout: Layout, team: int) -> int:
    """Wide, for long runs of memory, yet leaving each thread a tile. No result depends on it."""
    parts = max(-(-layout.inner // MAX_ROWS), -(-team // layout.outer))
    return (-(-layout.inner // parts) + 15) & -16


@functools.cache
def _dtype_name(dtype: object) -> str:
    return str(dtype).rpartition(".")[2]


_variants: dict[str, tuple[Op, str, tuple[Any, ...]]] = {}


@functools.cache
def _compile(op: Op, tile: str, kinds: tuple[Any, ...]) -> tuple[Kernel, Callable[..., bytes]]:
    digest = hashlib.sha256(repr((op.__module__, kinds)).encode()).hexdigest()[:12]
    variant = f"{op.__name__}_{tile}_{digest}"
    _variants[variant] = op, tile, kinds

    def tiles(job: int, start: int, stop: int) -> int:
        return _do_tiles(variant, job, start, stop)

    codes = "q" * _ARGUMENTS + "".join("d" if kind is float else "q" for kind in kinds)
    return kernel(tiles, variant), struct.Struct(codes).pack


@functools.partial(formula, returns=types.int64)
def _do_tiles(variant: str, job: Lanes, start: Lanes, stop: Lanes) -> Lanes:
    op, tile_kind, kinds = _variants[variant]
    working = "float64" if kinds[0] == "float64" else "float32"

    def argument(index: int, kind: Any) -> Memory | Lanes | bool | None:
        if kind is float:
            return read(Memory(job, "float64"), index).to(Memory(job, working).computed)
        if kind is int:
            return word(job, index)
        return Memory(word(job, index), kind) if isinstance(kind, str) else kind

    arguments = [argument(*pair) for pair in enumerate(kinds, _ARGUMENTS)]
    flags = Variable(job.like(0))
    with loop(start, stop) as number:
        tile = _make_tile(tile_kind, job, working, number, start, stop)
        op(tile, *arguments)
        flags.set(flags.get() | tile.finish())
    return flags.get()


def _make_tile(
    kind: str, job: Lanes, working: str, number: Lanes, start: Lanes, stop: Lanes
) -> Tile:
    geometry = Geometry(*(word(job, index) for index in range(_SHARED)))
    if kind == "segment":
        shared = Memory(word(job, _SHARED), working)
        return Segment(geometry, number, shared, word(job, _SEGMENTS), word(job, _LAUNCH))
    if kind.isdigit():
        return Narrow(geometry, number, working, width=int(kind))
    if kind == "across":
        return Across(geometry, number, working)
    return (Streamed if kind == "streamed" else Overlapped)(geometry, number, working, start, stop)
