"""The ops on torch tensors, as `_ops.front_end.FrontEnd` lists them."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from finitely._kernels.backends import Objective
from finitely._ops.row_ops import RowOp
from finitely.torch import _namespace
from finitely.torch._ops import buffers, derivatives, entropy, mean_loss, operators

xp = _namespace
without_autocast = nullcontext  # torch's autocast narrows none of the ops in a loss's reduction


def dense(op: str, name: str, x: Tensor) -> Tensor:
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{op}: {name} must be dense, got {'nested' if x.is_nested else x.layout}")
    _check_memory(op, name, x)
    return x


def operand(op: str, name: str, value: object, like: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a torch tensor, got {type(value).__name__}")
    if value.device != like.device:
        raise ValueError(f"{op}: {name} must be on {like.device}, got {value.device}")
    _check_memory(op, name, value)
    return value


def _check_memory(op: str, name: str, x: Tensor) -> None:
    """The operator checks too, but torch would crash in a cast before that."""
    if not torch.compiler.is_compiling():
        buffers.check_memory(op, name, x)


def check_out(op: str, out: object, x: Tensor) -> None:
    """The operator checks for overlap, since a traced tensor has no address."""
    operand(op, "out", out, x)


def name_of_dtype(dtype: object) -> str:
    return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else repr(dtype)


def autocast_widens(x: Tensor) -> bool:
    if x.is_cpu:
        return False
    return x.device.type in ("cuda", "xpu") and torch.is_autocast_enabled(x.device.type)


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def row_op(op: RowOp, x: Tensor, axis: int) -> Any:
    result = derivatives.ROW_OPS_BY_NAME[op.name](x, axis)
    return result[0] if op.reduces else result


def row_op_into(op: RowOp, x: Tensor, axis: int, out: Tensor) -> None:
    operators.INTO[op.name](x, axis, out)


def cross_entropy(logits: Tensor, objective: Objective, axis: int) -> Any:
    target: Any = objective.target
    if logits.stride(axis) == 1 and not logits.is_contiguous():
        # As after `logits.transpose(1, 2)`. Moving the axis back saves a copy.
        target = target.movedim(axis, -1) if objective.soft else target
        logits, axis = logits.movedim(axis, -1), logits.dim() - 1
    scalars = objective.ignore_index, objective.label_smoothing, objective.softcap
    return derivatives.cross_entropy(logits, target, objective.weight, axis, *scalars)[:2]


def mean_cross_entropy(logits: Tensor, objective: Objective, axis: int) -> Any:
    labels: Any = objective.target
    if not mean_loss.suits(logits, labels):
        return None
    options = axis, objective.ignore_index, objective.label_smoothing, objective.softcap
    return mean_loss.MeanLoss.apply(logits, labels, options)


def log_prob_and_entropy(logits: Tensor, objective: Objective, axis: int, scale: float) -> Any:
    options = axis, objective.ignore_index, scale
    return entropy.log_prob_and_entropy(logits, objective.target, *options)[:2]
