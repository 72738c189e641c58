"""The derivatives of `log_prob_and_entropy` in basic ops, for all frameworks and to any order."""

from collections.abc import Callable

from finitely._kernels.backends import Array, Objective
from finitely._kernels.namespace import Namespace, widen


def slopes(
    xp: Namespace,
    logits: Array,
    objective: Objective,
    axis: int,
    scale: float,
    differentiable_softmax: Callable[[Array, int, bool], Array],
) -> tuple[Array, Array]:
    """Of each row's log-probability and of its entropy, by each logit, in the working type."""
    labels, width = xp.unsqueeze(objective.target, axis), logits.shape[axis]
    along = [width if n == axis else 1 for n in range(logits.ndim)]
    is_label = labels == xp.arange(0, width, logits).reshape(along)
    counted = labels != objective.ignore_index
    log_p = differentiable_softmax(xp.where(counted, widen(xp, logits), 0.0) * scale, axis, True)
    p = xp.exp(log_p)
    finite = xp.where(p == 0.0, 0.0, log_p)  # a masked class has no entropy
    of_log_prob = xp.where(is_label, -xp.expm1(log_p), -p)
    of_entropy = p * (xp.sum(p * finite, axis) - finite)
    return xp.where(counted, of_log_prob * scale, 0.0), xp.where(counted, of_entropy * scale, 0.0)
