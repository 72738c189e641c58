"""Checks of the ops' arguments, the same for every framework."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
REDUCTIONS = ("mean", "sum", "none")


class LossOptions(NamedTuple):
    """The options of `cross_entropy` that are plain numbers and words."""

    ignore_index: int
    reduction: str
    label_smoothing: float
    z_loss: float
    softcap: float | None


def loss_options(
    op: str,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    z_loss: float,
    softcap: float | None,
) -> LossOptions:
    if reduction not in REDUCTIONS:
        raise ValueError(f"{op}: reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"{op}: label_smoothing must be from 0 to 1, got {label_smoothing}")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"{op}: z_loss must be finite and not negative, got {z_loss}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"{op}: softcap must be finite and positive, or None, got {softcap}")
    return LossOptions(
        _integer(op, "ignore_index", ignore_index),
        reduction,
        float(label_smoothing),
        float(z_loss),
        None if softcap is None else float(softcap),
    )


def resolve_axis(op: str, axis: int, shape: Sequence[int]) -> int:
    """`axis`, counted from 0. As in torch, a 0-d array has the one axis 0."""
    axis, count = _integer(op, "axis", axis), max(len(shape), 1)
    if not -count <= axis < count:
        raise IndexError(
            f"{op}: axis must be from {-count} to {count - 1} for shape {tuple(shape)}, got {axis}"
        )
    return axis % count


def dtype_error(op: str, name: str, dtype: object) -> TypeError:
    return TypeError(f"{op}: {name} must be float16, bfloat16, float32 or float64, got {dtype}")


def check_out(op: str, out: Any, shape: Sequence[int], dtype: object) -> None:
    if out.shape != shape:
        raise ValueError(f"{op}: out must have shape {tuple(shape)}, got {tuple(out.shape)}")
    if out.dtype != dtype:
        raise TypeError(f"{op}: out must have dtype {dtype}, got {out.dtype}")


def overlap_error(op: str, offset: int) -> ValueError:
    return ValueError(
        f"{op}: out must not share memory with the input, got one that starts {offset} bytes "
        "from it; pass a separate array, or leave out= away"
    )


def without_axis(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    return (*shape[:axis], *shape[axis + 1 :])


def check_loss_shapes(
    op: str, shape: Sequence[int], axis: int, target: Any, soft: bool, weight: Any | None
) -> None:
    if not shape or not shape[axis]:
        raise ValueError(f"{op}: logits must have at least one class, got shape {tuple(shape)}")
    expected = tuple(shape) if soft else without_axis(shape, axis)
    if tuple(target.shape) != expected:
        raise ValueError(
            f"{op}: for logits of shape {tuple(shape)} with classes on axis {axis}, a target of "
            f"{'probabilities' if soft else 'class indices'} ({target.dtype}) must have shape "
            f"{expected}, got {tuple(target.shape)}"
        )
    if weight is not None and tuple(weight.shape) != (shape[axis],):
        raise ValueError(
            f"{op}: weight must have shape ({shape[axis]},), got {tuple(weight.shape)}"
        )


def target_dtype_error(op: str, dtype: object) -> TypeError:
    return TypeError(f"{op}: target must hold integer classes or float probabilities, got {dtype}")


def target_error(
    value: int, position: Sequence[int], classes: int, ignore_index: int
) -> IndexError:
    return IndexError(
        f"cross_entropy: a target must be from 0 to {classes - 1}, or ignore_index "
        f"({ignore_index}), got {value} at {list(position)}"
    )


def _integer(op: str, name: str, value: Any) -> int:
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{op}: {name} must be an integer, got {value!r}")
    return operator.index(value)
