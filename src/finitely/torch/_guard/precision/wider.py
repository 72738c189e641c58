"""Runs an op again in a wider type, with no effect on the real run."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from finitely._guard.families import names
from finitely._guard.provenance.calls import Flow
from finitely.torch._guard.bound import Call
from finitely.torch._guard.ops import is_out_of_memory
from finitely.torch._guard.plans import Kind, Plan
from finitely.torch._guard.precision import attention
from finitely.torch._guard.precision.shadows import DTYPE_NAMES

Outputs = Sequence[Tensor | None]

# A kernel wants these in the type that they have.
_AS_THEY_ARE = names("state_steps grad_scale found_inf lr")
_SWITCHES = names("half_to_float non_blocking pin_memory")
# What is left of these is not unique, or belongs with the real run's pivots.
_UNIQUE_OUTPUTS = {
    "linalg_svd": (1,),
    "linalg_eigh": (0,),
    "linalg_solve_ex": (0,),
    "linalg_det": (0,),
    "linalg_slogdet": (0, 1),
}
# These choose a rank by their dtype, or have no unique result, or do not compute.
_REFUSED = names("""
    linalg_lstsq linalg_pinv pinverse linalg_eig linalg_eigvals linalg_qr qr svd geqrf linalg_lu
    linalg_lu_factor linalg_lu_factor_ex linalg_ldl_factor linalg_ldl_factor_ex linalg_cond
    flash_attention_forward flash_attention_backward efficient_attention_forward
    efficient_attention_backward
""")
# Their `self` chooses a side of a kink, or a bin. Branches are the real run's.
_BRANCHING = names("""
    threshold_backward hardtanh_backward leaky_relu_backward hardswish_backward hardsigmoid_backward
    histc histogram histogramdd_from_bin_cts
""")


# The real op has given its warnings.
warnings.filterwarnings("ignore", module=__name__)


class NoWiderForm(Exception):
    pass


def is_foreign(plan: Plan) -> bool:
    """Whether it is someone else's op, or one of ours that talks to other ranks."""
    is_ours = plan.op.namespace == "finitely"
    return not plan.is_builtin and (not is_ours or any("group" in a.name for a in plan.arguments))


def rounds_float32(plan: Plan, result: Tensor) -> bool:
    """Whether torch is set to multiply in TF32 or bfloat16 for this op."""
    backends: Any = torch.backends
    if "conv" in plan.name:
        setting = backends.mkldnn.conv if result.is_cpu else backends.cudnn.conv
    elif plan.flow is Flow.MATMUL or "scaled_dot_product" in plan.name or "_mm" in plan.name:
        setting = backends.mkldnn.matmul if result.is_cpu else backends.cuda.matmul
    else:
        return False
    return setting.fp32_precision in ("tf32", "bf16")


def is_random(call: Call) -> bool:
    if not _is_seeded(call.plan) or (call.plan.family == "dropout" and type(call.result) is tuple):
        return False
    named = call.named()
    if "scaled_dot_product" in call.plan.name:
        return bool(named.get("dropout_p"))
    return not (call.plan.family in ("lstm", "gru") and not (named["train"] and named["dropout"]))


def run_wider(
    call: Call, dtype: torch.dtype, shadow_of: Callable[[Tensor], Tensor | None]
) -> Outputs | None:
    """The op's `Call.outputs` in `dtype`. None if it has no such form.

    It writes to what `shadow_of` gives for a target, and never to a real tensor.
    """
    if (form := _form_of(call.plan)) is None or is_random(call):
        return None
    first = next(filter(torch.is_tensor, call.outputs()), None)
    if dtype == torch.float32 and first is not None and rounds_float32(call.plan, first):
        dtype = torch.float64
    try:
        return form(_widened(call, dtype, shadow_of), dtype)
    except Exception as error:  # most likely there is no kernel for this type
        if is_out_of_memory(error):
            raise
        return None


