"""The usual call of the loss on the CPU as one node of the graph, to save the host's time.

It has the bits of `reduce_loss`, which a dispatch mode or a compiler gets instead. A guarded run
must not differ from a plain one.
"""

from typing import Any

import torch
from torch import Tensor

from finitely.torch import _internals
from finitely.torch._ops import buffers, derivatives, operators

_MAX_ROWS = 1 << 24  # float32 holds any count up to this


def _is_plain(*tensors: Tensor) -> bool:
    if torch.compiler.is_compiling() or _internals.is_transforming():
        return False
    return _internals.dispatcher_is_idle(tensors)


def suits(logits: Tensor, labels: Tensor) -> bool:
    return (
        logits.is_cpu
        and _is_plain(logits, labels)
        and logits.is_contiguous()
        and labels.numel() <= _MAX_ROWS
        # A checkpoint must save the same tensors in both of its runs, even if one has a mode.
        and not _internals.has_saved_tensor_hooks()
    )


class MeanLoss(torch.autograd.Function):
    """`options` are the operator's, from `axis` on."""

    @staticmethod
    @_internals.hide_from_compiler
    def forward(ctx: Any, logits: Tensor, labels: Tensor, options: tuple[Any, ...]) -> Any:
        loss, _, statistics = operators.rows_forward(logits, labels, None, *options)
        ctx.count = labels.ne(options[1]).count_nonzero().item() or 1
        ctx.options, ctx.rows = options, loss.shape
        ctx.save_for_backward(logits, labels, None, statistics)
        return loss.div_(float(ctx.count)).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        if _is_plain(upstream) and not torch.is_grad_enabled():
            return _gradient(ctx, upstream), None, None
        of_loss = upstream.expand(ctx.rows) / ctx.count
        return derivatives.CrossEntropy.backward(ctx, of_loss, None, None)[0], None, None


@_internals.hide_from_compiler
def _gradient(ctx: Any, upstream: Tensor) -> Tensor:
    (logits, labels, _, statistics), axis = ctx.saved_tensors, ctx.options[0]
    buffers.check_memory("cross_entropy_backward", "logits", logits)
    buffers.check_memory("cross_entropy_backward", "target", labels)
    objective = operators.objective_of(logits.shape[axis], labels, None, *ctx.options)
    of_loss = upstream.new_full(ctx.rows, upstream.item() / ctx.count)
    return operators.rows_backward(logits, objective, axis, statistics, of_loss, None)
