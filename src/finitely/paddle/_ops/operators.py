"""The kernels on Paddle tensors, without derivatives. An axis is never negative."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from paddle import Tensor

from finitely._kernels.backends import STATISTICS, Backend, Layout, Objective, select
from finitely._ops.arguments import without_axis
from finitely._ops.row_ops import RowOp
from finitely.paddle import _buffers as buffers
from finitely.paddle import _internals
from finitely.paddle._buffers import plain


@contextmanager
def backend_for(x: Tensor) -> Iterator[Backend]:
    """`auto_cast` would narrow the portable back end's own arithmetic."""
    with _internals.without_auto_cast():
        yield select(buffers.device_type(x))


def _like(x: Tensor) -> Tensor:
    """Never 0-d: back ends write through `reshape`, which copies a 0-d tensor."""
    return buffers.empty(x, x.shape or [1], x.dtype)


def _shaped(out: Tensor, shape: Sequence[int]) -> Tensor:
    return out if len(shape) else out.reshape([])


def _per_row(x: Tensor, axis: int, count: int) -> list[Tensor]:
    """`count` results, never 0-d, and then the statistics."""
    shape, dtype = without_axis(x.shape, axis), buffers.working_type(x)
    shapes = [shape or (1,)] * count + [(STATISTICS, math.prod(shape))]
    return [buffers.empty(x, shape, dtype) for shape in shapes]


def row_forward(op: RowOp, x: Tensor, axis: int, out: Tensor | None = None) -> list[Tensor]:
    """The result and, if the op reduces, the statistics."""
    outputs = _per_row(x, axis, 1) if op.reduces else [_like(x) if out is None else out]
    with backend_for(x) as backend:
        op.forward(backend, plain(x), Layout.of(x.shape, axis), *outputs)
    shape = without_axis(x.shape, axis) if op.reduces else x.shape
    return [_shaped(outputs[0], shape), *outputs[1:]]


def row_backward(op: RowOp, saved: Tensor, axis: int, *arrays: Tensor) -> Tensor:
    source = plain(saved)
    out = source if op.reduces and not saved.is_contiguous() else _like(saved)
    with backend_for(saved) as backend:
        op.backward(backend, source, Layout.of(saved.shape, axis), *map(plain, arrays), out)
    return _shaped(out, saved.shape)


def for_kernels(objective: Objective) -> Objective:
    weight = None if objective.weight is None else plain(objective.weight)
    return objective._replace(target=plain(objective.target), weight=weight)


def cross_entropy(logits: Tensor, objective: Objective, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, logsumexp and statistics."""
    loss, lse, statistics = _per_row(logits, axis, 2)
    shape, layout = without_axis(logits.shape, axis), Layout.of(logits.shape, axis)
    with backend_for(logits) as backend:
        backend.cross_entropy(plain(logits), objective, layout, loss, lse, statistics)
    return _shaped(loss, shape), _shaped(lse, shape), statistics


def rows_backward(
    logits: Tensor, objective: Objective, axis: int, statistics: Tensor, *upstreams: Tensor | None
) -> Tensor:
    """The gradient is the only large allocation: the copy of strided logits becomes it."""
    source = plain(logits)
    out = _like(logits) if logits.is_contiguous() else source
    of_loss, of_logsumexp = (None if u is None else plain(u) for u in upstreams)
    layout = Layout.of(logits.shape, axis)
    with backend_for(logits) as backend:
        backend.cross_entropy_backward(
            source, objective, layout, statistics, of_loss, of_logsumexp, out
        )
    return _shaped(out, logits.shape)


def entropy(logits: Tensor, objective: Objective, axis: int, scale: float) -> list[Tensor]:
    """Each row's log-probability and entropy, and what their gradient needs."""
    *outputs, _ = _per_row(logits, axis, 5)
    with backend_for(logits) as backend:
        backend.entropy(plain(logits), objective, Layout.of(logits.shape, axis), scale, *outputs)
    return [_shaped(one, without_axis(logits.shape, axis)) for one in outputs[:2]] + outputs[2:]


def entropy_backward(
    logits: Tensor, objective: Objective, axis: int, scale: float, *arrays: Tensor
) -> Tensor:
    out, layout = _like(logits), Layout.of(logits.shape, axis)
    with backend_for(logits) as backend:
        backend.entropy_backward(plain(logits), objective, layout, scale, *map(plain, arrays), out)
    return out