def _widened(call: Call, dtype: torch.dtype, shadow_of: Callable[[Tensor], Tensor | None]) -> Call:
    plan = call.plan
    written = {name for _, name in plan.written}
    # An op such as `positions / 1000` converts its integers to float32 by itself.
    converts = plan.flow is Flow.POINTWISE and not any(
        one.dtype in DTYPE_NAMES for one in call.operands()
    )

    def widen(name: str, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return _wide_type(value, dtype)
        if not isinstance(value, Tensor):
            return False if name in _SWITCHES else value
        shadow = None if name == "self" and plan.family in _BRANCHING else shadow_of(value)
        kind = dtype if converts and value.dtype != torch.bool else _wide_type(value.dtype, dtype)
        if shadow is not None:
            return shadow.to(shadow.dtype if name in _AS_THEY_ARE else kind)
        return value.to(value.dtype if name in _AS_THEY_ARE else kind, copy=name in written)

    wide = call.mapped(widen)
    if plan.is_builtin and not plan.written and _takes_dtype(plan) and _makes_floats(call):
        wide.kwargs["dtype"] = wide.kwargs.get("dtype") or dtype
    if "rms_norm" in plan.name and "backward" not in plan.name and call.named().get("eps") is None:
        eps = torch.finfo(torch.promote_types(call.args[0].dtype, torch.float32)).eps
        return wide._replace(args=(*wide.args[:2], wide.named().get("weight"), eps))
    return wide


def _wide_type(real: torch.dtype, dtype: torch.dtype) -> torch.dtype:
    if real not in DTYPE_NAMES:
        return real
    return dtype.to_complex() if real.is_complex else dtype


def _makes_floats(call: Call) -> bool:
    return isinstance(call.result, Tensor) and call.result.is_floating_point()


@functools.cache
def _takes_dtype(plan: Plan) -> bool:
    """Whether it is a factory, which would use the default type."""
    return {"dtype", "layout"} <= {one.name for one in plan.arguments if one.kwarg_only}


@functools.cache
def _is_seeded(plan: Plan) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(plan.op, "tags", ())


@functools.cache
def _form_of(plan: Plan) -> Callable[[Call, torch.dtype], Outputs] | None:
    if plan.kind is Kind.BRANCHES or plan.family in _REFUSED:
        return None
    if not plan.is_builtin:
        return None if is_foreign(plan) else _as_it_is
    # A recurrent kernel's workspace is laid out for the real type.
    if "rnn" in plan.name or "_fused_lstm" in plan.name or "_fused_gru" in plan.name:
        return None
    if "scaled_dot_product" in plan.name:
        formula = attention.backward if "backward" in plan.name else attention.forward
        return lambda call, _: _without_dropout(call, formula)
    return _FORMS.get(plan.name, _as_it_is)


def _as_it_is(call: Call, dtype: torch.dtype) -> Outputs:
    if any(one.numel() for name, one in call.named().items() if name.startswith("reserve")):
        raise NoWiderForm
    outputs = call._replace(result=call.plan.run(*call.args, **call.kwargs)).outputs()
    if unique := _UNIQUE_OUTPUTS.get(call.plan.family):
        return [one if position in unique else None for position, one in enumerate(outputs)]
    return outputs


def _without_dropout(call: Call, formula: Callable[[dict[str, Any]], Outputs]) -> Outputs:
    if (named := call.named()).get("dropout_p"):
        raise NoWiderForm
    # This kernel alone lines the last query up with the last key.
    is_flash = call.plan.family.removesuffix("_backward") == "scaled_dot_product_flash_attention"
    return formula(named | {"aligns_last": is_flash})


def _dropout(call: Call, dtype: torch.dtype) -> Outputs:
    values, rate, is_training = call.args
    scale = 1 if is_training is False else 1 / (1 - rate) if rate < 1 else 0
    return [values * call.result[1] * scale]


def _unscale(call: Call, dtype: torch.dtype) -> Outputs:
    return [call.args[0][0].mul_(call.args[2].reshape(()))]


def _scaled_product(call: Call, dtype: torch.dtype) -> Outputs:
    """Scales for blocks do not broadcast, and so have no wider form."""
    left, right, left_scale, right_scale = call.args[:4]
    product, bias = (left * left_scale) @ (right * right_scale), call.named().get("bias")
    if call.named().get("scale_result") is not None:
        raise NoWiderForm
    return [product if bias is None else product + bias]


_FORMS = {
    "native_dropout": _dropout,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    "_scaled_mm": _scaled_product,
}
