"""Every op in float64 NumPy. This is the specification that all kernels are tested against.

A `*_gradient` function takes the gradient of the op's result and gives that of its input.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]

_quiet = np.errstate(all="ignore")


def _float64(x: ArrayLike) -> Array:
    return np.asarray(x).astype(np.float64)


def _sum(x: Array, axis: int) -> Array:
    # NumPy adds pairwise, and so accurately, only along a contiguous axis.
    rows = np.ascontiguousarray(np.moveaxis(x, axis, -1)) if x.ndim else x
    return np.expand_dims(rows.sum(axis=-1), axis) if x.ndim else x


def _split_logsumexp(x: Array, axis: int) -> tuple[Array, Array]:
    """The maximum, and what logsumexp adds to it. Adding them would round the small one away."""
    top = np.max(x, axis=axis, keepdims=True, initial=-np.inf)
    ties = x == top
    others = _sum(np.where(ties, 0.0, np.exp(x - top)), axis)
    return top, np.log1p(others + np.maximum(_sum(_float64(ties), axis) - 1, 0))


@_quiet
def log_softmax(x: ArrayLike, axis: int = -1) -> Array:
    """x - logsumexp(x). A row is NaN if it holds NaN or +Inf, or is all -Inf."""
    x = _float64(x)
    top, excess = _split_logsumexp(x, axis)
    return np.where(np.isfinite(top), (x - top) - excess, np.nan)


@_quiet
def softmax(x: ArrayLike, axis: int = -1) -> Array:
    x = _float64(x)
    top, excess = _split_logsumexp(x, axis)
    return np.where(np.isfinite(top), np.exp(x - top) * np.exp(-excess), np.nan)


@_quiet
def logsumexp(x: ArrayLike, axis: int = -1, *, keepdims: bool = False) -> Array:
    top, excess = _split_logsumexp(_float64(x), axis)
    result = np.asarray(top + excess)
    return result if keepdims or not result.ndim else result.squeeze(axis)


@_quiet
def log_softmax_gradient(x: ArrayLike, upstream: ArrayLike, axis: int = -1) -> Array:
    upstream = _float64(upstream)
    return upstream - softmax(x, axis) * _sum(upstream, axis)


@_quiet
def softmax_gradient(x: ArrayLike, upstream: ArrayLike, axis: int = -1) -> Array:
    p, upstream = softmax(x, axis), _float64(upstream)
    return p * (upstream - _sum(p * upstream, axis))


@_quiet
def logsumexp_gradient(x: ArrayLike, upstream: ArrayLike, axis: int = -1) -> Array:
    p = softmax(x, axis)
    return p * (np.expand_dims(_float64(upstream), axis) if p.ndim else _float64(upstream))


class _Loss(NamedTuple):
    """The parts of a loss, with the classes on the last axis."""

    capped: Array
    slope: Array | float  # of the capped logits
    masses: Array  # the factor of each class's -log p
    counted: NDArray[np.bool_]
    weight_divisor: float
    count_divisor: float


def _loss(
    logits: ArrayLike,
    target: ArrayLike,
    axis: int = -1,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> _Loss:
    x, target = np.moveaxis(_float64(logits), axis, -1), np.asarray(target)
    classes = x.shape[-1]
    weight = np.ones(classes) if weight is None else _float64(weight)
    if target.dtype.kind in "iu":
        counted = np.asarray(target != ignore_index)
        shares = _float64((target[..., None] == np.arange(classes)) & counted[..., None])
        total_weight = float((shares * weight).sum())
    else:
        counted = np.ones(x.shape[:-1], bool)
        shares = np.moveaxis(_float64(target), axis, -1)
        total_weight = counted.size
    masses = weight * ((1 - label_smoothing) * shares + label_smoothing / classes)
    capped = x if softcap is None else softcap * np.tanh(x / softcap)
    slope = 1.0 if softcap is None else np.cosh(x / softcap) ** -2
    divisors = (total_weight or 1, int(counted.sum()) or 1) if reduction == "mean" else (1, 1)
    return _Loss(capped, slope, masses, counted, *divisors)


@_quiet
def cross_entropy(
    logits: ArrayLike,
    target: ArrayLike,
    *,
    reduction: str = "mean",
    z_loss: float = 0.0,
    **options: Any,
) -> Array:
    """-Σ mass · log p, plus z_loss · logsumexp². The options are `finitely.cross_entropy`'s."""
    loss = _loss(logits, target, reduction=reduction, **options)
    log_p = log_softmax(loss.capped)
    terms = np.where((loss.masses == 0) & np.isinf(log_p), 0.0, loss.masses * -log_p)
    rows = _sum(terms, -1)[..., 0] / loss.weight_divisor
    if z_loss:
        rows = rows + z_loss * logsumexp(loss.capped) ** 2 / loss.count_divisor
    rows = np.where(loss.counted, rows, 0.0)
    return rows if reduction == "none" else np.asarray(rows.sum())


