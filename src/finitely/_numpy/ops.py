"""The ops on NumPy arrays, as `_ops.front_end.FrontEnd` lists them."""

import math
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finitely._kernels.backends import STATISTICS, Layout, Objective, load
from finitely._numpy import namespace
from finitely._ops.arguments import overlap_error, without_axis
from finitely._ops.row_ops import RowOp

Array = NDArray[Any]

xp, without_autocast = namespace, nullcontext


def dense(op: str, name: str, x: Array) -> Array:
    if hasattr(x, "mask"):
        raise TypeError(f"{op}: expected a plain array, got a masked one; use .filled(-np.inf)")
    return _native(x)


def operand(op: str, name: str, value: Any, like: Array) -> Array:
    return _native(value)


def check_out(op: str, out: Any, x: Array) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"{op}: out must be a NumPy array, got {type(out).__name__}")
    if not out.flags.writeable:
        raise ValueError(f"{op}: out must be writable, got a read-only array")
    if np.shares_memory(x, out):
        raise overlap_error(op, out.ctypes.data - x.ctypes.data)


def name_of_dtype(dtype: Any) -> str:
    return str(np.dtype(dtype).name)


def autocast_widens(x: Array) -> bool:
    return False


def needs_gradient(*arrays: Array) -> bool:
    return False


def empty(shape: tuple[int, ...], dtype: Any) -> Array:
    """Every output is allocated here, so that tests can put guard bytes around it."""
    return np.empty(shape, dtype)


def row_op(op: RowOp, x: Array, axis: int) -> Any:
    outputs = _per_row(x, axis, 1) if op.reduces else [empty(x.shape, x.dtype)]
    op.forward(load("cpu"), _contiguous(x), Layout.of(x.shape, axis), *outputs)
    return outputs[0][()] if op.reduces else outputs[0]


def row_op_into(op: RowOp, x: Array, axis: int, out: Array) -> None:
    if out.flags.c_contiguous:
        op.forward(load("cpu"), _contiguous(x), Layout.of(x.shape, axis), out)
    else:
        out[...] = row_op(op, x, axis)


def cross_entropy(logits: Array, objective: Objective, axis: int) -> tuple[Any, Any]:
    weight = None if objective.weight is None else _contiguous(objective.weight)
    objective = objective._replace(target=_contiguous(objective.target), weight=weight)
    loss, lse, statistics = _per_row(logits, axis, 2)
    layout = Layout.of(logits.shape, axis)
    load("cpu").cross_entropy(_contiguous(logits), objective, layout, loss, lse, statistics)
    return loss[()], lse[()]


def log_prob_and_entropy(
    logits: Array, objective: Objective, axis: int, scale: float
) -> tuple[Any, Any]:
    objective = objective._replace(target=_contiguous(objective.target))
    *outputs, _ = _per_row(logits, axis, 5)
    layout = Layout.of(logits.shape, axis)
    load("cpu").entropy(_contiguous(logits), objective, layout, scale, *outputs)
    return outputs[0][()], outputs[1][()]


def _native(value: Any) -> Array:
    """A plain array in this machine's byte order."""
    x = np.asarray(value)
    return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))


def _contiguous(x: Any) -> Array:
    return np.asarray(x, order="C")  # `ascontiguousarray` would make a 0-d array 1-d


def _per_row(x: Array, axis: int, count: int) -> list[Array]:
    """`count` results, and then the statistics."""
    rows, dtype = without_axis(x.shape, axis), np.float64 if x.itemsize == 8 else np.float32
    return [empty(shape, dtype) for shape in [rows] * count + [(STATISTICS, math.prod(rows))]]
