"""The ops on Paddle tensors, as `_ops.front_end.FrontEnd` lists them."""

from typing import Any

import numpy as np
from paddle import Tensor

from finitely._kernels.backends import Objective
from finitely._numpy.views import view_of
from finitely._ops.arguments import freed_error, overlap_error
from finitely._ops.row_ops import RowOp
from finitely.paddle import _buffers as buffers
from finitely.paddle import _internals, _namespace
from finitely.paddle._ops import derivatives, operators

xp = _namespace
without_autocast = _internals.without_auto_cast
name_of_dtype = buffers.name_of_dtype
needs_gradient = derivatives.needs_gradient


def dense(op: str, name: str, x: Tensor) -> Tensor:
    _check_memory(op, name, x)
    if not x.is_dense():
        raise TypeError(f"{op}: {name} must be dense and on one device; use to_dense or unshard it")
    return x


def operand(op: str, name: str, value: Any, like: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a Paddle tensor, got {type(value).__name__}")
    _check_memory(op, name, value)
    if value.place != like.place:
        raise ValueError(f"{op}: {name} must be on {like.place}, got {value.place}")
    return value


def _check_memory(op: str, name: str, x: Tensor) -> None:
    if not _internals.has_memory(x) and buffers.size(x):
        raise freed_error(op, name, x.shape)


def check_out(op: str, out: Any, x: Tensor) -> None:
    operand(op, "out", out, x)


def autocast_widens(x: Tensor) -> bool:
    return _internals.is_auto_casting()


def row_op(op: RowOp, x: Tensor, axis: int) -> Tensor:
    return derivatives.row_op(op, x, axis)


def row_op_into(op: RowOp, x: Tensor, axis: int, out: Tensor) -> None:
    if np.shares_memory(_addresses(x), _addresses(out)):
        raise overlap_error(op.name, out.data_ptr() - x.data_ptr())
    write_row_op(op, x, axis, out=out)


def write_row_op(op: RowOp, x: Tensor, axis: int, *, out: Tensor) -> Tensor:
    """The guard patches this by name."""
    if out.is_contiguous() and out.ndim:
        _internals.mark_as_written(operators.row_forward(op, x, axis, out)[0])
    else:
        xp.write(out, operators.row_forward(op, x, axis)[0])
    return out


def cross_entropy(logits: Tensor, objective: Objective, axis: int) -> tuple[Tensor, Tensor]:
    detached = operators.for_kernels(objective)
    return derivatives.cross_entropy(logits, objective.target, axis, detached)


def log_prob_and_entropy(
    logits: Tensor, objective: Objective, axis: int, scale: float
) -> tuple[Tensor, Tensor]:
    return derivatives.log_prob_and_entropy(logits, operators.for_kernels(objective), axis, scale)


def _addresses(x: Tensor) -> Any:
    """NumPy only compares addresses, so any device will do."""
    item = np.dtype(f"V{x.element_size()}")
    if not buffers.size(x):
        return np.empty(0, item)
    return view_of(x.data_ptr(), x.shape, [s * item.itemsize for s in x.strides], item, x)
