"""The derivatives of the operators.

An ordinary backward pass is one fused kernel. Under `create_graph` the gradient is spelled out in
Paddle's ops instead, so that it can be differentiated in turn.
"""

from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from finitely.kernels.backends import Layout, Objective
from finitely.paddle import namespace as xp
from finitely.paddle import operators
from finitely.paddle.buffers import dtype_name, working_type


def needs_gradient(*tensors: Tensor) -> bool:
    return paddle.is_grad_enabled() and not all(tensor.stop_gradient for tensor in tensors)


def save(ctx: Any, *tensors: Tensor) -> None:
    ctx.save_for_backward(*tensors)
    ctx.versions = [tensor.inplace_version for tensor in tensors]


def saved(ctx: Any, op: str) -> tuple[Tensor, ...]:
    """Paddle checks for in-place writes in its own ops, but not in a `PyLayer`."""
    tensors: tuple[Tensor, ...] = ctx.saved_tensor()
    if any(t.inplace_version > version for t, version in zip(tensors, ctx.versions, strict=True)):
        raise RuntimeError(f"{op}: a tensor that the gradient needs was changed in place since")
    return tensors


def _wide(x: Tensor) -> Tensor:
    return x.astype(working_type(x))


def _like(gradient: Tensor, x: Tensor) -> Tensor:
    return xp.cast(gradient, dtype_name(x))


class _Softmax(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int, log: bool) -> Tensor:
        result = operators.softmax(x, axis, log)
        ctx.axis, ctx.log = axis, log
        save(ctx, x if x.element_size() == 2 else result)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (kept,) = saved(ctx, "log_softmax" if ctx.log else "softmax")
        if not paddle.is_grad_enabled():
            return operators.softmax_backward(kept, upstream, ctx.axis, ctx.log)
        if kept.element_size() == 2:
            p = softmax(_wide(kept), ctx.axis, log=False)
        else:
            p = kept.exp() if ctx.log else kept
        term = _wide(upstream) if ctx.log else p * _wide(upstream)
        return _like(term - p * xp.sum(term, ctx.axis), kept)


class _LogSumExp(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int) -> Tensor:
        ctx.axis, ctx.objective = axis, Objective(Layout.of(x.shape, axis).classes)
        _, result, ctx.statistics = operators.rows(x, ctx.objective, axis)
        save(ctx, x)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (x,) = saved(ctx, "logsumexp")
        if not paddle.is_grad_enabled():
            return operators.rows_backward(
                x, ctx.objective, ctx.axis, ctx.statistics, None, upstream
            )
        upstream = upstream.unsqueeze(ctx.axis) if x.ndim else upstream
        return _like(softmax(_wide(x), ctx.axis, log=False) * upstream, x)


@dataclass(frozen=True)
class Goal:
    """Not a tuple, in which a `PyLayer` would take each tensor for an input."""

    objective: Objective
    axis: int


class _CrossEntropy(PyLayer):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, goal: Goal) -> tuple[Tensor, Tensor]:
        loss, logsumexp, ctx.statistics = operators.rows(logits, goal.objective, goal.axis)
        ctx.goal, ctx.wanted = goal, (not logits.stop_gradient, not target.stop_gradient)
        save(ctx, logits, target)
        return loss, logsumexp

    @staticmethod
    def backward(ctx: Any, of_loss: Tensor, of_lse: Tensor) -> tuple[Tensor | None, ...]:
        (logits, target), goal = saved(ctx, "cross_entropy"), ctx.goal
        by_logits = by_target = None
        if paddle.is_grad_enabled() or ctx.wanted[1]:
            by_logits, by_target = _spelled_out(logits, target, goal, of_loss, of_lse)
        if ctx.wanted[0] and not paddle.is_grad_enabled():
            by_logits = operators.rows_backward(
                logits, goal.objective, goal.axis, ctx.statistics, of_loss, of_lse
            )
        return by_logits if ctx.wanted[0] else None, by_target if ctx.wanted[1] else None


def _spelled_out(
    logits: Tensor, target: Tensor, goal: Goal, of_loss: Tensor, of_lse: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the logits and of a soft target."""
    objective, axis, x = goal.objective, goal.axis, _wide(logits)
    of_loss, of_lse = of_loss.unsqueeze(axis), of_lse.unsqueeze(axis)
    along = [-1 if n == axis else 1 for n in range(x.ndim)]
    if objective.soft:
        counted, shares = xp.full([], True, "bool", x), target
    else:
        counted = target.unsqueeze(axis) != objective.ignore_index
        shares = target.unsqueeze(axis) == xp.arange(0, x.shape[axis], x).reshape(along)
    x, cap_slope = xp.where(counted, x, 0.0), 1.0
    if (cap := objective.softcap) is not None:
        squashed = paddle.tanh(x / cap)
        x, cap_slope = cap * squashed, 1 - squashed.square()
    smoothing = objective.label_smoothing
    weight = 1.0 if objective.weight is None else objective.weight.reshape(along)
    mass = (shares.astype(dtype_name(x)) * (1 - smoothing) + smoothing / x.shape[axis]) * weight
    log_p = softmax(x, axis, log=True)
    p = log_p.exp()
    by_loss = p * (xp.sum(mass, axis) - mass) + mass * log_p.expm1()
    by_logits = xp.where(counted, (by_loss * of_loss + p * of_lse) * cap_slope, 0.0)
    by_target = log_p * (smoothing - 1) * weight * of_loss if objective.soft else None
    return _like(by_logits, logits), None if by_target is None else _like(by_target, target)


def softmax(x: Tensor, axis: int, log: bool) -> Tensor:
    return _Softmax.apply(x, axis, log) if needs_gradient(x) else operators.softmax(x, axis, log)


def logsumexp(x: Tensor, axis: int) -> Tensor:
    if needs_gradient(x):
        return _LogSumExp.apply(x, axis)
    return operators.rows(x, Objective(Layout.of(x.shape, axis).classes), axis)[1]


def cross_entropy(logits: Tensor, target: Tensor, goal: Goal) -> tuple[Tensor, Tensor]:
    """Each row's loss and logsumexp."""
    if needs_gradient(logits, target):
        return tuple(_CrossEntropy.apply(logits, target, goal))
    return operators.rows(logits, goal.objective, goal.axis)[:2]
