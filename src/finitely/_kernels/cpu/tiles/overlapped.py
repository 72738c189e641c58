"""Contiguous rows whose output is written while the next tile is summed.

Summing is limited by arithmetic, and writing by memory. Together they take little longer than
either alone.
"""

from collections.abc import Callable

from finitely._kernels.cpu.control import loop, when
from finitely._kernels.cpu.lanes import Lanes
from finitely._kernels.cpu.memory import Memory, advance, store, store_part, store_past_cache
from finitely._kernels.cpu.tiles.along import PAGE, Along, SideWork, vectors_at
from finitely._kernels.cpu.tiles.tile import Function, Geometry, PerRow

# The output at a column, in all lanes or in the given number.
_Values = Callable[[Lanes, Lanes | None], Lanes]


class Overlapped(Along):
    """One thread does the tiles from `first` to `stop` in order, and keeps its scratch memory."""

    def __init__(
        self, geometry: Geometry, number: Lanes, working: str, first: Lanes, stop: Lanes
    ) -> None:
        super().__init__(geometry, number, working)
        size = geometry.tile_rows
        # A shorter last tile could not write all the rows of the one before.
        self._writes_previous = (number > first) & (self.rows == size)
        self._next_writes_this = (number + 1 < stop) & (self.first_row + 2 * size <= geometry.outer)
        self._pending: tuple[Memory, Function, list[Memory | PerRow]] | None = None

    def writer(
        self, out: Memory, function: Function, *arrays: Memory, numbers: int
    ) -> Callable[..., None]:
        kept = [self.scratch() for _ in range(numbers)]
        self._pending = out, function, [*arrays, *kept]

        def write(*per_row: PerRow) -> None:
            assert self._pending is None, "`sums` must be called between `writer` and this"
            for values, into in zip(per_row, kept, strict=True):
                self.save(values, into)
            with when(~self._next_writes_this):
                self.map(out, function, *arrays, *per_row)
                self._end_writing()

        return write

    def side_work(self, row: Lanes) -> SideWork:
        if self._pending is None:
            return super().side_work(row)
        (out, function, operands), self._pending = self._pending, None
        back = -self.rows * self.geometry.classes
        earlier = [advance(o, back) if isinstance(o, Memory) else o for o in operands]
        sources = self.sources(earlier, row)

        def values(column: Lanes, count: Lanes | None) -> Lanes:
            return function(*vectors_at(sources, column, count))

        return self._write_row(advance(out, self.index(row, back)), values)

    def _write_row(self, target: Memory, values: _Values) -> SideWork:
        def at_vector(column: Lanes) -> None:
            with when(self._writes_previous):
                store(target, column, values(column, None))

        def at_end(whole: Lanes) -> None:
            count = self.stop - whole
            with when(self._writes_previous & (count > 0)):
                store_part(target, whole, count, values(whole, count))

        return SideWork(at_vector, at_end)

    def _end_writing(self) -> None:
        pass


class Streamed(Overlapped):
    """For wide rows of an array that no cache can hold. Non-temporal stores do not read the
    output first, which saves a third of the traffic. They must be aligned."""

    # `map` keeps to plain stores: they are quicker for a new gradient, whose pages the system has
    # just cleared and left in the cache.
    maps_ahead = PAGE

    def writer(
        self, out: Memory, function: Function, *arrays: Memory, numbers: int
    ) -> Callable[..., None]:
        can_align = out.address & (out.item_size - 1) == 0
        self._writes_previous &= can_align
        self._next_writes_this &= can_align
        return super().writer(out, function, *arrays, numbers=numbers)

    def _write_row(self, target: Memory, values: _Values) -> SideWork:
        lag = (target.address / target.item_size + self.start) & (self.lanes - 1)

        def at_vector(column: Lanes) -> None:
            with when(self._writes_previous & (column > self.start)):
                store_past_cache(target, column - lag, values(column - lag, None))

        def at_end(whole: Lanes) -> None:
            with when(self._writes_previous):
                store_part(target, self.start, self.lanes - lag, values(self.start, None))
                with loop(whole - lag, self.stop, self.lanes) as column:
                    count = self.stop - column
                    store_part(target, column, count, values(column, count))

        return SideWork(at_vector, at_end)

    def _end_writing(self) -> None:
        self.rows.builder.fence("seq_cst")  # other threads see such stores only after a fence
