"""`log_prob_and_entropy` as torch operators, with their derivatives."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from finitely._kernels.backends import Layout, Objective
from finitely._kernels.labels import check_labels
from finitely._ops.arguments import without_axis
from finitely._ops.entropy import slopes
from finitely.torch import _namespace as xp
from finitely.torch._ops import buffers, derivatives, operators

_OPTIONS = "int axis, int ignore_index, float scale"
_OUTPUTS = 5


def _outputs(empty: Callable[..., Tensor], logits: Tensor, _: Tensor, axis: int, *__: Any) -> Any:
    shape, dtype = without_axis(logits.shape, axis), buffers.working_type(logits)
    return tuple(empty(logits, shape, dtype) for _ in range(_OUTPUTS))


def _launch(
    kernel: Callable[..., None],
    logits: Tensor,
    target: Tensor,
    axis: int,
    ignore_index: int,
    scale: float,
    *arrays: Tensor | None,
) -> None:
    """Logits such as `logits[:, :-1]` are taken sample by sample, which needs no copy."""
    objective = Objective(logits.shape[axis], target.contiguous(), ignore_index=ignore_index)
    if not logits.is_contiguous() and 0 < axis == logits.dim() - 1 and _has_dense_samples(logits):
        try:
            for n, sample in enumerate(logits):
                own = (None if array is None else array[n] for array in arrays)
                _launch(kernel, sample, target[n], axis - 1, ignore_index, scale, *own)
        except IndexError:
            check_labels(xp, objective, "log_prob_and_entropy")  # for its position in the batch
            raise
        return
    kernel(operators.contiguous(logits), objective, Layout.of(logits.shape, axis), scale, *arrays)


def _has_dense_samples(logits: Tensor) -> bool:
    """And large ones, so that a launch for each costs less than a copy."""
    return logits[0].is_contiguous() and logits[0].numel() >= 1 << 16


def _forward(logits: Tensor, *rest: Any) -> Any:
    outputs = _outputs(buffers.empty, logits, *rest)
    _launch(operators.backend_for(logits).entropy, logits, *rest, *outputs)
    return outputs


def _backward(logits: Tensor, target: Tensor, *rest: Any) -> Tensor:
    *arrays, axis, ignore_index, scale = rest
    out = buffers.empty_like(logits)
    arrays = [None if array is None else array.contiguous() for array in arrays]
    kernel = operators.backend_for(logits).entropy_backward
    _launch(kernel, logits, target, axis, ignore_index, scale, *arrays, out)
    return out


def _vmap(info: Any, dims: Any, logits: Tensor, target: Tensor, axis: int, *options: Any) -> Any:
    logits, target = map(operators.batch_first, (info, info), (logits, target), dims)
    return _operator.registered(logits, target, axis + 1, *options), (0,) * _OUTPUTS


_operator = operators.define(
    f"log_prob_and_entropy(Tensor logits, Tensor target, {_OPTIONS}) "
    "-> (Tensor log_prob, Tensor entropy, Tensor maximum, Tensor rest, Tensor gap)",
    _forward,
    functools.partial(_outputs, operators.fake_empty),
    _vmap,
)
_backward_operator = operators.define(
    "log_prob_and_entropy_backward(Tensor logits, Tensor target, Tensor maximum, Tensor rest, "
    f"Tensor gap, Tensor? log_prob_upstream, Tensor? entropy_upstream, {_OPTIONS}) -> Tensor",
    _backward,
    operators.fake_like,
)


def _slopes(ctx: Any) -> tuple[Tensor, Tensor]:
    (logits, target, *_), (axis, ignore_index, scale) = ctx.saved_tensors, ctx.options
    objective = Objective(logits.shape[axis], target, ignore_index=ignore_index)
    return slopes(xp, logits, objective, axis, scale, derivatives.softmax)


class _LogProbAndEntropy(derivatives.Rule):
    @staticmethod
    def forward(logits: Tensor, target: Tensor, axis: int, ignore_index: int, scale: float) -> Any:
        return _operator(logits, target, axis, ignore_index, scale)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.options = inputs[2:]
        ctx.mark_non_differentiable(*output[2:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[:2], *output[2:])
        ctx.save_for_forward(*inputs[:2], *output[2:])

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> Any:
        if derivatives.is_fused():
            gradient = _backward_operator(*ctx.saved_tensors, *upstreams[:2], *ctx.options)
        else:
            gradient = torch.zeros_like(logits := ctx.saved_tensors[0])
            for slope, upstream in zip(_slopes(ctx), upstreams, strict=False):
                if upstream is not None:
                    gradient = gradient + slope * upstream.unsqueeze(ctx.options[0])
            gradient = gradient.to(logits.dtype)
        return gradient, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Any:
        return *((slope * tangent).sum(ctx.options[0]) for slope in _slopes(ctx)), None, None, None


log_prob_and_entropy = derivatives.Differentiable(_operator, _LogProbAndEntropy)
