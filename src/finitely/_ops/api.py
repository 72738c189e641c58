"""The softmax family and cross-entropy. A result has the type and device of its input."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from finitely._core import frameworks
from finitely._kernels.backends import Objective
from finitely._kernels.namespace import widen
from finitely._ops import arguments, row_ops
from finitely._ops.front_end import FrontEnd
from finitely._ops.losses import reduce_loss
from finitely._ops.row_ops import RowOp

Array = TypeVar("Array")
Function = TypeVar("Function", bound=Callable[..., Any])


def log_softmax(
    x: Array, axis: int = -1, *, dtype: Any = None, out: Array | None = None, dim: int | None = None
) -> Array:
    """`x - logsumexp(x)` along an axis, never clipped, and exact for the largest entry too.

    `dtype` casts the input first. `out` receives the result. `dim` is another name for `axis`.
    """
    return _map_rows(row_ops.LOG_SOFTMAX, x, axis, dim, dtype, out)


def softmax(
    x: Array, axis: int = -1, *, dtype: Any = None, out: Array | None = None, dim: int | None = None
) -> Array:
    """`exp(x) / Σ exp(x)` along an axis. The arguments are those of `log_softmax`."""
    return _map_rows(row_ops.SOFTMAX, x, axis, dim, dtype, out)


def logsumexp(x: Array, axis: int = -1, *, keepdims: bool = False, dim: int | None = None) -> Array:
    """`log Σ exp(x)` along an axis, without overflow. `dim` is another name for `axis`."""
    return _reduce_rows(row_ops.LOGSUMEXP, x, axis, dim, keepdims)


def _not_for_transformers(loss: Function) -> Function:
    """Python's own error would only complain of an argument."""

    @functools.wraps(loss)
    def checked(*arguments: Any, **options: Any) -> Any:
        if "vocab_size" in options:
            raise TypeError(
                "cross_entropy takes no vocab_size, and does not shift labels. For a model of "
                "transformers, set model.loss_function = finitely.torch.causal_lm_loss"
            )
        return loss(*arguments, **options)

    return cast(Function, checked)


@_not_for_transformers
def cross_entropy(
    logits: Array,
    target: Any,
    *,
    axis: int = -1,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> Array:
    """The loss of logits against class indices or probabilities, with the classes on `axis`.

    `softcap` replaces the logits by `softcap * tanh(logits / softcap)`. `z_loss` adds that many
    times the square of their logsumexp. The loss of half-precision logits is float32.
    """
    op = "cross_entropy"
    front, axis = _front_end(op, logits), _axis(op, logits, axis, None)
    options = arguments.loss_options(op, ignore_index, reduction, label_smoothing, z_loss, softcap)
    x = arguments.floats(front, op, "logits", logits)
    target, soft, weight = arguments.loss_operands(front, op, x, target, weight)
    arguments.check_loss_shapes(op, x.shape, axis, target, soft, weight)
    objective = options.objective(x.shape[axis], target, soft, weight)
    is_plain_mean = reduction == "mean" and weight is None and not (soft or z_loss)
    if is_plain_mean and hasattr(front, "mean_cross_entropy"):
        mean: Array | None = front.mean_cross_entropy(x, objective, axis)
        if mean is not None:
            return mean
    loss, lse = front.cross_entropy(x, objective, axis)
    result: Array = reduce_loss(front, loss, lse, objective, options)
    return result


def log_prob_and_entropy(
    logits: Array,
    target: Any,
    *,
    axis: int = -1,
    temperature: float = 1.0,
    ignore_index: int = -100,
) -> tuple[Array, Array]:
    """Each row's log-probability of its target class, and its entropy, in one pass.

    Both are of `logits / temperature`, and 0 where the target is `ignore_index`. They are float32
    for half-precision logits.
    """
    op = "log_prob_and_entropy"
    front, axis = _front_end(op, logits), _axis(op, logits, axis, None)
    if not 1e-30 <= temperature <= 1e30:
        raise ValueError(f"{op}: temperature must be positive and finite, got {temperature}")
    x = arguments.floats(front, op, "logits", logits)
    target, soft, _ = arguments.loss_operands(front, op, x, target, None)
    if soft:
        raise TypeError(f"{op}: target must hold integer classes, got floats")
    arguments.check_loss_shapes(op, x.shape, axis, target, soft, None)
    ignored = arguments.integer(op, "ignore_index", ignore_index)
    objective = Objective(x.shape[axis], target, ignore_index=ignored)
    return front.log_prob_and_entropy(x, objective, axis, 1 / float(temperature))


def _map_rows(op: RowOp, x: Array, axis: int, dim: int | None, dtype: Any, out: Any) -> Array:
    front, axis = _front_end(op.name, x), _axis(op.name, x, axis, dim)
    values = arguments.floats(front, op.name, "x", x, dtype)
    if out is None:
        if dtype is None and front.autocast_widens(values):
            values = widen(front.xp, values)
        return cast(Array, front.row_op(op, values, axis))
    front.check_out(op.name, out, x)
    arguments.check_out(front, op.name, out, values)
    front.row_op_into(op, values, axis, out)
    return cast(Array, out)


def _reduce_rows(op: RowOp, x: Array, axis: int, dim: int | None, keepdims: bool) -> Array:
    front, axis = _front_end(op.name, x), _axis(op.name, x, axis, dim)
    xp, values = front.xp, arguments.floats(front, op.name, "x", x)
    if front.autocast_widens(values):
        values = widen(xp, values)
    result = xp.cast(front.row_op(op, values, axis), xp.dtype_name(values))
    return cast(Array, xp.unsqueeze(result, axis) if keepdims and values.ndim else result)


def _axis(op: str, x: Any, axis: int, dim: int | None) -> int:
    if dim is not None and axis not in (-1, dim):
        raise TypeError(f"{op}: expected one of axis and dim, got axis={axis} and dim={dim}")
    return arguments.resolve_axis(op, axis if dim is None else dim, x.shape)


def _front_end(op: str, x: object) -> FrontEnd:
    if (torch := sys.modules.get("torch")) is not None and isinstance(x, torch.Tensor):
        import finitely.torch._ops.api as torch_ops  # torch.compile cannot trace importlib

        return cast(FrontEnd, torch_ops)
    kind: type = type(x)
    if front_end := frameworks.load_for_array(kind, "ops"):
        return cast(FrontEnd, front_end)
    raise TypeError(
        f"{op}: expected a NumPy array or a torch or Paddle tensor, got {type(x).__name__}"
    )
