"""Connects the operators to Paddle's autograd.

An ordinary backward pass is one fused kernel. Under `create_graph` the formulas in `finitely._ops`
are used instead, so that the gradient can be differentiated in turn.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from finitely._kernels.backends import Objective
from finitely._ops import row_ops
from finitely._ops.arguments import without_axis
from finitely._ops.entropy import slopes
from finitely._ops.losses import LossDerivatives
from finitely._ops.row_ops import RowOp, Saved
from finitely.paddle import _namespace as xp
from finitely.paddle._buffers import working_type
from finitely.paddle._ops import operators


def needs_gradient(*tensors: Tensor) -> bool:
    return paddle.is_grad_enabled() and not all(tensor.stop_gradient for tensor in tensors)


class SecondBackwardCheck:
    """Paddle 3.3.1 crashes when `backward` reaches a `PyLayer` again. This hook raises first."""

    context: Callable[[], object]

    def __call__(self, upstream: Tensor) -> None:
        if self.context() is None:
            raise RuntimeError(
                "finitely: Paddle cannot run backward() through this op twice; add the losses "
                "and call it once, or use paddle.grad(..., retain_graph=True)"
            )


def apply(layer: type[PyLayer], *inputs: Any) -> Any:
    check = SecondBackwardCheck()
    results = layer.apply(check, *inputs)
    first = results if isinstance(results, Tensor) else results[0]
    if not first.stop_gradient:
        first.register_hook(check)
    return results


def save(ctx: Any, check: SecondBackwardCheck, *tensors: Tensor) -> None:
    check.context = weakref.ref(ctx)
    ctx.save_for_backward(*tensors)
    ctx.versions = [tensor.inplace_version for tensor in tensors]


def saved(ctx: Any, op: str, position: int = 0) -> Tensor:
    """Paddle checks for in-place writes in its own ops, but not in a `PyLayer`."""
    tensor = ctx.saved_tensor()[position]
    if tensor.inplace_version > ctx.versions[position]:
        raise RuntimeError(f"{op}: a tensor that the gradient needs was changed in place since")
    return tensor


class _RowOp(PyLayer):
    @staticmethod
    def forward(ctx: Any, check: SecondBackwardCheck, x: Tensor, op: RowOp, axis: int) -> Tensor:
        result, *ctx.statistics = operators.row_forward(op, x, axis)
        ctx.op, ctx.axis = op, axis
        # Detached, because the result itself would keep its own node alive.
        save(ctx, check, x, result.detach() if op.saves_result(x.element_size()) else x)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        op, axis = ctx.op, ctx.axis
        if paddle.is_grad_enabled():
            return op.vjp(Saved(xp, saved(ctx, op.name), False, axis, softmax), upstream)
        return operators.row_backward(op, saved(ctx, op.name, 1), axis, *ctx.statistics, upstream)


@dataclass(frozen=True)
class _LossCall:
    """Not a tuple, because a `PyLayer` would treat each tensor in a tuple as an input."""

    objective: Objective
    axis: int
    logits: Tensor
    target: Tensor


class _CrossEntropy(PyLayer):
    @staticmethod
    def forward(
        ctx: Any, check: SecondBackwardCheck, logits: Tensor, call: _LossCall
    ) -> tuple[Tensor, Tensor]:
        loss, logsumexp, ctx.statistics = operators.cross_entropy(logits, call.objective, call.axis)
        ctx.call = call
        save(ctx, check, logits, call.target)
        return loss, logsumexp

    @staticmethod
    def backward(ctx: Any, of_loss: Tensor, of_lse: Tensor) -> Tensor:
        (logits, target), call = (saved(ctx, "cross_entropy", n) for n in range(2)), ctx.call
        if paddle.is_grad_enabled():
            derivatives, log_p = _loss_derivatives(logits, target, call)
            upstreams = of_loss.unsqueeze(call.axis), of_lse.unsqueeze(call.axis)
            return xp.cast(derivatives.by_logits(log_p, *upstreams), xp.dtype_name(logits))
        return operators.rows_backward(
            logits, call.objective, call.axis, ctx.statistics, of_loss, of_lse
        )


class _TargetGradient(PyLayer):
    """Adds 0 to the loss, and gives a soft target its gradient.

    `paddle.grad` refuses a gradient that it did not ask for, so each layer has one input.
    """

    @staticmethod
    def forward(ctx: Any, check: SecondBackwardCheck, target: Tensor, call: _LossCall) -> Tensor:
        ctx.call = call
        save(ctx, check, call.logits, target)
        shape = without_axis(target.shape, call.axis)
        return paddle.zeros(shape, working_type(call.logits), device=target.place)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        logits, target = (saved(ctx, "cross_entropy", n) for n in range(2))
        derivatives, log_p = _loss_derivatives(logits, target, ctx.call)
        gradient = derivatives.by_target(log_p, upstream.unsqueeze(ctx.call.axis))
        return xp.cast(gradient, xp.dtype_name(target))


class _LogProbAndEntropy(PyLayer):
    @staticmethod
    def forward(
        ctx: Any, check: SecondBackwardCheck, logits: Tensor, call: _LossCall, scale: float
    ) -> tuple[Tensor, Tensor]:
        ctx.options = call.objective, call.axis, scale
        log_prob, entropy, *ctx.statistics = operators.entropy(logits, *ctx.options)
        save(ctx, check, logits, call.target)
        return log_prob, entropy

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> Tensor:
        logits, _ = (saved(ctx, "log_prob_and_entropy", n) for n in range(2))
        if not paddle.is_grad_enabled():
            return operators.entropy_backward(logits, *ctx.options, *ctx.statistics, *upstreams)
        objective, axis, scale = ctx.options
        terms = zip(slopes(xp, logits, objective, axis, scale, softmax), upstreams, strict=True)
        first, second = (slope * upstream.unsqueeze(axis) for slope, upstream in terms)
        return xp.cast(first + second, xp.dtype_name(logits))


def _loss_derivatives(
    logits: Tensor, target: Tensor, call: _LossCall
) -> tuple[LossDerivatives, Tensor]:
    """And the log-probabilities."""
    derivatives = LossDerivatives(xp, logits, call.objective._replace(target=target), call.axis)
    return derivatives, softmax(derivatives.capped, call.axis, log=True)


def softmax(x: Tensor, axis: int, log: bool) -> Tensor:
    return row_op(row_ops.LOG_SOFTMAX if log else row_ops.SOFTMAX, x, axis)


# The guard patches the functions below by name, so that it sees each as one op.


def row_op(op: RowOp, x: Tensor, axis: int) -> Tensor:
    if needs_gradient(x):
        return apply(_RowOp, x, op, axis)
    return operators.row_forward(op, x, axis)[0]


def cross_entropy(
    logits: Tensor, target: Tensor, axis: int, objective: Objective
) -> tuple[Tensor, Tensor]:
    """Each row's loss and logsumexp. `objective` holds a detached copy of `target`."""
    call = _LossCall(objective, axis, logits, target)
    if needs_gradient(logits):
        loss, lse = apply(_CrossEntropy, logits, call)
    else:
        loss, lse, _ = operators.cross_entropy(logits, objective, axis)
    return loss + apply(_TargetGradient, target, call) if needs_gradient(target) else loss, lse


def log_prob_and_entropy(
    logits: Tensor, objective: Objective, axis: int, scale: float
) -> tuple[Tensor, Tensor]:
    if needs_gradient(logits):
        call = _LossCall(objective, axis, logits, objective.target)
        log_prob, entropy = apply(_LogProbAndEntropy, logits, call, scale)
    else:
        log_prob, entropy, *_ = operators.entropy(logits, objective, axis, scale)
    return log_prob, entropy
