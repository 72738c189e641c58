"""softmax and log_softmax, forward and backward."""

import functools
import operator

from finitely._kernels.backends import Array, Layout
from finitely._kernels.cpu.exponentials import exp, log1p
from finitely._kernels.cpu.lanes import Lanes
from finitely._kernels.cpu.memory import Memory
from finitely._kernels.cpu.rows import maximum_and_rest, nan_unless_finite, top_probability
from finitely._kernels.cpu.tiles.launch import launch
from finitely._kernels.cpu.tiles.tile import Tile


def softmax(x: Array, layout: Layout, log: bool, out: Array) -> None:
    launch(_log_softmax if log else _softmax, layout, x, out)


def softmax_backward(saved: Array, upstream: Array, layout: Layout, log: bool, out: Array) -> None:
    op = _backward_from_input if saved.itemsize == 2 else _backward_from_result
    launch(op, layout, saved, upstream, out, log)


def _log_softmax(tile: Tile, x: Memory, out: Memory) -> None:
    write = tile.writer(out, lambda x, top, excess: (x - top) - excess, x, numbers=2)
    top, rest = maximum_and_rest(tile, x)
    write(top, *tile.compute(lambda top, rest: [nan_unless_finite(top, log1p(rest))], top, rest))


def _softmax(tile: Tile, x: Memory, out: Memory) -> None:
    write = tile.writer(out, lambda x, top, scale: exp(x - top) * scale, x, numbers=2)
    top, rest = maximum_and_rest(tile, x)
    write(top, *tile.compute(lambda top, rest: [top_probability(top, rest)], top, rest))


def _gradient(p: Lanes, upstream: Lanes, total: Lanes, log: bool) -> Lanes:
    """`total` is Σ upstream for log_softmax, and Σ p · upstream for softmax."""
    return p.fma(-total, upstream) if log else p * (upstream - total)


def _backward_from_result(tile: Tile, y: Memory, upstream: Memory, out: Memory, log: bool) -> None:
    def gradient(y: Lanes, upstream: Lanes, total: Lanes) -> Lanes:
        return _gradient(exp(y) if log else y, upstream, total, log)

    write = tile.writer(out, gradient, y, upstream, numbers=1)
    factors = [upstream] if log else [y, upstream]  # an operand is prefetched, even if unused
    write(*tile.sums(1, lambda *vectors: [functools.reduce(operator.mul, vectors)], *factors))


def _backward_from_input(tile: Tile, x: Memory, upstream: Memory, out: Memory, log: bool) -> None:
    def term(shifted: Lanes, upstream: Lanes) -> list[Lanes]:
        return [upstream if log else exp(shifted) * upstream]

    def normalize(top: Lanes, rest: Lanes, total: Lanes) -> list[Lanes]:
        scale = top_probability(top, rest)
        return [scale, total if log else total * scale]

    def gradient(x: Lanes, upstream: Lanes, top: Lanes, scale: Lanes, total: Lanes) -> Lanes:
        return _gradient(exp(x - top) * scale, upstream, total, log)

    write = tile.writer(out, gradient, x, upstream, numbers=3)
    top, rest, total = maximum_and_rest(tile, x, None, 1, term, upstream)
    write(top, *tile.compute(normalize, top, rest, total))
