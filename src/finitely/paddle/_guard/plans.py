"""What the guard knows of Paddle's ops by name. An op that is not here is traced coarsely."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from finitely._guard.families import DESTROYS_OPERAND, MAKES_ZEROS, PASSES_ZEROS, POLES, names
from finitely._guard.provenance import writers
from finitely._guard.provenance.calls import Flow

# The names of Paddle's kernels, where users know the op by another.
_FAMILIAR = {
    "cross_entropy_with_softmax": "cross_entropy",
    "elementwise_pow": "pow",
    "frobenius_norm": "norm",
    "linear_v2": "linear",
    "mean_all": "mean",
    "p_norm": "norm",
    "split_with_num": "split",
}
# What the causes call an op.
_FAMILIES = {"multiply": "mul", "subtract": "sub", "divide": "div", "cast": "to"}

# The output is the last operand, cast or broadcast.
COPIES = names(
    "cast assign clone contiguous copy copy_to set_value full full_like fill full_with_tensor"
)
# These give a view where they can.
VIEWS = names("""
    reshape transpose squeeze unsqueeze flatten slice strided_slice split unbind diagonal getitem
    as_strided view_shape view_dtype view_slice tensor_unfold real imag as_real as_complex
    index_select_strided share_data expand
""")
OPTIMIZERS = names("""
    sgd momentum adam adamw adamax adagrad adadelta rmsprop lamb nadam radam asgd rprop merged_adam
    merged_momentum fused_adam
""")
_FLOWS = {
    Flow.MOVE: (COPIES | VIEWS) - {"view_dtype", "real", "imag", "as_real", "as_complex"}
    | names("""
        setitem concat stack unstack where masked_fill masked_select gather gather_nd index_select
        index_sample take_along_axis embedding index_put scatter flip roll tile repeat_interleave
        tril triu pad pad3d expand_as diag diag_embed fill_diagonal pixel_shuffle pixel_unshuffle
        channel_shuffle unfold nearest_interp crop
    """),
    Flow.LINEAR: names("add_n index_add scatter_nd_add put_along_axis cumsum pool2d pool3d trace"),
    Flow.POINTWISE: OPTIMIZERS
    | names("""
        add subtract multiply divide floor_divide remainder pow scale maximum minimum fmax fmin clip
        abs sign square sqrt rsqrt reciprocal exp expm1 log log2 log10 log1p logit sin cos tan asin
        acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfinv lgamma digamma floor ceil round
        trunc lerp copysign complex angle conj relu relu6 leaky_relu prelu elu selu celu gelu silu
        swish mish sigmoid logsigmoid softplus softsign hardtanh hardswish hardsigmoid dropout
        bce_loss huber_loss log_loss sigmoid_cross_entropy_with_logits label_smooth
    """),
    Flow.REDUCE: names("""
        sum mean prod max min amax amin argmax argmin logsumexp norm std var median nansum nanmedian
        kthvalue mode squared_l2_norm
    """),
    Flow.ROWS: names("""
        softmax log_softmax cross_entropy cumprod cummax cummin logcumsumexp argsort topk layer_norm
    """),
    Flow.MATMUL: names("matmul bmm mv dot linear"),
    Flow.SAMPLES: names("conv2d conv3d depthwise_conv2d conv2d_transpose group_norm grid_sample"),
}
_SHAPE_ONLY = {"full_like": "x", "empty_like": "x", "expand_as": "y"}
# The first operand is wholly overwritten.
_OVERWRITES_SELF = names(
    "copy set_value fill full uniform_inplace gaussian_inplace exponential random"
)
# How many outputs are results. The others are workspaces, which may never have been initialised.
_RESULTS = {"batch_norm": 3, "sync_batch_norm": 3, "einsum": 1, "rnn": 1, "warpctc": 1}
_RESULTS |= {"adam": 3, "adamw": 3}  # the rest are powers of beta, or follow from these
# On a device these assert on values or on indices, which ends all work there.
_CHECK_VALUES = names("multinomial bernoulli bce_loss")
_CHECK_INDICES = names("""
    embedding gather gather_nd index_select index_sample take_along_axis put_along_axis scatter
    scatter_nd_add index_add index_put cross_entropy nll_loss one_hot
""")
# Of the arguments of an op that writes to several, those that it only reads.
_ONLY_READ = names("x scale bias grad learning_rate skip_update")
_LOSSES = ("loss", "cross_entropy", "warpctc")
# Their gradients do not depend on their operands' values.
_ADDITIVE = names("add subtract scale sum mean dropout")


class Plan:
    """What to do about an op, worked out once from its name."""

    def __init__(self, kernel: str, arguments: Sequence[str], writes: bool = False) -> None:
        in_place = kernel.endswith("_")
        self.base = base = _FAMILIAR.get(kernel.rstrip("_"), kernel.rstrip("_"))
        self.name = base + "_" * in_place
        self.family = f"fused_{base}" if base in OPTIMIZERS else _FAMILIES.get(base, base)
        self.arguments = arguments
        self.flow = next((flow for flow, ops in _FLOWS.items() if base in ops), Flow.ALL)
        self.may_view = base in VIEWS
        self.writes_several = base in OPTIMIZERS or base.endswith("batch_norm")
        self.writes = writes or self.writes_several or (in_place and not self.may_view)
        self.overwrites_self = self.writes and base in _OVERWRITES_SELF
        self.destroys_operand = self.writes and (base in DESTROYS_OPERAND or base == "divide")
        self.makes_zeros, self.passes_zeros = (
            self.family in MAKES_ZEROS,
            self.family in PASSES_ZEROS,
        )
        self.is_assertion = "assert" in base
        self.fills = self.overwrites_self and base in ("fill", "full")
        self.may_assert = base in _CHECK_VALUES | _CHECK_INDICES
        self.checks_values = base in _CHECK_VALUES
        self.is_uninitialised = base in ("empty", "empty_like")
        self.is_nan_aware = base in ("nansum", "nanmedian")
        self.is_loss = any(word in base for word in _LOSSES)
        self.results = _RESULTS.get(base)
        self.linking = writers.linking_of(self.family, self.flow, self.writes)
        self.has_poles = base in POLES
        self.is_linear = self.flow in (Flow.MOVE, Flow.LINEAR) or base in _ADDITIVE
        self.unread = {"out", _SHAPE_ONLY.get(base), *arguments[: self.overwrites_self]}

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name. The positional ones come first."""
        extra = (f"argument {n}" for n in range(len(self.arguments), len(args)))
        return dict(zip((*self.arguments, *extra), args, strict=False)) | kwargs

    def written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        """The arguments that it writes to, as a nest."""
        if (out := kwargs.get("out")) is not None:
            return out
        if self.writes_several:
            return [value for name, value in self.bind(args, {}).items() if name not in _ONLY_READ]
        return args[:1] if self.writes else ()
