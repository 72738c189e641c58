"""Contiguous rows, with vectors along each row."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from finitely._kernels.cpu.control import Variable, loop, when
from finitely._kernels.cpu.lanes import Lanes
from finitely._kernels.cpu.memory import (
    Memory,
    advance,
    first_lanes,
    load,
    prefetch,
    read,
    stack,
    store,
)
from finitely._kernels.cpu.tiles.tile import (
    SUM,
    Function,
    Geometry,
    Operand,
    PerClass,
    PerRow,
    Reduction,
    Tile,
    add_block,
    load_some,
    store_some,
)

# This many vectors are added without compensation: an error of at most 2e-6 in float32.
_BLOCK_VECTORS = 64
# Independent running maxima, since each step of one must wait for the step before.
_CHAINS = 4
# Prefetching the tile after a larger one would push this one out of the cache. A page will do then.
_LARGE_TILE_BYTES = 768 << 10
PAGE = 4096  # the CPU's own prefetch stops at the end of each

# For one row: memory that is indexed by class, or a vector that is the same for every class.
_Sources = list[Memory | Lanes | None]


class SideWork(NamedTuple):
    """Done while a row is summed: at the column of each whole vector, and where they end."""

    at_vector: Callable[[Lanes], None] = lambda column: None
    at_end: Callable[[Lanes], None] = lambda column: None


class Along(Tile):
    maps_ahead = 0  # how many bytes ahead `map` prefetches, if any

    def __init__(self, geometry: Geometry, number: Lanes, working: str) -> None:
        super().__init__(geometry, number, working)
        self.first_row = number * geometry.tile_rows
        self.rows = (geometry.outer - self.first_row).call("smin", geometry.tile_rows)

    def index(self, row: Lanes, column: Lanes | int) -> Lanes:
        return (self.first_row + row) * self.geometry.classes + column

    def reduce(
        self, reduction: Reduction, count: int, terms: Function, operands: Sequence[Operand]
    ) -> list[PerRow]:
        # Folding one row's vector to a number would cost more than a short row itself. So the
        # vectors of as many rows as there are lanes are kept, and folded together.
        results = [self.scratch() for _ in range(count)]
        pending = [stack(self.rows, self.working, self.lanes**2) for _ in results]
        reduce_row = self._sum_row if reduction is SUM else self._reduce_row
        with loop(0, self.rows, self.lanes) as group:
            with loop(0, (self.rows - group).call("smin", self.lanes)) as slot:
                row = _Row(reduction, terms, self.sources(operands, group + slot))
                vectors = reduce_row(row, count, group + slot)
                for memory, vector in zip(pending, vectors, strict=True):
                    store(memory, slot * self.lanes, vector)
            for result, memory in zip(results, pending, strict=True):
                vectors = [load(memory, slot * self.lanes) for slot in range(self.lanes)]
                store(result.memory, group, _fold_together(vectors, reduction))
        return results

    def map(self, out: Memory, function: Function, *operands: Operand) -> None:
        with self.each_row() as row:
            sources, target = self.sources(operands, row), advance(out, self.index(row, 0))
            whole = self._end_of_whole(self.lanes)
            with loop(self.start, whole, self.lanes) as column:
                store(target, column, function(*vectors_at(sources, column, None)))
                for memory in [*sources, target] if self.maps_ahead else []:
                    if isinstance(memory, Memory):
                        prefetch(memory, column + self.maps_ahead // memory.item_size)
            with when(whole < self.stop):
                count = self.stop - whole
                store_some(target, whole, count, function(*vectors_at(sources, whole, count)))

    def side_work(self, row: Lanes) -> SideWork:
        return SideWork()

    def _sum_row(self, row: "_Row", count: int, number: Lanes) -> list[Lanes]:
        totals, blocks = self._accumulators(row, count), self._accumulators(row, count)
        whole, step = self._end_of_whole(self.lanes), _BLOCK_VECTORS * self.lanes
        # This pass has the most arithmetic, so it can hide the prefetch of the next tile.
        size = self.rows * self.geometry.classes
        ahead = [_ahead(source, size) for source in row.sources if isinstance(source, Memory)]
        side_work = self.side_work(number)
        with loop(self.start, whole, step) as first:
            last = (first + step).call("smin", whole)
            with loop(first, last, self.lanes) as column:
                row.add(blocks, column)
                side_work.at_vector(column)
                for memory in ahead:
                    prefetch(memory, column)
            with when(last < whole):
                for total, block in zip(totals, blocks, strict=True):
                    added, lost = add_block(total.get(), block.get())
                    total.set(added)
                    block.set(lost)
        with when(whole < self.stop):
            row.add(blocks, whole, self.stop - whole)
        side_work.at_end(whole)
        return [total.get() + block.get() for total, block in zip(totals, blocks, strict=True)]

    def _reduce_row(self, row: "_Row", count: int, _number: Lanes) -> list[Lanes]:
        """For a reduction that is exact in any order."""
        chains = [self._accumulators(row, count) for _ in range(_CHAINS)]
        chained, whole = self._end_of_whole(_CHAINS * self.lanes), self._end_of_whole(self.lanes)
        with when(self.start < chained):
            with loop(self.start, chained, _CHAINS * self.lanes) as column:
                for offset, chain in enumerate(chains):
                    row.add(chain, column + offset * self.lanes)
            for parts in zip(*chains, strict=True):
                parts[0].set(functools.reduce(row.reduction.combine, [p.get() for p in parts]))
        with loop(chained, whole, self.lanes) as column:
            row.add(chains[0], column)
        with when(whole < self.stop):
            row.add(chains[0], whole, self.stop - whole)
        return [result.get() for result in chains[0]]

    def _accumulators(self, row: "_Row", count: int) -> list[Variable]:
        return [Variable(self.zero.like(row.reduction.identity)) for _ in range(count)]

    def _end_of_whole(self, step: int) -> Lanes:
        return self.start + ((self.stop - self.start) & -step)

    def sources(self, operands: Sequence[Operand], row: Lanes) -> _Sources:
        def source(operand: Operand) -> Memory | Lanes | None:
            if isinstance(operand, PerRow):
                return self.zero.like(read(operand.memory, row))
            if isinstance(operand, PerClass):
                return operand.memory
            return None if operand is None else advance(operand, self.index(row, 0))

        return [source(operand) for operand in operands]


class _Row(NamedTuple):
    """A row that is being reduced."""

    reduction: Reduction
    terms: Function
    sources: _Sources

    def add(self, accumulators: list[Variable], column: Lanes, count: Lanes | None = None) -> None:
        terms = self.terms(*vectors_at(self.sources, column, count))
        for accumulator, term in zip(accumulators, terms, strict=True):
            combined = self.reduction.combine(accumulator.get(), term)
            if count is not None:
                combined = first_lanes(combined, count).where(combined, accumulator.get())
            accumulator.set(combined)


def _ahead(memory: Memory, tile_size: Lanes) -> Memory:
    is_large = tile_size * memory.item_size > _LARGE_TILE_BYTES
    return advance(memory, is_large.where(tile_size.like(PAGE // memory.item_size), tile_size))


def vectors_at(sources: _Sources, column: Lanes, count: Lanes | None) -> list[Lanes | None]:
    return [load_some(s, column, count) if isinstance(s, Memory) else s for s in sources]


def _fold_together(vectors: list[Lanes], reduction: Reduction) -> Lanes:
    """Lane i of the result is the fold of vector i."""
    lanes = len(vectors)
    evens, odds = [*range(0, 2 * lanes, 2)], [*range(1, 2 * lanes, 2)]
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [reduction.combine(a.shuffle(evens, b), a.shuffle(odds, b)) for a, b in pairs]
    return vectors[0]