@_quiet
def cross_entropy_gradient(
    logits: ArrayLike,
    target: ArrayLike,
    upstream: ArrayLike = 1.0,
    *,
    axis: int = -1,
    z_loss: float = 0.0,
    **options: Any,
) -> Array:
    loss = _loss(logits, target, axis, **options)
    p, masses = softmax(loss.capped), loss.masses
    # p · Σ mass - mass, arranged so that p - 1 keeps its digits when p is nearly 1.
    gradient = p * (_sum(masses, -1) - masses) + masses * np.expm1(log_softmax(loss.capped))
    gradient /= loss.weight_divisor
    if z_loss:
        gradient += 2 * z_loss * logsumexp(loss.capped, keepdims=True) * p / loss.count_divisor
    gradient *= loss.slope * _float64(upstream)[..., None]
    return np.moveaxis(np.where(loss.counted[..., None], gradient, 0.0), -1, axis)


def _scored(
    logits: ArrayLike, target: ArrayLike, axis: int, temperature: float, ignore_index: int
) -> tuple[Array, NDArray[np.bool_], NDArray[np.bool_]]:
    """The log-probabilities with the classes last, where the labels are, and which rows count."""
    x, labels = np.moveaxis(_float64(logits), axis, -1), np.asarray(target)[..., None]
    return log_softmax(x / temperature), labels == np.arange(x.shape[-1]), labels != ignore_index


@_quiet
def log_prob_and_entropy(
    logits: ArrayLike,
    target: ArrayLike,
    *,
    axis: int = -1,
    temperature: float = 1.0,
    ignore_index: int = -100,
) -> tuple[Array, Array]:
    """log p of the target, and -Σ p · log p."""
    log_p, is_label, counted = _scored(logits, target, axis, temperature, ignore_index)
    terms = np.where(is_label, log_p, 0.0), np.where(log_p == -np.inf, 0.0, -np.exp(log_p) * log_p)
    log_prob, entropy = (np.where(counted, _sum(one, -1), 0.0)[..., 0] for one in terms)
    return log_prob, entropy


@_quiet
def log_prob_and_entropy_gradient(
    logits: ArrayLike,
    target: ArrayLike,
    upstreams: tuple[ArrayLike, ArrayLike] = (1.0, 1.0),
    *,
    axis: int = -1,
    temperature: float = 1.0,
    ignore_index: int = -100,
) -> Array:
    log_p, is_label, counted = _scored(logits, target, axis, temperature, ignore_index)
    p, finite = np.exp(log_p), np.where(log_p == -np.inf, 0.0, log_p)
    of_log_prob, of_entropy = (_float64(upstream)[..., None] for upstream in upstreams)
    gradient = np.where(is_label, -np.expm1(log_p), -p) * of_log_prob
    gradient += p * (_sum(p * finite, -1) - finite) * of_entropy
    return np.moveaxis(np.where(counted, gradient / temperature, 0.0), -1, axis)
