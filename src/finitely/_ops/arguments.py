"""Checks and casts of the ops' arguments, the same for every framework."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from finitely._kernels.backends import Array, Objective
from finitely._kernels.namespace import working_type
from finitely._ops.front_end import FrontEnd

FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
REDUCTIONS = ("mean", "sum", "none")


class LossOptions(NamedTuple):
    """The options of `cross_entropy` that are not arrays. Pickled layers hold these fields."""

    ignore_index: int
    reduction: str
    label_smoothing: float
    z_loss: float
    softcap: float | None

    def objective(
        self, class_count: int, target: Array, soft: bool, weight: Array | None, start: int = 0
    ) -> Objective:
        scalars = self.ignore_index, self.label_smoothing, self.softcap
        return Objective(class_count, target, soft, weight, *scalars, start)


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
        integer(op, "ignore_index", ignore_index),
        reduction,
        float(label_smoothing),
        float(z_loss),
        None if softcap is None else float(softcap),
    )


class ShardOptions(NamedTuple):
    """Where a shard of the classes lies. What is None must come from the other ranks."""

    group: Any
    class_start: int | None
    num_classes: int | None


def shard_options(
    op: str, group: Any, class_start: int | None, num_classes: int | None
) -> ShardOptions:
    start = None if class_start is None else integer(op, "class_start", class_start)
    count = None if num_classes is None else integer(op, "num_classes", num_classes)
    if start is not None and start < 0:
        raise ValueError(f"{op}: class_start must not be negative, got {start}")
    if count is not None and count < 1:
        raise ValueError(f"{op}: num_classes must be at least 1, got {count}")
    return ShardOptions(group, start, count)


def resolve_axis(op: str, axis: int, shape: Sequence[int]) -> int:
    """`axis`, counted from 0. As in torch, a 0-d array has the one axis 0."""
    axis, count = integer(op, "axis", axis), max(len(shape), 1)
    if not -count <= axis < count:
        raise IndexError(
            f"{op}: axis must be from {-count} to {count - 1} for shape {tuple(shape)}, got {axis}"
        )
    return axis % count


def floats(front: FrontEnd, op: str, name: str, x: Array, dtype: Any = None) -> Array:
    """`x` as a dense array of one of `FLOAT_TYPES`, cast to `dtype` if that is given."""
    x = front.dense(op, name, x)
    if dtype is None:
        if front.xp.dtype_name(x) not in FLOAT_TYPES:
            raise _dtype_error(op, name, x.dtype)
        return x
    wanted = front.name_of_dtype(dtype)
    if wanted not in FLOAT_TYPES:
        raise _dtype_error(op, "dtype", wanted)
    return front.xp.cast(x, wanted)


def _dtype_error(op: str, name: str, dtype: object) -> TypeError:
    return TypeError(f"{op}: {name} must be float16, bfloat16, float32 or float64, got {dtype}")


def loss_operands(
    front: FrontEnd, op: str, logits: Array, target: Any, weight: Any
) -> tuple[Array, bool, Array | None]:
    """The target, whether it is soft, and the weights, in the dtypes that back ends take."""
    xp, target = front.xp, front.operand(op, "target", target, logits)
    dtype = xp.dtype_name(target)
    soft = dtype.startswith(("float", "bfloat"))
    if not (soft or dtype.startswith(("int", "uint"))):
        raise TypeError(
            f"{op}: target must hold integer classes or float probabilities, got {target.dtype}"
        )
    if dtype != "int64" and target.dtype != logits.dtype:
        target = xp.cast(target, working_type(xp, logits) if soft else "int64")
    if weight is None:
        return target, soft, None
    weight = front.operand(op, "weight", weight, logits)
    if front.needs_gradient(weight):
        raise ValueError(f"{op}: weight has no gradient, got one that requires it; detach it")
    return target, soft, xp.cast(weight, working_type(xp, logits))


def check_out(front: FrontEnd, op: str, out: Array, x: Array) -> None:
    if out.shape != x.shape:
        raise ValueError(f"{op}: out must have shape {tuple(x.shape)}, got {tuple(out.shape)}")
    if out.dtype != x.dtype:
        raise TypeError(f"{op}: out must have dtype {x.dtype}, got {out.dtype}")
    if front.needs_gradient(x, out):
        raise ValueError(f"{op}: out= cannot be differentiated, got a tensor that requires grad")


def freed_error(op: str, name: str, shape: Sequence[int]) -> ValueError:
    return ValueError(
        f"{op}: the memory of {name}, of shape {tuple(shape)}, was freed or cut short. "
        "A sharded parameter has memory only while it is gathered"
    )


def overlap_error(op: str, offset: int) -> ValueError:
    return ValueError(
        f"{op}: out must not share memory with the input, got one that starts {offset} bytes "
        "from it; pass a separate array, or omit out="
    )


def without_axis(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    shape = tuple(shape)
    return shape[:axis] + shape[axis + 1 :]


def check_loss_shapes(
    op: str, shape: Sequence[int], axis: int, target: Any, soft: bool, weight: Any | None
) -> None:
    if not shape or not shape[axis]:
        raise ValueError(f"{op}: logits must have at least one class, got shape {tuple(shape)}")
    _check_target_shape(op, shape, axis, target, soft)
    if weight is not None and tuple(weight.shape) != (shape[axis],):
        raise ValueError(
            f"{op}: weight must have shape ({shape[axis]},), got {tuple(weight.shape)}"
        )


def _check_target_shape(op: str, shape: Sequence[int], axis: int, target: Any, soft: bool) -> None:
    expected = tuple(shape) if soft else without_axis(shape, axis)
    if tuple(target.shape) != expected:
        raise ValueError(
            f"{op}: for logits of shape {tuple(shape)} with classes on axis {axis}, a target of "
            f"{'probabilities' if soft else 'class indices'} ({target.dtype}) must have shape "
            f"{expected}, got {tuple(target.shape)}"
        )


def check_shard_shapes(
    op: str,
    shape: Sequence[int],
    axis: int,
    target: Any,
    soft: bool,
    weight: Any | None,
    count: int | None,
) -> None:
    if not shape:
        raise ValueError(f"{op}: shard must have an axis of classes, got shape ()")
    _check_target_shape(op, shape, axis, target, soft)
    size = 0 if weight is None else math.prod(weight.shape)
    if weight is not None and (not size or tuple(weight.shape) != (count or size,)):
        raise ValueError(
            f"{op}: weight must have shape ({count or 'num_classes'},), for the classes of all "
            f"shards, got {tuple(weight.shape)}"
        )


def integer(op: str, name: str, value: Any) -> int:
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{op}: {name} must be an integer, got {value!r}")
    return operator.index(value)
