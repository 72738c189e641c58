"""Contiguous rows, with vectors along each row."""

from collections.abc import Sequence

from finitely.kernels.cpu.control import Variable, loop, when
from finitely.kernels.cpu.lanes import Lanes
from finitely.kernels.cpu.memory import (
    Memory,
    advance,
    first_lanes,
    load,
    prefetch,
    read,
    stack,
    store,
)
from finitely.kernels.cpu.tiles.tile import (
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

# So many vectors are added plainly: that costs at most 2e-6 in float32.
_BLOCK_VECTORS = 64


class Along(Tile):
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
        with loop(0, self.rows, self.lanes) as group:
            with loop(0, (self.rows - group).call("smin", self.lanes)) as slot:
                sources = self._sources(operands, group + slot)
                vectors = self._reduce_row(reduction, count, terms, sources)
                for memory, vector in zip(pending, vectors, strict=True):
                    store(memory, slot * self.lanes, vector)
            for result, memory in zip(results, pending, strict=True):
                vectors = [load(memory, slot * self.lanes) for slot in range(self.lanes)]
                store(result.memory, group, _fold_together(vectors, reduction))
        return results

    def map(self, out: Memory, function: Function, *operands: Operand) -> None:
        with self.each_row() as row:
            sources, target = self._sources(operands, row), advance(out, self.index(row, 0))
            whole = self._end_of_whole_vectors()
            with loop(self.start, whole, self.lanes) as column:
                store(target, column, function(*_at(sources, column, None)))
            with when(whole < self.stop):
                count = self.stop - whole
                store_some(target, whole, count, function(*_at(sources, whole, count)))

    def _reduce_row(
        self, reduction: Reduction, count: int, terms: Function, sources: "_Sources"
    ) -> list[Lanes]:
        totals, blocks = (
            [Variable(self.zero.like(reduction.identity)) for _ in range(count)] for _ in range(2)
        )

        def add(column: Lanes, some: Lanes | None) -> None:
            for block, term in zip(blocks, terms(*_at(sources, column, some)), strict=True):
                combined = reduction.combine(block.get(), term)
                mask = None if some is None else first_lanes(combined, some)
                block.set(combined if mask is None else mask.where(combined, block.get()))

        whole = self._end_of_whole_vectors()
        if reduction is SUM:
            next_tile = self.rows * self.geometry.classes
            with loop(self.start, whole, _BLOCK_VECTORS * self.lanes) as first:
                last = (first + _BLOCK_VECTORS * self.lanes).call("smin", whole)
                with loop(first, last, self.lanes) as column:
                    add(column, None)
                    # This pass computes most, so it is the one to hide the next tile's reads in.
                    for source in sources:
                        if isinstance(source, Memory):
                            prefetch(source, column + next_tile)
                with when(last < whole):
                    for total, block in zip(totals, blocks, strict=True):
                        added, lost = add_block(total.get(), block.get())
                        total.set(added)
                        block.set(lost)
        else:
            with loop(self.start, whole, self.lanes) as column:
                add(column, None)
        with when(whole < self.stop):
            add(whole, self.stop - whole)
        if reduction is SUM:
            return [total.get() + block.get() for total, block in zip(totals, blocks, strict=True)]
        return [block.get() for block in blocks]

    def _end_of_whole_vectors(self) -> Lanes:
        return self.start + ((self.stop - self.start) & -self.lanes)

    def _sources(self, operands: Sequence[Operand], row: Lanes) -> "_Sources":
        def source(operand: Operand) -> Memory | Lanes | None:
            if isinstance(operand, PerRow):
                return self.zero.like(read(operand.memory, row))
            if isinstance(operand, PerClass):
                return operand.memory
            return None if operand is None else advance(operand, self.index(row, 0))

        return [source(operand) for operand in operands]


# For one row: memory that is indexed by class, or a vector that is the same for every class.
_Sources = list[Memory | Lanes | None]


def _at(sources: _Sources, column: Lanes, count: Lanes | None) -> list[Lanes | None]:
    return [load_some(s, column, count) if isinstance(s, Memory) else s for s in sources]


def _fold_together(vectors: list[Lanes], reduction: Reduction) -> Lanes:
    """Lane i of the result is the fold of vector i."""
    lanes = len(vectors)
    evens, odds = [*range(0, 2 * lanes, 2)], [*range(1, 2 * lanes, 2)]
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [reduction.combine(a.shuffle(evens, b), a.shuffle(odds, b)) for a, b in pairs]
    return vectors[0]
