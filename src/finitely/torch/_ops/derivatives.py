"""Connects the operators to autograd, forward mode and `torch.func`.

An ordinary backward pass is one fused kernel. If the gradient must be differentiated or batched in
turn, the formulas in `finitely._ops` are used instead.
"""

from typing import Any

import torch
from torch import Tensor

from finitely._kernels.backends import Objective
from finitely._ops.losses import LossDerivatives
from finitely._ops.row_ops import ROW_OPS, RowOp, Saved
from finitely.torch import _internals
from finitely.torch import _namespace as xp
from finitely.torch._ops import operators


def is_fused() -> bool:
    return not (torch.is_grad_enabled() or _internals.is_transforming())


class Rule(torch.autograd.Function):
    """The derivatives of one operator, in the form that `torch.func` and forward mode need."""

    generate_vmap_rule = True


def _row_rule(op: RowOp) -> type[Rule]:
    def saved_in(ctx: Any) -> Saved:
        array = ctx.saved_tensors[0]
        return Saved(xp, array, op.saves_result(array.itemsize), ctx.axis, softmax)

    class RowRule(Rule):
        @staticmethod
        def forward(x: Tensor, axis: int) -> Any:
            return operators.FORWARD[op.name](x, axis)

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            x, ctx.axis = inputs
            saved = [output if op.saves_result(x.itemsize) else x]
            if op.reduces:
                ctx.mark_non_differentiable(output[1])
                saved.append(output[1])
            ctx.save_for_backward(*saved)
            ctx.save_for_forward(*saved)

        @staticmethod
        def backward(ctx: Any, upstream: Tensor, *_statistics: Any) -> Any:
            if is_fused():
                return operators.BACKWARD[op.name](*ctx.saved_tensors, upstream, ctx.axis), None
            return op.vjp(saved_in(ctx), upstream), None

        @staticmethod
        def jvp(ctx: Any, tangent: Tensor, _axis: None) -> Any:
            result = op.tangent(saved_in(ctx), tangent)
            return (result.squeeze(ctx.axis), None) if op.reduces else result.to(tangent.dtype)

    return RowRule


def _loss_derivatives(ctx: Any) -> tuple[LossDerivatives, Tensor]:
    """And the log-probabilities. Both have the classes on the last axis."""
    (logits, target, weight, _), (axis, *options) = ctx.saved_tensors, ctx.options
    soft, last = target.is_floating_point(), logits.dim() - 1
    target = target.movedim(axis, last) if soft else target
    objective = Objective(logits.shape[axis], target, soft, weight, *options)
    derivatives = LossDerivatives(xp, logits.movedim(axis, last), objective, last)
    return derivatives, softmax(derivatives.capped, last, log=True)


class CrossEntropy(Rule):
    @staticmethod
    def forward(
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        axis: int,
        ignore_index: int,
        smoothing: float,
        softcap: float | None,
    ) -> Any:
        return operators.cross_entropy(
            logits, target, weight, axis, ignore_index, smoothing, softcap
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.options = inputs[3:]
        ctx.mark_non_differentiable(output[2])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[:3], output[2])
        ctx.save_for_forward(*inputs[:3], output[2])

    @staticmethod
    def backward(ctx: Any, of_loss: Tensor | None, of_lse: Tensor | None, _statistics: Any) -> Any:
        logits, target, weight, statistics = ctx.saved_tensors
        axis, by_logits, by_target = ctx.options[0], None, None
        if ctx.needs_input_grad[0] and is_fused():
            arguments = logits, statistics, of_loss, of_lse, target, weight, *ctx.options
            by_logits = operators.cross_entropy_backward(*arguments)
        elif ctx.needs_input_grad[0]:
            derivatives, log_p = _loss_derivatives(ctx)
            total = torch.zeros_like(logits).movedim(axis, -1)
            if of_loss is not None:
                total = total + derivatives.by_logits(log_p, 1.0, None) * of_loss[..., None]
            if of_lse is not None:
                total = total + derivatives.by_logits(log_p, None, 1.0) * of_lse[..., None]
            by_logits = derivatives.only_counted(total).movedim(-1, axis).to(logits.dtype)
        if ctx.needs_input_grad[1] and of_loss is not None:
            derivatives, log_p = _loss_derivatives(ctx)
            by_target = derivatives.by_target(log_p, of_loss[..., None])
            by_target = by_target.movedim(-1, axis).to(target.dtype)
        return by_logits, by_target, None, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, of_logits: Tensor | None, of_target: Tensor | None, *_: Any) -> Any:
        (derivatives, log_p), axis = _loss_derivatives(ctx), ctx.options[0]
        statistics = ctx.saved_tensors[-1]
        loss, lse = torch.zeros_like(statistics[0]), torch.zeros_like(statistics[0])
        if of_logits is not None:
            tangent = of_logits.movedim(axis, -1)
            loss = loss + (derivatives.by_logits(log_p, 1.0, None) * tangent).sum(-1)
            lse = lse + (derivatives.by_logits(log_p, None, 1.0) * tangent).sum(-1)
        if of_target is not None:
            loss = loss + derivatives.by_target(log_p, of_target.movedim(axis, -1)).sum(-1)
        return loss, lse, None


class Differentiable:
    """An operator with its rule, applied in the cheapest way that serves the caller."""

    def __init__(self, operator: operators.Operator, rule: type[Rule]) -> None:
        torch.library.register_autograd(
            operator.registered,
            rule.backward,
            setup_context=rule.setup_context,
            lib=operators.library,
        )

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = operator.kernel(*inputs)
            rule.setup_context(ctx, inputs, output)
            return output

        # With a separate `setup_context`, torch inspects the signature on every call.
        methods = {"forward": staticmethod(forward), "backward": staticmethod(rule.backward)}
        self._eager: Any = type(operator.registered.name(), (torch.autograd.Function,), methods)
        self._operator, self._rule = operator, rule

    def __call__(self, *inputs: Any) -> Any:
        if _internals.is_transforming():
            return self._rule.apply(*inputs)
        if torch.compiler.is_compiling() or not _internals.dispatcher_is_idle(inputs):
            return self._operator.registered(*inputs)
        if torch.is_grad_enabled():
            for x in inputs:
                if type(x) is Tensor and x.requires_grad:
                    return self._eager.apply(*inputs)
        return self._operator.kernel(*inputs)


ROW_OPS_BY_NAME = {
    op.name: Differentiable(operators.FORWARD[op.name], _row_rule(op)) for op in ROW_OPS
}
cross_entropy = Differentiable(operators.cross_entropy, CrossEntropy)


def softmax(x: Tensor, axis: int, log: bool) -> Any:
    return ROW_OPS_BY_NAME["log_softmax" if log else "softmax"](x, axis)
