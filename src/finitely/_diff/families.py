"""What a comparison knows of ops by name, in any framework. Other ops are taken to be benign."""

from __future__ import annotations

import functools


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SAME = {
    "matmul": "mm bmm addmm baddbmm linear mv addmv dot",
    "convolution": "conv1d conv2d conv3d depthwise_conv2d conv2d_transpose cudnn_convolution",
    "batch_norm": "cudnn_batch_norm miopen_batch_norm batch_norm_legit batch_norm_no_update"
    " batch_norm_legit_no_training batch_norm_with_update",
    "cat": "concat",
    "clamp": "clip",
    "gather": "take_along_axis take_along_dim index_sample",
    "max_pool": "max_pool2d_with_indices max_pool3d_with_indices",
    "relu_backward": "threshold_backward",
    "silu": "swish",
    "softmax_backward": "softmax_backward_data",
    "log_softmax_backward": "log_softmax_backward_data",
    "lt": "less_than",
    "le": "less_equal",
    "gt": "greater_than",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
}
_COMMON = {name: common for common, others in _SAME.items() for name in others.split()}


@functools.cache
def common(family: str) -> str:
    """One name for the kernels that compute the same thing."""
    if "scaled_dot_product" in family or "flash_att" in family or "efficient_attention" in family:
        return "attention_backward" if "backward" in family else "attention"
    return _COMMON.get(family, family)


# The errors of their operands add up, whatever the size of the result.
ADDITIVE = _names("add sub rsub lerp add_n index_add scatter_add")
SUMS = _names("sum nansum cumsum")
MEANS = _names("mean nanmean")
# An absolute error of the operand is a relative error of the result.
EXPONENTIAL = _names("exp exp2 expm1 softmax sin cos polar")
LOGARITHMS = _names("log log2 log10")
# Their results are floats, and jump. So does any integer that is computed from floats.
STEPS = _names("round floor ceil trunc sign sgn floor_divide remainder fmod frac heaviside")
# Their gradients jump where an operand crosses a threshold.
KINKS = _names("relu leaky_relu prelu hardtanh relu6 hardswish abs clamp max min pool2d l1_loss")
# They only cut or reorder, so their arguments depend on sizes.
RESHAPES = _names("view reshape unsafe_view expand squeeze unsqueeze flatten unflatten write")


@functools.cache
def has_kink(family: str) -> bool:
    return family.endswith("_backward") and family.removesuffix("_backward").lstrip("_") in KINKS
